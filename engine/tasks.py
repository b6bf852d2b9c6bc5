"""What every kind of job has in common: a request, the task planned from it, and a document."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from engine.files.download import NoRoomError, download, local_path
from engine.files.hub import HubClient, HubPath
from engine.files.publish import Destination
from engine.files.references import Reference
from engine.files.source import Labelled, Location, resolve
from engine.options import Options
from engine.progress import Watcher
from engine.reports.section import Document

_LOCATIONS = Path, Reference, HubPath


class Request(Options):
    """A field of type `Location` is an input."""

    # Fields that only the machine's own user may change, with the value that visitors get.
    fixed_when_shared: ClassVar[Mapping[str, object]] = {}

    output: str

    @property
    def wants_gpu(self) -> bool:
        return False

    @property
    def parts_used(self) -> Mapping[Location, Collection[str]]:
        """For a folder that is not needed whole, the subfolders that are."""
        return {}

    def completed(self, hub: HubClient | None = None) -> Self:  # noqa: ARG002
        """With the inputs that were left to their defaults filled in."""
        return self

    def paths(self) -> list[Location]:
        values = (
            value if isinstance(value, tuple) else (value,) for value in self.options().values()
        )
        given = (i.location if isinstance(i, Labelled) else i for items in values for i in items)
        return [item for item in given if isinstance(item, _LOCATIONS)]

    def relocated(self, places: Mapping[Any, Location]) -> Self:
        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            if isinstance(value, Labelled):
                return Labelled.of(value.label, move(value.location))
            return places.get(value, value) if isinstance(value, _LOCATIONS) else value

        return self.with_options(**{name: move(value) for name, value in self.options().items()})

    def resolved(self, hub: HubClient) -> Self:
        """Completed, and with each reference to the Hub pinned to a commit."""
        request = self.completed(hub)
        return request.relocated({path: resolve(path, hub) for path in request.paths()})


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
class Operation(Generic[R]):
    """A kind of job. Inputs on the Hub are checked from their headers before any is downloaded.

    In the app, people give a result only a name. `filing` says what kind of model it is, if any,
    and what the output should be for that name. A job that writes no file has none."""

    request_type: type[R]
    planner: Callable[[R], Task]
    filing: Callable[[R], tuple[str | None, str]] | None
    # For inputs whose default a deployment may set: the field, and its environment variable.
    default_settings: Mapping[str, str] = field(default_factory=dict)

    def check(self, request: R, hub: HubClient) -> Task:
        """The task, to be previewed. Nothing is downloaded."""
        return self.planner(request.resolved(hub))

    def plan(self, request: R, hub: HubClient, watch: Watcher) -> Task:
        """The task, ready to run.

        A request that has the option `stream` reads ranges: from the cache or, if it is asked to,
        on a shared deployment or where the disk has no room, from the Hub. Others need files."""
        request = request.resolved(hub)
        task = self.planner(request)
        remote = [path for path in request.paths() if isinstance(path, HubPath)]
        if not remote:
            return task
        if "stream" not in request.options():
            download(remote, request.parts_used, task.destination, watch)
            return self.planner(request.relocated({path: local_path(path) for path in remote}))
        if not (request.options()["stream"] or hub.caches):
            # Without the Hub, the task reads what the cache has, and names a file that it lacks.
            reachable = [path for path in remote if path.repository.is_reachable]
            with suppress(NoRoomError):
                download(reachable, request.parts_used, task.destination, watch)
        return task
