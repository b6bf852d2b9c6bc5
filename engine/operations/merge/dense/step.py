"""Merging one dense tensor, a tile at a time, by any method."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Unit
from engine.execution.workspace import Workspace, overflow_error
from engine.files.header import StoredTensor, TensorSpec
from engine.methods.protocol import TensorMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Chunk, Mask, Tile
from engine.numerics.arrays import BF16, F32, STORAGE, Doubles, Integers, Stored
from engine.numerics.differences import Differences
from engine.numerics.formulas import SQUARES, Formula, Rows
from engine.numerics.rows import (
    MAX_TILE_ROWS,
    SUMMED_COLUMNS,
    SavedDtypeOverflowError,
    keep_rows,
    split_by_presence,
    vector_as_rows,
)

Span = tuple[int, int]  # a start and a length

_RESULT = -1  # the buffer slot of a result; inputs take their own number
_CHUNK_VALUES = 1 << 19  # whatever the tiles are, so that no measurement depends on them
_adding_up = threading.Lock()


def _spans(count: int, most: int) -> Iterator[Span]:
    """Cut `count` items into even runs of at most `most`."""
    runs = -(-count // most)
    length = -(-count // runs)
    return ((start, min(length, count - start)) for start in range(0, count, length))


@dataclass(slots=True)
class MergeTensor:
    """A `Step`. With `strict`, NaN is an error.

    `sources` has one entry for each weight, where None stands for zeros. For a method that works on
    differences, any masks follow them, and last the base."""

    sources: Sequence[StoredTensor | Mask | None]
    out: TensorSpec
    method: TensorMethod
    weights: tuple[float, ...]
    strict: bool
    row_stats: RowStatistics = field(init=False)

    def __post_init__(self) -> None:
        self.row_stats = RowStatistics(len(self.weights))

    @property
    def name(self) -> str:
        return self.out.name

    @property
    def reads(self) -> list[StoredTensor]:
        return [source for source in self.sources if isinstance(source, StoredTensor)]

    def tiling(self, tile_bytes: int) -> tuple[list[Span], int]:
        """The tiles, and the most values that one holds."""
        if len(self.reads) > 3:
            tile_bytes = max(tile_bytes // 2, 8)  # so that all of them still fit the cache
        most = tile_bytes // max(STORAGE[t.dtype].itemsize for t in (self.out, *self.reads))
        return self._tile_spans(most), most

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        spans, most = self.tiling(tile_bytes)
        if self.method.measures:
            yield lambda space: self.mix_tiles(spans, most, self.measure(space), space)
        else:
            for span in spans:
                yield partial(self.mix_tiles, [span], most, None)

    def load(
        self, space: Workspace, first: int, shape: tuple[int, ...]
    ) -> tuple[list[Stored], Stored]:
        """The sources' elements from `first` on, and room for their result."""
        inputs = []
        for slot, source in enumerate(self.sources):
            if isinstance(source, StoredTensor):
                inputs.append(self.read(space, slot, source, first, shape))
            elif source is None:
                inputs.append(np.zeros(shape, F32))
            else:
                room = space.buffer(slot, (math.prod(shape) + 2,), BF16)
                inputs.append(source(first, room).reshape(shape))
        return inputs, space.buffer(_RESULT, shape, STORAGE[self.out.dtype])

    def read(
        self, space: Workspace, slot: int, source: StoredTensor, first: int, shape: tuple[int, ...]
    ) -> Stored:
        return space.view(slot, source, first, shape)

    def write(self, space: Workspace, first: int, result: Stored) -> None:
        space.write(self.name, first, result)

    @property
    def _is_vector(self) -> bool:
        return len(self.out.shape) < 2

    def _tile_spans(self, most: int) -> list[Span]:
        """Runs of rows or, in a vector, of values."""
        if self._is_vector:
            return list(_spans(self.out.size, most))
        rows = self.out.shape[0]
        return list(_spans(rows, min(max(most // (self.out.size // rows), 1), MAX_TILE_ROWS)))

    def _chunks(self, space: Workspace) -> Iterator[Chunk]:
        rows = 1 if self._is_vector else self.out.shape[0]
        columns = self.out.size // rows
        for start, count in [(0, 1)] if self._is_vector else self._tile_spans(_CHUNK_VALUES):
            for column, length in _spans(columns, _CHUNK_VALUES):
                inputs, result = self.load(space, start * columns + column, (count, length))
                scratch = partial(space.buffer, "measuring")
                yield Chunk(start, inputs, space.backend(inputs, result), scratch)

    def measure(self, space: Workspace) -> object:
        return self.method.measure(partial(self._chunks, space), self.weights)

    def mix_tiles(
        self, spans: Iterable[Span], most: int, measured: object, space: Workspace
    ) -> None:
        try:
            found = [
                self._mix(operands, span[0], count, measured)
                for span in spans
                for operands, count in self._tiles(span, most, space)
            ]
        except SavedDtypeOverflowError:
            raise overflow_error(self.out) from None
        with _adding_up:
            for row_stats in found:
                self.row_stats.add(row_stats)
        if self.strict:
            has_base = len(self.sources) > len(self.weights)
            refuse_unusable(self.row_stats, self.sources, has_base=has_base)

    def _tiles(self, span: Span, most: int, space: Workspace) -> Iterator[tuple[Rows, int]]:
        """Yield rows and their count. The result is written once the caller has mixed them."""
        start, count = span
        columns = 1 if self._is_vector else self.out.size // self.out.shape[0]
        if columns > most:
            # Cut where the kernels cut a whole row, so that its sums are rounded in the same way.
            length = max(most // SUMMED_COLUMNS, 1) * SUMMED_COLUMNS
            chunks = [(at, min(length, columns - at)) for at in range(0, columns, length)]
            wide = _WideRow(self, space, start * columns, chunks)
            written_bytes = space.written_bytes + columns * STORAGE[self.out.dtype].itemsize
            yield wide, 1
            space.written_bytes = written_bytes  # a row with NaN is written twice
            return
        inputs, result = self.load(space, start * columns, (count, columns))
        if self._is_vector:
            yield from vector_as_rows(space.backend, inputs, result)
        else:
            yield space.backend(inputs, result), count
        self.write(space, start * columns, result)

    def _mix(self, operands: Rows, start: int, count: int, measured: object) -> RowStatistics:
        """Where an input's row is not finite, that row is made of the other inputs."""
        inputs, rows = len(self.weights), operands
        if len(self.sources) > inputs:
            rows = Differences(operands, inputs, masked=len(self.sources) > inputs + 1)
        tile = Tile(rows, start, count, self.weights, range(inputs), self._is_vector)
        with suppress(SavedDtypeOverflowError):
            row_stats = self.method.mix(tile, measured)
            if not row_stats.anchor_rows:
                return row_stats
        usable = np.isfinite(rows.run(SQUARES))
        if usable.all():
            raise SavedDtypeOverflowError
        row_stats = RowStatistics(inputs)
        row_stats.unusable_rows[:] = (~usable).sum(axis=0)
        for chosen, members in split_by_presence(usable):
            if not len(members):
                keep_rows(operands.part(chosen, np.zeros(1, np.int64)), len(chosen))
                row_stats.anchor_rows += len(chosen)
                continue
            weights = tuple(self.weights[i] for i in members)
            part = Tile(
                rows.part(chosen, members),
                start,
                len(chosen),
                weights,
                members.tolist(),
                self._is_vector,
            )
            row_stats.add(self.method.mix(part, measured), members)
        return row_stats


@dataclass(frozen=True, slots=True)
class _WideRow:
    """`Rows` for one row that is larger than a tile. Each pass reads it again, in chunks."""

    step: MergeTensor
    space: Workspace
    first: int
    chunks: Sequence[Span]

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        sums = []
        for start, length in self.chunks:
            inputs, result = self.step.load(self.space, self.first + start, (1, length))
            sums.append(self.space.backend(inputs, result).run(formula, weights, store=store))
            if store:
                self.space.write(self.step.name, self.first + start, result)
        with np.errstate(invalid="ignore"):
            return np.add.reduce(sums)  # type: ignore[no-any-return]

    def part(self, rows: Integers, inputs: Integers) -> Self:  # noqa: ARG002 (it has one row)
        sources = [self.step.sources[i] for i in inputs]
        return replace(self, step=replace(self.step, sources=sources))


def refuse_unusable(
    row_stats: RowStatistics, sources: Sequence[object], *, has_base: bool = False
) -> None:
    """Stop at an input whose rows could not be blended."""
    where = ", here or in the base" if has_base else ""
    for source, rows in zip(sources, row_stats.unusable_rows, strict=False):
        if isinstance(source, StoredTensor) and rows:
            raise StudioError(
                f"{source.path}: {source.name} holds NaN or infinity{where}. "
                "Exclude it, or use --mismatch skip to blend those rows from the other inputs."
            )
