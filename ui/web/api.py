"""The named HTTP API."""

from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.data_classes import FileData
from gradio.events import api
from pydantic import ConfigDict, ValidationError, validate_call

from engine.errors import StudioError, explain_invalid
from engine.jobs.record import Status
from engine.jobs.service import Service, Visitor
from engine.jobs.spec import Check
from ui.repeat import command_of
from ui.web.downloads import files_of, link_to
from ui.web.job_view import message_of
from ui.web.page import SHORTEST_KEY, SLOW_EVENTS, visitor_of
from ui.web.recipes import spelled_out

Json = dict[str, Any]


def _answering(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Gradio passes on whatever was sent, of any type. Null counts as left out."""
    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(endpoint)

    @wraps(endpoint)
    def answer(*arguments: Any) -> Any:
        given = signature(endpoint).bind(*arguments).arguments
        try:
            return checked(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            text = f"Check the arguments: {explain_invalid(error)}."
            raise gr.Error(text, print_exception=False) from error
        except StudioError as error:
            raise gr.Error(str(error), print_exception=False) from error

    return answer


def _visitor(request: gr.Request, key: str, token: str = "") -> Visitor:
    """Without a key or a login, jobs belong to the client object that submitted them."""
    if not request.username and len(key := key or request.session_hash or "") < SHORTEST_KEY:
        raise StudioError(f"key: give a secret of at least {SHORTEST_KEY} characters.")
    return visitor_of(request, key, token)


def _describe(service: Service, status: Status) -> Json:
    job, files = status.job, files_of(service, status) if status.ending else {}
    links: dict[str, dict[str, str]] = defaultdict(dict)
    for name in files:
        group, _, shown = name.partition("/")
        links[group][shown] = link_to(job, name)
    return {
        "id": job.id,
        "operation": job.operation,
        "state": status.state,
        "message": message_of(service, status),
        "progress": 1 if status.state == "done" else status.lease and status.lease.share,
        "position": service.position(job) if status.state == "waiting" else None,
        "files": links["result"],
        "reports": links["reports"],
        "references": service.references(status),
        "command": command_of(job),
    }


def _check(service: Service, visitor: Visitor, operation: str, options: Json) -> Check:
    try:
        return service.check(visitor, *spelled_out(service, visitor, operation, options))
    except StudioError as error:
        return Check(refusal=str(error))


def build(service: Service) -> None:
    def upload(files: list[FileData]) -> list[str]:
        """Turn uploaded files into references for a job's options."""
        return service.paths.take_uploads([Path(file.path) for file in files])

    def check(
        request: gr.Request, operation: str, options: Json, key: str = "", token: str = ""
    ) -> Json:
        """What a job would do, or why it would be refused, from headers alone."""
        visitor = _visitor(request, key, token)
        found = _check(service, visitor, operation, options)
        return found.model_dump(include={"refusal", "kind", "headline", "warnings"})

    def submit(
        request: gr.Request, operation: str, options: Json, key: str = "", token: str = ""
    ) -> Json:
        """Queue a merge, coalesce, split, edit or push. Options are the command line's."""
        visitor = _visitor(request, key, token)
        submitted = service.submit(visitor, *spelled_out(service, visitor, operation, options))
        service.attend(submitted)
        return _describe(service, service.status(visitor, submitted.id))

    def job(request: gr.Request, job_id: str, key: str = "") -> Json:
        """A job's state and progress, and once it has ended the paths of its downloads."""
        visitor = _visitor(request, key)
        return _describe(service, service.status(visitor, job_id))

    def jobs(request: gr.Request, key: str = "") -> list[Json]:
        """Your jobs, newest first."""
        visitor = _visitor(request, key)
        return [_describe(service, status) for status in service.jobs(visitor)]

    def cancel(request: gr.Request, job_id: str, key: str = "") -> Json:
        """Stop a waiting or running job."""
        visitor = _visitor(request, key)
        service.cancel(visitor, job_id)
        return _describe(service, service.status(visitor, job_id))

    def delete(request: gr.Request, job_id: str, key: str = "") -> str:
        """Delete a job that has ended, and its files."""
        visitor = _visitor(request, key)
        service.delete(visitor, job_id)
        return job_id

    for slow in (upload, check, submit):
        api(_answering(slow), api_name=slow.__name__, **SLOW_EVENTS)
    for quick in (job, jobs, cancel, delete):
        api(_answering(quick), api_name=quick.__name__, concurrency_id="store", concurrency_limit=8)
