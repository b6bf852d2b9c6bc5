"""A plan: every byte that a job will write, decided from headers alone."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

from engine.errors import StudioError
from engine.execution.workspace import Workspace
from engine.files.header import (
    MAX_HEADER_BYTES,
    JoinedTensor,
    PackedTensor,
    ScaledTensor,
    StoredTensor,
    TensorSpec,
    lay_out,
)
from engine.files.publish import Destination
from engine.files.source import InputPath, Stamp
from engine.progress import Watcher
from engine.reports.report import JobReport

R = TypeVar("R", bound=JobReport)
Other = TypeVar("Other", bound=JobReport)

# Runs on any thread, in any order. It may be rerun on the CPU, so it notes its statistics last.
Unit = Callable[[Workspace], None]


class Step(Protocol):
    """The work for one layer."""

    @property
    def name(self) -> str: ...

    @property
    def reads(self) -> Iterable[StoredTensor | None]:
        """The tensors that it loads. Those that are streamed are fetched ahead of it."""

    def units(self, tile_bytes: int, /) -> Iterator[Unit]:
        """Cut the work into units that each need about `tile_bytes` of every input at a time."""


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies the bytes of `source` to the output tensor or side file `name`."""

    name: str
    source: StoredTensor

    @classmethod
    def of(cls, name: str, source: StoredTensor) -> "Copy | Convert":
        if isinstance(source, ScaledTensor | PackedTensor | JoinedTensor):
            return Convert(name, source, source.dtype)
        return cls(name, source)

    @property
    def reads(self) -> Iterable[StoredTensor]:
        return [self.source]

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        size_bytes = self.source.size_bytes
        for start in range(0, size_bytes, tile_bytes):
            yield partial(self._copy, start, min(tile_bytes, size_bytes - start))

    def _copy(self, start: int, count: int, space: Workspace) -> None:
        offset = self.source.offset + start
        buffer = space.buffer(0, (count,), np.dtype(np.uint8), offset)
        space.reader.read(self.source.path, offset, buffer)
        space.write(self.name, start, buffer)


@dataclass(frozen=True, slots=True)
class Convert:
    """Writes the values of a tensor in `dtype`. It may be quantised, or stored in pieces."""

    name: str
    source: StoredTensor
    dtype: str

    @property
    def reads(self) -> Iterable[StoredTensor]:
        return [self.source]

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        step, size = tile_bytes // 4, self.source.size
        return (partial(self._convert, i, min(step, size - i)) for i in range(0, size, step))

    def _convert(self, first: int, count: int, space: Workspace) -> None:
        out = TensorSpec(self.name, self.dtype, self.source.shape)
        space.store(out, first, space.load(0, self.source, first, (1, count)))


@dataclass(frozen=True, slots=True)
class Constant:
    """Writes bytes that the planner already has."""

    name: str
    content: bytes | memoryview
    reads = ()

    def units(self, _: int) -> Iterator[Unit]:
        yield lambda space: space.write(self.name, 0, np.frombuffer(self.content, np.uint8))


@dataclass(frozen=True)
class OutputFile:
    """A file that starts with `head`, and has room for what steps write at `offsets`."""

    path: Path
    size_bytes: int
    head: bytes = b""
    offsets: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_tensors(
        cls,
        path: Path,
        tensors: Sequence[TensorSpec],
        metadata: Mapping[str, str],
        prefix: str = "",
    ) -> "OutputFile":
        """A safetensors file. Its header leaves `prefix` off the names."""
        inner = (TensorSpec(t.name.removeprefix(prefix), t.dtype, t.shape) for t in tensors)
        head, offsets = lay_out(inner if prefix else tensors, metadata)
        if len(head) > MAX_HEADER_BYTES:
            raise StudioError(
                f"{path}: would have a header over the limit of 100 MB. Discard some tensors."
            )
        size = len(head) + sum(tensor.size_bytes for tensor in tensors)
        if prefix:
            offsets = {prefix + name: offset for name, offset in offsets.items()}
        return cls(path, size, head, offsets)


@dataclass(frozen=True)
class RunOptions:
    """How to run a plan."""

    device: Literal["cpu", "cuda"] = "cpu"
    lazy_load: bool = True
    force_clear_cache: bool = False
    max_threads: int = sys.maxsize  # for plans whose units need much memory
    computes_much: bool = False  # for each byte that it writes, so that small steps need threads


@dataclass(frozen=True)
class Plan(Generic[R]):
    """`report` describes the plan before it has run, and the result afterwards.

    Where the shapes of a result depend on its inputs' values, the plan is for the largest that it
    can be, and `refine` reads the inputs and returns the one to run."""

    sources: Mapping[InputPath, Stamp]
    files: Sequence[OutputFile]
    destination: Destination
    steps: Sequence[Step]
    options: RunOptions
    report: Callable[[], R]
    planning_s: float
    refine: "Callable[[Watcher], Plan[R]] | None" = None

    def reporting(self, change: Callable[[R], Other]) -> "Plan[Other]":
        """The same plan, with a report made from this one's."""
        changed: dict[str, Any] = {"report": lambda: change(self.report())}
        if refine := self.refine:
            changed["refine"] = lambda watch: refine(watch).reporting(change)
        return Plan(**vars(self) | changed)
