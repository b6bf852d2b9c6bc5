"""Blending one dense tensor, a tile at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Unit
from engine.execution.workspace import Workspace, overflow_error
from engine.files.header import StoredTensor, TensorSpec
from engine.methods.cwb.blend import Blender, count_agreeing_rows
from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import F32, STORAGE, Doubles, Integers, Stored
from engine.numerics.rows import MAX_TILE_ROWS, SavedDtypeOverflowError

_RESULT = -1  # the buffer slot of a result; inputs take their own number


def _spans(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut `count` items into even (start, length) runs of at most `most`."""
    runs = -(-count // most)
    length = -(-count // runs)
    return ((start, min(length, count - start)) for start in range(0, count, length))


@dataclass(frozen=True, slots=True)
class _Operands:
    """The sources of a tensor, None standing for zeros, and the tensor that they make."""

    sources: Sequence[StoredTensor | None]
    out: TensorSpec

    def load(self, space: Workspace, first: int, shape: tuple[int, ...]) -> list[Stored]:
        return [
            space.load(slot, source, first, shape) if source else np.zeros(shape, F32)
            for slot, source in enumerate(self.sources)
        ]

    def result(self, space: Workspace, shape: tuple[int, ...]) -> Stored:
        return space.buffer(_RESULT, shape, STORAGE[self.out.dtype])


@dataclass(frozen=True, slots=True)
class _WideRow:
    """`Rows` for one row that is larger than a tile. Each pass reads it again, in chunks."""

    operands: _Operands
    space: Workspace
    first: int
    chunks: Sequence[tuple[int, int]]

    def run(self, formula: str, weights: Doubles | None = None, *, store: bool = False) -> Doubles:
        sums = []
        for start, length in self.chunks:
            inputs = self.operands.load(self.space, self.first + start, (1, length))
            result = self.operands.result(self.space, (1, length))
            sums.append(self.space.backend(inputs, result).run(formula, weights, store=store))
            if store:
                self.space.write(self.operands.out.name, self.first + start, result)
        with np.errstate(invalid="ignore"):
            return np.add.reduce(sums)  # type: ignore[no-any-return]

    def part(self, rows: Integers, inputs: Integers) -> Self:  # noqa: ARG002 (it has one row)
        sources = [self.operands.sources[i] for i in inputs]
        return replace(self, operands=_Operands(sources, self.operands.out))


@dataclass(slots=True)
class BlendTensor:
    """A `Step`. With `strict`, a value that is not finite is an error."""

    sources: Sequence[StoredTensor | None]
    out: TensorSpec
    blender: Blender
    strict: bool
    row_stats: RowStatistics = field(init=False)
    _operands: _Operands = field(init=False)
    _lock: threading.Lock = field(init=False, default_factory=threading.Lock)
    _prefixes: Integers | None = None

    def __post_init__(self) -> None:
        self.row_stats, self._operands = (
            RowStatistics(len(self.sources)),
            _Operands(self.sources, self.out),
        )

    @property
    def name(self) -> str:
        return self.out.name

    @property
    def columns(self) -> int:
        return self.out.size // self.out.shape[0]

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        if len(self.sources) > 3:
            tile_bytes = max(tile_bytes // 2, 8)  # so that all of them still fit the cache
        most = tile_bytes // max(STORAGE[t.dtype].itemsize for t in (self.out, *self.sources) if t)
        if len(self.out.shape) < 2:
            for start, count in _spans(self.out.size, most):
                yield partial(self._run, partial(self._blend_values, start, count))
        else:
            for start, count in self._row_spans(most):
                yield partial(self._run, partial(self._blend_rows, start, count, most))

    def _row_spans(self, most: int) -> Iterator[tuple[int, int]]:
        return _spans(self.out.shape[0], min(max(most // self.columns, 1), MAX_TILE_ROWS))

    def _run(self, work: Callable[[Workspace], RowStatistics], space: Workspace) -> None:
        try:
            row_stats = work(space)
        except SavedDtypeOverflowError:
            raise overflow_error(self.out) from None
        if self.strict:
            refuse_unusable(row_stats, self.sources)
        with self._lock:
            self.row_stats.add(row_stats)

    def _blend_values(self, first: int, count: int, space: Workspace) -> RowStatistics:
        result = self._operands.result(space, (count,))
        inputs = self._operands.load(space, first, (count,))
        row_stats = self.blender.blend_values(space.backend, inputs, result)
        space.write(self.name, first, result)
        return row_stats

    def _blend_rows(self, start: int, count: int, most: int, space: Workspace) -> RowStatistics:
        prefixes = self._common_prefixes(most, space) - start
        columns = self.columns
        if columns > most:
            chunks = list(_spans(columns, most))
            return self.blender.blend_after(
                _WideRow(self._operands, space, start * columns, chunks), prefixes, 1
            )
        result = self._operands.result(space, (count, columns))
        inputs = self._operands.load(space, start * columns, (count, columns))
        row_stats = self.blender.blend_after(space.backend(inputs, result), prefixes, count)
        space.write(self.name, start * columns, result)
        return row_stats

    def _common_prefixes(self, most: int, space: Workspace) -> Integers:
        # Tiles run in any order, so the first to get here looks for all of them.
        with self._lock:
            if self._prefixes is None:
                self._prefixes = self.blender.find_prefixes(partial(self._find_prefix, most, space))
            return self._prefixes

    def _find_prefix(self, most: int, space: Workspace, members: Integers) -> int:
        operands = _Operands([self.sources[i] for i in members], self.out)
        for start, count in self._row_spans(most):
            for column, length in _spans(self.columns, most):
                inputs = operands.load(space, start * self.columns + column, (count, length))
                if (agreeing := count_agreeing_rows(inputs)) < count:
                    return start + agreeing
        return self.out.shape[0]


def refuse_unusable(row_stats: RowStatistics, sources: Sequence[StoredTensor | None]) -> None:
    """Stop at an input whose rows could not be blended."""
    for source, rows in zip(sources, row_stats.unusable_rows, strict=True):
        if source and rows:
            raise StudioError(
                f"{source.path}: {source.name} holds NaN or infinity. "
                "Exclude it, or use --mismatch skip to blend those rows from the other inputs."
            )
