"""Pushing a result to the Hugging Face Hub, with a model card made from its record."""

import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from engine.errors import StudioError
from engine.files.hub import TIMEOUT_S, HubClient, explained
from engine.files.model import open_model
from engine.files.publish import Destination
from engine.files.source import Location
from engine.operations.inspect import inspect_model
from engine.progress import Progress, Watcher
from engine.recipes import RECORD_KEY
from engine.reports.render import to_markdown
from engine.reports.report import JobReport, Run
from engine.reports.section import Document, Section
from engine.tasks import Operation, Request, Task
from engine.units import count_of, format_bytes

_CARD = "README.md"


class PushRequest(Request):
    """Push models to a repository on the Hugging Face Hub, with a model card."""

    inputs: tuple[Location, ...] = Field(
        min_length=1, max_length=8, description="Model files, or one model folder."
    )
    output: str = Field(description="The repository: owner/name.")
    public: bool = Field(False, description="Let everyone see it. By default only you can.")
    overwrite: bool = Field(
        False, description="Push into an existing repository, replacing files of the same name."
    )

    @field_validator("output")
    @classmethod
    def _names_a_repository(cls, output: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", output):
            raise ValueError("give the repository as owner/name, such as you/mix")
        return output


class PushReport(JobReport):
    """`files` gives sizes in bytes."""

    kind: Literal["push"] = "push"
    repository: str
    public: bool
    files: dict[str, int]


def _files(path: Location) -> dict[str, Path]:
    """Only what the model is made of: its folder may hold anything else."""
    if not isinstance(path, Path):
        raise StudioError(f"{path}: is on the Hub already. Give a file on this machine.")
    model = open_model(path)
    if not isinstance(model.folder, Path):
        return {path.name: path}
    names = list(model.side_files())
    for component in model.components:
        indexes = (model.folder / component.prefix).glob("*.index*.json")
        files = [*(header.path for header in component.headers), *indexes]
        names += [component.prefix + file.name for file in files]
    return {name: model.folder / name for name in names}


def _model_card(request: PushRequest) -> str:
    """Metadata is left out, as trainers put their paths there."""
    found = [inspect_model(open_model(path)) for path in request.inputs]
    parts = [part for item in found for part in item.sections() if part.title != "Metadata"]
    parts = [replace(p, title="How it was made") if p.title == RECORD_KEY else p for p in parts]
    tags = ["consensus-studio"]
    if any(item.record for item in found):
        tags.append("merge")
    if found[0].kind == "lora":
        tags.append("lora")
    headline = "Pushed from Consensus Studio. The licences of its sources apply to it."
    card = Document(request.output.partition("/")[2], headline, JobReport(warnings=[]), parts)
    return f"---\ntags: [{', '.join(tags)}]\n---\n\n{to_markdown(card)}"


@dataclass(frozen=True)
class _Push:
    request: PushRequest
    files: dict[str, Path]
    card: str
    hub: HubClient

    @property
    def destination(self) -> Destination:
        return Destination(Path(), {}, self.request.overwrite, list(self.files.values()))

    def preview(self, run: Run | None = None) -> Document:
        sizes = {name: path.stat().st_size for name, path in self.files.items()}
        repository, public = self.request.output, self.request.public
        report = PushReport(repository=repository, public=public, files=sizes, warnings=[], run=run)
        headline = (
            f"{'Pushed' if run else 'Would push'} {count_of(len(sizes), 'file')} "
            f"({format_bytes(sum(sizes.values()))}) to hf://{repository}, "
            f"which is {'public' if public else 'private'}."
        )
        table = [("Name", "Size"), *((name, format_bytes(size)) for name, size in sizes.items())]
        return Document("Push report", headline, report, [Section("Files", table=table)])

    def run(self, watch: Watcher) -> Document:
        from huggingface_hub import CommitOperationAdd, HfApi

        started, repository = time.perf_counter(), self.request.output
        api = HfApi(token=self.hub.token)
        watch(Progress("Uploading"))
        present = self.admit()
        with explained(f"hf://{repository}"):
            if present is None:
                api.create_repo(repository, private=not self.request.public)
            added = [CommitOperationAdd(name, path) for name, path in self.files.items()]
            if _CARD not in (present or ()):
                added.append(CommitOperationAdd(_CARD, self.card.encode()))
            api.create_commit(repository, added, commit_message="Add from Consensus Studio")
        return self.preview(Run(seconds=time.perf_counter() - started))

    def admit(self) -> set[str] | None:
        """The repository's files, if it exists. One that cannot take this push is refused."""
        from huggingface_hub import HfApi, errors

        api, name = HfApi(token=self.hub.token), f"hf://{self.request.output}"
        with explained(name):
            try:
                info = api.model_info(self.request.output, timeout=TIMEOUT_S)
            except errors.GatedRepoError:
                raise
            except errors.RepositoryNotFoundError:
                return None
        present, is_public = {file.rfilename for file in info.siblings or ()}, not info.private
        if present - {".gitattributes"} and not self.request.overwrite:
            raise StudioError(f"{name}: exists already. Choose another name, or add --overwrite.")
        if is_public != self.request.public:
            state, remedy = ("public", "add") if is_public else ("private", "leave out")
            raise StudioError(f"{name}: is {state}. Choose another name, or {remedy} --public.")
        return present


def _plan_push(request: PushRequest, hub: HubClient | None = None) -> _Push:
    from huggingface_hub import get_token

    hub, files = hub or HubClient(), dict[str, Path]()
    for path in request.inputs:
        for name, file in _files(path).items():
            if files.setdefault(name, file) != file:
                raise StudioError(f"{path}: has {name}, as another input has. Push them apart.")
    if not (get_token() if hub.token is None else hub.token):
        raise StudioError(
            f"hf://{request.output}: pushing needs a token that may write. "
            "Give one (`hf auth login`, or the token field in the app)."
        )
    return _Push(request, files, _model_card(request), hub)


class _PushOperation(Operation[PushRequest]):
    """The one job whose task needs the Hub itself."""

    def check(self, request: PushRequest, hub: HubClient) -> Task:
        task = _plan_push(request, hub)
        task.admit()
        return task

    def plan(self, request: PushRequest, hub: HubClient, watch: Watcher) -> Task:  # noqa: ARG002
        return _plan_push(request, hub)


PUSH = _PushOperation(PushRequest, _plan_push, None)
