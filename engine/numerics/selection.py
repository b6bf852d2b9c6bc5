"""The k-th largest size among more values than fit in memory, exactly and without a sort."""

import numba
import numpy as np

from engine.numerics.arrays import Floats, Integers, Stored
from engine.numerics.jit import lazy_kernel

# The bits of a float without its sign sort as its size does. Each BF16 value has an even bin to
# itself, and the odd bin after it holds the sizes from there to the next.
_SIZE, _LOW = 0x7FFFFFFF, 0xFFFF
_BINS, _FINITE_BINS = 1 << 16, 2 * 0x7F80
_RUN = 1024
_WORDS = numba.uint32[::1]


@lazy_kernel(_WORDS, numba.int64[::1])
def _count(bits: Stored, counts: Integers) -> None:
    bins = np.empty(_RUN, np.uint32)
    for start in range(0, len(bits), _RUN):
        run = bits[start : start + _RUN]
        # Apart from the counting, this is a vector loop.
        for i in range(len(run)):
            size = np.uint32(run[i] & _SIZE)
            bins[i] = np.uint32(size >> 16) + np.uint32(np.uint32(size + _LOW) >> 16)
        for i in range(len(run)):
            counts[bins[i]] += 1


@lazy_kernel(_WORDS, numba.uint32, numba.int64[::1])
def _count_within(bits: Stored, high: int, counts: Integers) -> None:
    """Count, by their low bits, the sizes that have these high bits."""
    for start in range(0, len(bits), 32):
        run, hits = bits[start : start + 32], np.uint32(0)
        # Most runs have none, which a vector loop sees.
        for i in range(len(run)):
            hits |= np.uint32(np.uint32((run[i] & _SIZE) >> 16) == np.uint32(high))
        if hits:
            for i in range(len(run)):
                if (run[i] & _SIZE) >> 16 == high:
                    counts[np.uint64(run[i] & _LOW)] += 1


def _place_from_top(counts: Integers, rank: int) -> tuple[int, int]:
    """Which count holds the item of this rank, 1 being the last, and its rank within that one."""
    from_top = counts[::-1].cumsum()
    place = int(from_top.searchsorted(rank))
    return len(counts) - 1 - place, rank - int(from_top[place] - counts[-1 - place])


class Threshold:
    """The smallest size among the largest `share` of some values. NaN and infinity do not count.

    Show all values to `look` and call `finish_pass`, until there is a `value`. That takes two
    passes, or one where it is a BF16 value, as differences between 16-bit weights mostly are."""

    def __init__(self, share: float) -> None:
        self.value: float | None = None
        self._share = share
        self._counts = np.zeros(_BINS, np.int64)
        self._high: int | None = None
        self._rank = 0

    def look(self, values: Floats) -> None:
        bits = values.reshape(-1).view(np.uint32)
        if self._high is None:
            _count(bits, self._counts)
        else:
            _count_within(bits, self._high, self._counts)

    def finish_pass(self) -> None:
        if self._high is not None:
            self._found(self._high, _place_from_top(self._counts, self._rank)[0])
            return
        finite = self._counts[:_FINITE_BINS]
        total = int(finite.sum())
        if not total:
            self.value = 0
            return
        place, self._rank = _place_from_top(finite, max(int(self._share * total), 1))
        self._high, between = divmod(place, 2)
        if between:
            self._counts[:] = 0
        else:
            self._found(self._high, 0)

    def _found(self, high: int, low: int) -> None:
        self.value = float(np.uint32(high << 16 | low).view(np.float32))
