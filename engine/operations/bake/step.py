"""Adding LoRAs to one tensor of a model, a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from engine.execution.plan import Unit
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor, TensorSpec
from engine.numerics.arrays import BF16, F32, Floats
from engine.numerics.deltas import Computed, Delta, Factored, tiles
from engine.operations.bake.targets import Addition


def _turned(delta: Delta) -> Delta:
    if isinstance(delta, Factored):
        return Factored(delta.down.T, delta.up.T)
    whole = delta.rows(slice(None)).T
    return Computed(delta.shape[::-1], lambda span: whole[span].copy())


def _decomposed(weights: Floats, delta: Floats, magnitude: Floats, *, by_row: bool) -> Floats:
    """DoRA's delta: to the direction of the sum, at the lengths that were trained."""
    delta += weights
    grouped = delta[None] if by_row else delta.reshape(len(delta), len(magnitude), -1)
    lengths = np.sqrt(np.square(grouped).sum(axis=(0, 2), keepdims=True))
    scales = magnitude[:, None] / np.maximum(lengths, 1e-12)
    result: Floats = (grouped * scales).reshape(weights.shape) - weights
    return result


def _read(addition: Addition, space: Workspace, slot: int) -> Callable[[Floats, slice], None]:
    """Read an addition. Returns a function that adds it to a tile with the rows in a span."""
    # Imported here, so that planning needs no Numba.
    from engine.operations.deltas import read_delta, read_matrix

    patch, start, by_row = addition.patch, addition.start, not addition.scales_columns
    delta = read_delta(patch, space, slot, 1 if patch.magnitude else addition.strength)
    if addition.turned:
        delta = _turned(delta)
    if patch.magnitude:
        magnitude = read_matrix(patch.magnitude, space, (slot, "magnitude")).ravel()
        if addition.dora_axis == "outputs":
            magnitude = np.concatenate([magnitude[slice(*run)] for run in patch.rows])

    def add_to(tile: Floats, span: slice) -> None:
        first, stop = max(span.start, start), min(span.stop, start + delta.shape[0])
        if first >= stop:
            return
        own = slice(first - start, stop - start)
        weights, rows = tile[first - span.start : stop - span.start], delta.rows(own)
        if patch.magnitude:
            lengths = magnitude[own] if by_row else magnitude
            rows = addition.strength * _decomposed(weights, rows, lengths, by_row=by_row)
        weights += rows

    return add_to


@dataclass(frozen=True, slots=True)
class BakeTensor:
    """A `Step` of one unit, so that the factors are read once. Additions act in order."""

    source: StoredTensor
    out: TensorSpec
    additions: Sequence[Addition]
    rounding: Literal["unbiased", "nearest"] = "unbiased"

    @property
    def reads(self) -> Iterator[StoredTensor | None]:
        for addition in self.additions:
            yield from (*addition.patch.tensors, addition.patch.magnitude)
        yield self.source

    @property
    def name(self) -> str:
        return self.out.name

    def units(self, _: int) -> Iterator[Unit]:
        yield self._run

    def _run(self, space: Workspace) -> None:
        from engine.numerics.conversion import widen
        from engine.numerics.rounding import keep_change

        adders = [_read(item, space, slot) for slot, item in enumerate(self.additions)]
        rows = (*self.source.shape, 1)[0]
        columns = self.source.size // rows
        # The length of a column takes every row.
        whole = any(item.scales_columns for item in self.additions)
        for span in [slice(0, rows)] if whole else tiles((rows, columns)):
            shape = span.stop - span.start, columns
            first = span.start * columns
            tile = space.buffer("tile", shape, F32)
            stored = space.load("stored", self.source, first, shape)
            widen(stored, tile)
            with np.errstate(invalid="ignore"):  # the model's own NaN stays as it is
                for add_to in adders:
                    add_to(tile, span)
            if self.rounding == "unbiased" and self.out.dtype in {"BF16", "F16"}:
                before = stored
                if stored.dtype not in {BF16, F32}:
                    before = space.buffer("before", shape, F32)
                    widen(stored, before)
                keep_change(before, tile, first, self.out.dtype)
            space.store(self.out, first, tile)
