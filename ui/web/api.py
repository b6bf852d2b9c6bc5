"""The named HTTP API."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.data_classes import FileData
from gradio.events import api

from engine.errors import StudioError
from engine.jobs.record import Status
from engine.jobs.service import Service, Visitor
from ui.cli.repeat import command_of
from ui.web.downloads import files_of, link_to
from ui.web.job_view import message_of
from ui.web.page import SHORTEST_KEY, visitor_of

Json = dict[str, Any]


@contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except StudioError as error:
        raise gr.Error(str(error), print_exception=False) from error


@contextmanager
def _visiting(request: gr.Request, key: str, token: str = "") -> Iterator[Visitor]:
    """Without a key or a login, jobs belong to the client object that submitted them."""
    with _answering():
        if not request.username and len(key := key or request.session_hash or "") < SHORTEST_KEY:
            raise StudioError(f"key: give a secret of at least {SHORTEST_KEY} characters.")
        yield visitor_of(request, key, token)


def _describe(service: Service, status: Status) -> Json:
    job, files = status.job, files_of(service, status) if status.ending else {}
    links = {
        group: {
            name.partition("/")[2]: link_to(job, name)
            for name in files
            if name.startswith(f"{group}/")
        }
        for group in ("result", "reports")
    }
    return {
        "id": job.id,
        "operation": job.operation,
        "state": status.state,
        "message": message_of(service, status),
        "progress": 1 if status.state == "done" else status.beat and status.beat.share,
        "position": service.position(job) if status.state == "waiting" else None,
        "files": links["result"],
        "reports": links["reports"],
        "references": service.references(status),
        "command": command_of(job),
    }


def build(service: Service) -> None:
    def upload(files: list[FileData]) -> list[str]:
        """Turn uploaded files into references for a job's options."""
        with _answering():
            return service.places.take_uploads([Path(str(dict(f).get("path"))) for f in files])

    def check(
        request: gr.Request, operation: str, options: Json, key: str = "", token: str = ""
    ) -> Json:
        """What a job would do, or why it would be refused, from headers alone."""
        with _visiting(request, key, token) as visitor:
            found = service.check(visitor, operation, options)
            return found.model_dump(include={"refusal", "kind", "headline", "warnings"})

    def submit(
        request: gr.Request, operation: str, options: Json, key: str = "", token: str = ""
    ) -> Json:
        """Queue a merge, coalesce, split, edit or push. Options are the command line's."""
        with _visiting(request, key, token) as visitor:
            submitted = service.submit(visitor, operation, options)
            service.attend(submitted)
            return _describe(service, service.status(visitor, submitted.id))

    def job(request: gr.Request, job_id: str, key: str = "") -> Json:
        """A job's state and progress, and once it has ended the paths of its downloads."""
        with _visiting(request, key) as visitor:
            return _describe(service, service.status(visitor, job_id))

    def jobs(request: gr.Request, key: str = "") -> list[Json]:
        """Your jobs, newest first."""
        with _visiting(request, key) as visitor:
            return [_describe(service, status) for status in service.jobs(visitor)]

    def cancel(request: gr.Request, job_id: str, key: str = "") -> Json:
        """Stop a waiting or running job."""
        with _visiting(request, key) as visitor:
            service.cancel(visitor, job_id)
            return _describe(service, service.status(visitor, job_id))

    def delete(request: gr.Request, job_id: str, key: str = "") -> str:
        """Delete a job that has ended, and its files."""
        with _visiting(request, key) as visitor:
            service.delete(visitor, job_id)
            return job_id

    for slow in (upload, check, submit):
        api(slow, api_name=slow.__name__, concurrency_id="children", concurrency_limit=16)
    for quick in (job, jobs, cancel, delete):
        api(quick, api_name=quick.__name__, concurrency_id="store", concurrency_limit=8)
