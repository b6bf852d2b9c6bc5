"""What a child process is told and what it does: checking a request, and running it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from engine.errors import StudioError, explain_invalid
from engine.files.hub import HubClient, Token
from engine.files.publish import write_file
from engine.files.references import is_on_hub, scheme_of
from engine.files.source import Location
from engine.jobs.paths import CATEGORIES, KEPT_WITH_JOB, JobPaths, hide_folders
from engine.jobs.record import Job, Outcome, Queue
from engine.progress import Watcher
from engine.reports.render import RENDERERS, to_page
from engine.reports.section import Section
from engine.tasks import Operation, Request, Task

Operations = Mapping[str, Operation[Any]]

PAGE = "page.html"


class JobSpec(BaseModel):
    """A job, and all else that a child process needs to check or run it on this machine."""

    job: Job
    paths: JobPaths
    locations: dict[Location, Location]  # where each of its references leads
    defaults: dict[str, Location]  # the inputs that the deployment has set, by field
    token: Token

    def request(self, operation: Operation[Any]) -> Request:
        request = parse(operation, self.job.options).relocated(self.locations)
        unset = {name: path for name, path in self.defaults.items() if not getattr(request, name)}
        return request.model_copy(update=unset)

    def hide(self, text: str) -> str:
        """Take the folders that the visitor did not name out of a message."""
        kept = [path for given, path in self.locations.items() if scheme_of(given) in KEPT_WITH_JOB]
        folders = [
            path.parent for path in (*kept, *self.defaults.values()) if isinstance(path, Path)
        ]
        folders += filter(None, [self.paths.data, self.paths.models])
        return hide_folders(text, [*folders, self.paths.folder(self.job) / "result"])


class Check(BaseModel):
    """What a job would do. With a refusal, the other fields hold what was found before it."""

    refusal: str | None = None
    kind: str | None = None  # of the result
    shelf: str | None = None  # the category of the models folder that would take it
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
    found.output = request.output
    found.uses_hub = operation.filing is None or any(map(is_on_hub, request.paths()))
    found.queue = "gpu" if request.wants_gpu else "cpu"
    if operation.filing:
        request = request.resolved(hub)
        found.kind, found.output = operation.filing(request)
        root = spec.paths.result_root(spec.job)
        is_example = "example" in map(scheme_of, spec.locations)
        if found.kind and spec.paths.models and not spec.job.shared and not is_example:
            found.shelf = CATEGORIES.get(found.kind, CATEGORIES["checkpoint"])
            root = spec.paths.shelf(found.shelf)
        request = _under(root, request, found.output)
    document = operation.check(request, hub).preview()
    found.headline, found.sections = document.headline, list(document.overview)
    found.warnings = list(map(spec.hide, document.report.warnings))


def check_job(operations: Operations, spec: JobSpec) -> Check:
    """Plan a job from headers alone, and find its result's name and folder."""
    found = Check()
    try:
        _fill(found, operations[spec.job.operation], spec)
    except StudioError as error:
        found.refusal = spec.hide(str(error))
    return found


def plan_job(operations: Operations, spec: JobSpec, watch: Watcher) -> tuple[Request, Task]:
    """Plan a job and download what it needs. Shared jobs keep their downloads to themselves."""
    job, operation = spec.job, operations[spec.job.operation]
    request = spec.request(operation)
    if operation.filing:
        request = _under(spec.paths.result_root(job), request, request.output)
    private = parse(operation, job.options).paths() if job.shared else []
    hub = HubClient(spec.token, dict.fromkeys(private, spec.paths.downloads(job)))
    return request, operation.plan(request, hub, watch)


def execute_job(operations: Operations, spec: JobSpec, watch: Watcher) -> Outcome:
    """Run a job, and write its reports."""
    request, task = plan_job(operations, spec, watch)
    document = task.run(watch)
    document.report.warnings[:] = map(spec.hide, document.report.warnings)
    reports = {f"report{suffix}": render(document) for suffix, render in RENDERERS.items()}
    # The command that repeats the job takes these as files.
    for name, value in request.options().items():
        if isinstance(value, BaseModel):
            reports[f"{name}.json"] = [value.model_dump_json(indent=1).encode()]
    reports[PAGE] = [to_page(document).encode()]
    for name, pieces in reports.items():
        write_file(spec.paths.reports(spec.job) / name, pieces, overwrite=True)
    root = spec.paths.result_root(spec.job)
    files = task.destination.sizes if spec.job.shelf else {}
    shelved = {file.relative_to(root).as_posix(): file.stat().st_mtime_ns for file in files}
    return Outcome(state="done", message=document.headline, shelved=shelved)
