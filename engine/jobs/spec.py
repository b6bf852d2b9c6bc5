"""What a child process is told and what it does: checking a request, and running it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from engine.errors import StudioError, explain_invalid
from engine.files.hub import HubClient, Token
from engine.files.publish import write_file
from engine.files.references import is_on_hub
from engine.files.source import Location
from engine.jobs.paths import CATEGORIES, hide_folders
from engine.jobs.record import Outcome, Queue
from engine.progress import Watcher
from engine.reports.render import RENDERERS, to_page
from engine.reports.section import Section
from engine.tasks import Operation, Request

Operations = Mapping[str, Operation[Any]]

PAGE = "page.html"


class JobSpec(BaseModel):
    """A job's options, and what they mean on this machine."""

    operation: str
    options: dict[str, Any]
    locations: dict[Location, Location]  # of the references
    token: Token
    root: Path  # holds the result
    models: Path | None = None  # holds it instead, by its kind
    reports: Path
    downloads: Path | None = None  # holds the visitor's inputs from the Hub, for this job alone
    defaults: dict[str, Location] = {}  # the deployment's own inputs
    hidden: list[Path] = []  # folders that messages leave out

    def request(self, operation: Operation[Any]) -> Any:
        request = parse(operation, self.options).relocated(self.locations)
        unset = {name: path for name, path in self.defaults.items() if not getattr(request, name)}
        return request.model_copy(update=unset)

    def hide(self, text: str) -> str:
        return hide_folders(text, self.hidden)

    @contextmanager
    def discreet(self) -> Iterator[None]:
        try:
            yield
        except StudioError as error:
            raise type(error)(self.hide(str(error))) from error


class Check(BaseModel):
    """What the headers say. With a refusal, the rest is as far as it was found."""

    refusal: str | None = None
    kind: str | None = None  # of the result
    shelf: str | None = None
    output: str = ""  # its name, which ends in a slash for a folder
    uses_hub: bool = False
    queue: Queue = "cpu"
    headline: str = ""
    warnings: list[str] = []
    sections: list[Section] = []


def parse(operation: Operation[Any], options: Mapping[str, Any]) -> Request:
    try:
        request: Request = operation.request_type.model_validate(options)
    except ValidationError as error:
        raise StudioError(f"Check the options: {explain_invalid(error)}.") from error
    return request


def _under(root: Path, request: Request, name: str) -> Request:
    return request.model_copy(update={"output": f"{root}{os.sep}{name}"})


def _fill(found: Check, operation: Operation[Any], spec: JobSpec) -> None:
    hub = HubClient(spec.token)
    request = spec.request(operation).completed(hub)
    remote = list(filter(is_on_hub, request.paths()))
    found.output, found.uses_hub = request.output, bool(remote) or operation.filing is None
    found.queue = "gpu" if request.wants_gpu else "cpu"
    if operation.filing:
        request = request.resolved(hub)
        found.kind, found.output = operation.filing(request)
        if spec.models and found.kind:
            found.shelf = CATEGORIES.get(found.kind, CATEGORIES["checkpoint"])
        root = spec.models / found.shelf if spec.models and found.shelf else spec.root
        request = _under(root, request, found.output)
    document = operation.check(request, hub).preview()
    found.headline, found.sections = document.headline, list(document.overview)
    found.warnings = list(map(spec.hide, document.report.warnings))


def check_job(operations: Operations, spec: JobSpec) -> Check:
    found = Check()
    try:
        with spec.discreet():
            _fill(found, operations[spec.operation], spec)
    except StudioError as error:
        found.refusal = str(error)
    return found


def prepare_job(operations: Operations, spec: JobSpec) -> tuple[Operation[Any], Request, HubClient]:
    operation = operations[spec.operation]
    request = spec.request(operation)
    if operation.filing:
        request = _under(spec.root, request, request.output)
    own = parse(operation, spec.options).paths()
    caches = dict.fromkeys(own, spec.downloads) if spec.downloads else {}
    return operation, request, HubClient(spec.token, caches)


def execute_job(operations: Operations, spec: JobSpec, watch: Watcher) -> Outcome:
    with spec.discreet():
        operation, request, hub = prepare_job(operations, spec)
        task = operation.plan(request, hub, watch)
        document = task.run(watch)
        document.report.warnings[:] = map(spec.hide, document.report.warnings)
        files = {f"report{suffix}": render(document) for suffix, render in RENDERERS.items()}
        # The command that repeats the job takes these as files.
        for name, value in request.options().items():
            if isinstance(value, BaseModel):
                files[f"{name}.json"] = [value.model_dump_json(indent=1).encode()]
        files[PAGE] = [to_page(document).encode()]
        for name, pieces in files.items():
            write_file(spec.reports / name, pieces, overwrite=True)
    shelved = {
        path.relative_to(spec.root).as_posix(): path.stat().st_mtime_ns
        for path in task.destination.sizes
        if spec.models
    }
    return Outcome(state="done", message=document.headline, shelved=shelved)
