"""Where an input's bytes come from: a local file, the Hub, or memory.

Local files are not memory-mapped: a mapped file that is shortened kills the process.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO, Protocol, Self, cast

from pydantic import PlainSerializer, PlainValidator

from engine.errors import StudioError, reading
from engine.files.hub import HubClient, HubPath
from engine.files.references import Reference, is_on_hub, parse_location

_LARGEST_IN_MEMORY = 1 << 29

# A file or folder that can be listed and read.
InputPath = Path | HubPath
Range = tuple[InputPath, int, int]  # a file, an offset and a count of bytes
# An input of a request. Its references are replaced by what they name before it is planned.
Location = Annotated[
    InputPath | Reference,
    PlainValidator(parse_location, json_schema_input_type=str),
    PlainSerializer(str, when_used="json"),
]


class Labelled(str):
    """The text `vae=FILE`: an input, and what it is for."""

    __slots__ = ("label", "location")
    label: str
    location: InputPath | Reference

    @classmethod
    def of(cls, label: str, location: InputPath | Reference) -> Self:
        item = cls(f"{label}={location}")
        item.label, item.location = label, location
        return item


def _parse_labelled(given: object) -> Labelled:
    if isinstance(given, Labelled):
        return given
    label, _, text = given.partition("=") if isinstance(given, str) else ("", "", "")
    if not text:
        raise ValueError("give a part and a file, such as vae=FILE")
    return Labelled.of(label.strip().lower(), parse_location(text))


LabelledLocation = Annotated[
    Labelled,
    PlainValidator(_parse_labelled, json_schema_input_type=str),
    PlainSerializer(str, when_used="json"),
]


class Source(Protocol):
    """The bytes of one file."""

    def read(self, offset: int, into: memoryview) -> None:
        """Fill a buffer with the bytes from `offset` on."""


@dataclass(frozen=True)
class _LocalSource:
    """For one thread at a time."""

    path: Path
    file: io.FileIO

    def read(self, offset: int, into: memoryview) -> None:
        with reading(self.path):
            self.file.seek(offset)
            while into:
                count = self.file.readinto(into)
                if not count:
                    raise changed_error(self.path)
                into = into[count:]


@dataclass(frozen=True)
class MemorySource:
    content: bytes | bytearray

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = memoryview(self.content)[offset : offset + len(into)]


@dataclass(frozen=True, slots=True)
class Stamp:
    """Changes when a file is written to or replaced. At a commit of the Hub, nothing is."""

    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, path: InputPath) -> "Stamp":
        if isinstance(path, HubPath):
            return cls(path.size_bytes, 0)
        with reading(path):
            status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


def changed_error(path: InputPath) -> StudioError:
    return StudioError(
        f"{path}: changed while it was being read. Wait until nothing writes to it, and try again."
    )


def resolve(location: Location, hub: HubClient) -> Location:
    """What a reference to the Hub names. Any other location stays as it is."""
    if isinstance(location, Reference) and is_on_hub(location):
        return hub.open(location)
    return location


def input_path(location: Location) -> InputPath:
    """Refuse an input that is not there, or a reference that nothing has resolved."""
    with reading(location):
        if isinstance(location, Reference) or not (location.is_file() or location.is_dir()):
            raise StudioError(f"{location}: there is no such file or folder. Check the path.")
    return location


def entries_of(folder: InputPath, pattern: str = "[!.]*") -> list[InputPath]:
    """What a folder holds, in the order of the names. By default without what is hidden."""
    entries: list[InputPath] = list(folder.glob(pattern))
    return sorted(entries, key=lambda entry: entry.name)


def local_file(location: Location) -> Path | None:
    """Where an input is on this machine, if it is."""
    if isinstance(location, HubPath):
        return location.cached
    return location if isinstance(location, Path) else None


def may_lack_files(path: InputPath) -> bool:
    """Whether it is in a repository of which only some cached files are known."""
    return isinstance(path, HubPath) and not path.repository.is_listed


@contextmanager
def open_source(path: InputPath) -> Iterator[Source]:
    local = local_file(path)
    if local is None:
        yield cast(HubPath, path)
        return
    with reading(local):
        file = io.FileIO(local)
    with file:
        yield _LocalSource(local, file)


def open_file(path: InputPath) -> BinaryIO:
    """For libraries that read a whole file. One that is on the Hub is held in memory."""
    if isinstance(path, Path):
        return path.open("rb")
    if path.size_bytes > _LARGEST_IN_MEMORY:
        raise StudioError(
            f"{path}: is too large to open on the Hub. Download it, and give its path."
        )
    return io.BytesIO(read_bytes(path))


def read_bytes(path: InputPath, count: int | None = None, offset: int = 0) -> bytes:
    """`count` bytes of a file, or all of them."""
    content = bytearray(Stamp.of(path).size_bytes if count is None else count)
    with open_source(path) as source:
        source.read(offset, memoryview(content))
    return bytes(content)
