"""Adding LoRAs to one tensor of a model, a tile at a time."""

from collections.abc import Iterator, Sequence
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


@dataclass(frozen=True, slots=True)
class _Loaded:
    """An addition that has been read. Its delta is scaled by the strength, unless it is DoRA's."""

    start: int
    delta: Delta
    strength: float
    magnitude: Floats | None
    by_row: bool

    def add_to(self, tile: Floats, span: slice) -> None:
        first, stop = max(span.start, self.start), min(span.stop, self.start + self.delta.shape[0])
        if first >= stop:
            return
        own = slice(first - self.start, stop - self.start)
        weights = tile[first - span.start : stop - span.start]
        delta = self.delta.rows(own)
        if self.magnitude is not None:
            lengths = self.magnitude[own] if self.by_row else self.magnitude
            delta = self.strength * _decomposed(weights, delta, lengths, by_row=self.by_row)
        weights += delta


def _load(addition: Addition, space: Workspace, slot: int) -> _Loaded:
    # Imported here, so that planning needs no Numba.
    from engine.operations.deltas import read_delta, read_matrix

    patch, strength = addition.patch, addition.strength
    by_output = addition.dora_axis == "outputs"
    delta = read_delta(patch, space, slot, 1 if patch.magnitude else strength)
    magnitude = None
    if patch.magnitude:
        magnitude = read_matrix(patch.magnitude, space, (slot, "magnitude")).ravel()
        if by_output:
            magnitude = np.concatenate([magnitude[slice(*run)] for run in patch.rows])
    delta = _turned(delta) if addition.turned else delta
    return _Loaded(addition.start, delta, strength, magnitude, by_output != addition.turned)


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

        loaded = [_load(item, space, slot) for slot, item in enumerate(self.additions)]
        rows = (*self.source.shape, 1)[0]
        columns = self.source.size // rows
        # The length of a column takes every row.
        whole = any(item.magnitude is not None and not item.by_row for item in loaded)
        for span in [slice(0, rows)] if whole else tiles((rows, columns)):
            shape = span.stop - span.start, columns
            first = span.start * columns
            tile = space.buffer("tile", shape, F32)
            stored = space.load("stored", self.source, first, shape)
            widen(stored, tile)
            with np.errstate(invalid="ignore"):  # the model's own NaN stays as it is
                for item in loaded:
                    item.add_to(tile, span)
            if self.rounding == "unbiased" and self.out.dtype in {"BF16", "F16"}:
                before = stored
                if stored.dtype not in {BF16, F32}:
                    before = space.buffer("before", shape, F32)
                    widen(stored, before)
                keep_change(before, tile, first, self.out.dtype)
            space.store(self.out, first, tile)
