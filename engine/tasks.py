"""What every kind of job has in common: a request, the task planned from it, and a document."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from engine.files.hub import HubClient, is_on_hub
from engine.files.publish import Destination
from engine.options import Options
from engine.progress import Watcher
from engine.reports.section import Document


class Request(Options):
    """A field of type `Path` is an input, on this machine or on the Hub."""

    # Fields that only the machine's own user may change, with the value that visitors get.
    fixed_when_shared: ClassVar[Mapping[str, object]] = {}

    output: str

    @property
    def wants_gpu(self) -> bool:
        return False

    @property
    def parts_used(self) -> Mapping[Path, Collection[str]]:
        """For a folder that is not needed whole, the subfolders that are."""
        return {}

    def completed(self, hub: HubClient | None = None) -> Self:  # noqa: ARG002
        """With the inputs that were left to their defaults filled in."""
        return self

    def paths(self) -> list[Path]:
        values = (
            value if isinstance(value, tuple) else (value,) for value in self.options().values()
        )
        return [item for items in values for item in items if isinstance(item, Path)]

    def relocated(self, places: Mapping[Path, Path]) -> Self:
        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            return places.get(value, value) if isinstance(value, Path) else value

        return self.with_options(**{name: move(value) for name, value in self.options().items()})


class Task(Protocol):
    """A request that has passed every check."""

    @property
    def destination(self) -> Destination: ...

    def preview(self) -> Document:
        """What running would do."""

    def run(self, watch: Watcher) -> Document:
        """Do it. If anything fails, nothing is published."""


R = TypeVar("R", bound=Request)


@dataclass(frozen=True)
class Outline:
    """A task as the headers show it."""

    document: Document
    destination: Destination


@dataclass(frozen=True)
class Operation(Generic[R]):
    """A kind of job. Inputs on the Hub are checked from their headers before any is downloaded.

    In the app, people give a result only a name. `filing` says what kind of model it is, if any,
    and what the output should be for that name. A job that writes no file has none."""

    request_type: type[R]
    planner: Callable[[R], Task]
    filing: Callable[[R], tuple[str | None, str]] | None

    def outline(self, request: R, hub: HubClient) -> Outline:
        request = request.completed(hub)
        with hub.outlined(filter(is_on_hub, request.paths())) as outlines:
            task = self.planner(request.relocated(outlines.places))
            return Outline(task.preview(), task.destination)

    def plan(self, request: R, hub: HubClient, watch: Watcher) -> Task:
        request = request.completed(hub)
        if remote := list(filter(is_on_hub, request.paths())):
            with hub.outlined(remote) as outlines:
                self.planner(request.relocated(outlines.places))
                places = outlines.download(watch, request.parts_used)
            request = request.relocated(places)
        return self.planner(request)
