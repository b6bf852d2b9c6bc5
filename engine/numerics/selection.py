"""The k-th largest size among more values than fit in memory, exactly and without a sort."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from engine.numerics.arrays import Floats, Integers, Stored
from engine.numerics.jit import compile_kernel

# The bits of a float without its sign sort as its size does.
_SIZE = 0x7FFFFFFF
_LOW_BITS = 17
_BINS, _FINITE_BINS = 1 << (31 - _LOW_BITS), 0x7F800000 >> _LOW_BITS
_RUN = 32


def _count(bits: Stored, counts: Integers) -> None:
    for i in range(len(bits)):
        counts[np.uint64((bits[i] & _SIZE) >> _LOW_BITS)] += 1


def _collect(bits: Stored, wanted: int, found: Stored) -> int:
    total = 0
    for start in range(0, len(bits), _RUN):
        run, hits = bits[start : start + _RUN], np.uint32(0)
        # Most runs have none, which a vector loop sees.
        for i in range(len(run)):
            hits |= np.uint32(np.uint32((run[i] & _SIZE) >> _LOW_BITS) == np.uint32(wanted))
        if hits:
            for i in range(len(run)):
                found[np.uint64(total)] = run[i] & _SIZE
                total += (run[i] & _SIZE) >> _LOW_BITS == wanted
    return total


@cache
def _kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    words = numba.uint32[::1]
    return (
        compile_kernel(_count, (words, numba.int64[::1])),
        compile_kernel(_collect, (words, numba.uint32, words)),
    )


def _place_from_top(counts: Integers, rank: int) -> tuple[int, int]:
    """Which count holds the item of this rank, 1 being the last, and its rank within that one."""
    from_top = counts[::-1].cumsum()
    place = int(from_top.searchsorted(rank))
    return len(counts) - 1 - place, rank - int(from_top[place] - counts[-1 - place])


class Threshold:
    """The smallest size among the largest `share` of some values. NaN and infinity do not count.

    Show all values to `count`, then all of them again to `collect`, and ask for the `value`. The
    first pass makes a histogram of their top bits, and the second looks into one of its bins."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._counts = np.zeros(_BINS, np.int64)
        self._sought: tuple[int, int] | None = None
        self._sizes, self._repeats = np.empty(0, np.uint32), np.empty(0, np.int64)

    def count(self, values: Floats) -> None:
        _kernels()[0](values.reshape(-1).view(np.uint32), self._counts)

    def collect(self, values: Floats) -> None:
        finite = self._counts[:_FINITE_BINS]
        if self._sought is None and finite.any():
            self._sought = _place_from_top(finite, max(int(self._share * finite.sum()), 1))
        if self._sought:
            bits = values.reshape(-1).view(np.uint32)
            found = np.empty(len(bits) + 1, np.uint32)
            total = _kernels()[1](bits, self._sought[0], found)
            self._add(*np.unique(found[:total], return_counts=True))

    def _add(self, sizes: Stored, repeats: Integers) -> None:
        merged = np.union1d(self._sizes, sizes)
        totals = np.zeros(len(merged), np.int64)
        totals[merged.searchsorted(self._sizes)] += self._repeats
        totals[merged.searchsorted(sizes)] += repeats
        self._sizes, self._repeats = merged, totals

    @property
    def value(self) -> float:
        if self._sought is None:
            return 0
        return float(
            self._sizes.view(np.float32)[_place_from_top(self._repeats, self._sought[1])[0]]
        )
