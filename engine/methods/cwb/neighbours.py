"""The most similar pair of nearby rows, kept up to date while rows are joined.

A join is a weighted sum of two rows, so its dot products are that sum of theirs, and no row is read
again. Each row has an upper bound on its cosine with the rows in the window after it. Only the row
with the highest bound is ever searched, until a search confirms its bound.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from engine.methods.cwb.weights import MIN_NORM
from engine.numerics.arrays import Doubles, Floats, Integers
from engine.numerics.jit import lazy_kernel

# Identical rows must tie with other such pairs and reach a threshold of 1, whatever the rounding.
IDENTICAL = 1 - 1e-6

_TABLE = numba.float64[:, ::1]
_STATE = numba.float32[:, :, ::1], _TABLE, numba.int64[::1], numba.float64[::1], numba.int64


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _cosine(dots: Floats, inverse: Doubles, a: int, b: int) -> float:
    total = 0.0
    for half in range(len(dots)):
        total += dots[half, a, b] * (inverse[half, a] * inverse[half, b])
    cosine = total / len(dots)
    return 1.0 if cosine >= IDENTICAL else cosine


@lazy_kernel(*_STATE)
def _find(
    dots: Floats, inverse: Doubles, order: Integers, bounds: Doubles, reach: int
) -> tuple[int, int, float]:
    while True:
        i = 0
        for place in range(len(order)):
            if bounds[place] > bounds[i]:
                i = place
        best, j = -np.inf, -1
        for place in range(i + 1, min(i + reach + 1, len(order))):
            cosine = _cosine(dots, inverse, order[i], order[place])
            if cosine > best:
                best, j = cosine, place
        if best >= bounds[i]:
            return i, j, best
        bounds[i] = best


@lazy_kernel(*_STATE, numba.int64, numba.int64, _TABLE)
def _join(
    dots: Floats,
    inverse: Doubles,
    order: Integers,
    bounds: Doubles,
    reach: int,
    new: int,
    gone: int,
    weights: Doubles,
) -> None:
    kept = order[new]
    for half in range(len(dots)):
        a, b, table = weights[half, 0], weights[half, 1], dots[half]
        for other in order:
            if other != kept:
                table[kept, other] = table[other, kept] = (
                    a * table[kept, other] + b * table[gone, other]
                )
    for place in range(len(order)):
        # Two rows left, so the window takes in at most two more, and the new one.
        for other in (place + reach - 1, place + reach, new):
            if place < other <= place + reach and other < len(order):
                a, b = (other, place) if other == new else (place, other)
                cosine = _cosine(dots, inverse, order[a], order[b])
                if cosine > bounds[place]:
                    bounds[place] = cosine


def _inverse_length(squares: Floats) -> Doubles:
    """NaN for a row that is not finite, which then compares as less than anything."""
    lengths = np.sqrt(np.where(np.isfinite(squares), squares, np.nan), dtype=np.float64)
    return 1 / np.maximum(lengths, MIN_NORM)


class Neighbours:
    """`order` lists the remaining rows, as their places in `halves`."""

    def __init__(self, halves: Sequence[Floats], window: float) -> None:
        count, self.window = len(halves[0]), window
        self._dots = np.empty((len(halves), count, count), np.float32)
        with np.errstate(all="ignore"):
            for rows, table in zip(halves, self._dots, strict=True):
                np.matmul(rows, rows.T, out=table)
        self._inverse = np.ascontiguousarray(_inverse_length(self._dots.diagonal(axis1=1, axis2=2)))
        self.order, self._bounds = np.arange(count), np.full(count, np.inf)

    @property
    def reach(self) -> int:
        """How many rows apart a pair may be."""
        return int(self.window * (len(self.order) - 1) + 1e-9)

    def open_window(self) -> None:
        """From now on, let rows be any distance apart."""
        self.window = 1
        self._bounds[:] = np.inf

    def best(self, *, anywhere: bool = False) -> tuple[int, int, float]:
        """Places i < j and their cosine, or -inf if there is no pair. Ties go to the first."""
        count = len(self.order)
        bounds, reach = (np.full(count, np.inf), count) if anywhere else (self._bounds, self.reach)
        return _find(self._dots, self._inverse, self.order, bounds, reach)

    def join(self, i: int, j: int, weights: Doubles, squares: Floats) -> None:
        """Replace a pair with its sum by (halves, 2) `weights`, which now lies where row i did."""
        kept, gone, new = self.order[i], self.order[j], (i + j) // 2
        self.order = _moved(self.order, i, j, new, kept)
        self._bounds = _moved(self._bounds, i, j, new, np.inf)
        self._inverse[:, kept] = _inverse_length(squares)
        _join(self._dots, self._inverse, self.order, self._bounds, self.reach, new, gone, weights)


def _moved(values: Any, i: int, j: int, new: int, value: float) -> Any:
    rest = np.concatenate([values[:i], values[i + 1 : j], values[j + 1 :]])
    return np.concatenate([rest[:new], [value], rest[new:]])
