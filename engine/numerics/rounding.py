"""Rounding changed weights to 16 bits without losing the change.

A weight that was stored in BF16 lies on a step of that format, so rounding to the nearest takes
back any change of under half a step. Stochastic rounding keeps the change on average, but has at
least twice the squared error, so only the rows that need it get it.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from numba.extending import register_jitable

from engine.numerics.arrays import Floats
from engine.numerics.jit import compile_kernel

# The share of a row's change that rounding to the nearest may lose or add.
_TOLERANCE = 0.01
# The bits of the mantissa, and the power of two below which steps get no finer. BF16's is lower
# still, but there a step would be subnormal in FP32.
_FORMATS = {"BF16": (7, -100), "F16": (10, -14)}


@register_jitable  # type: ignore[untyped-decorator]
def _step(value: np.float32, precision: np.float32, smallest: np.float32) -> np.float32:
    """The distance between the two values of the format that lie around `value`."""
    power = np.uint32(np.float32(value).view(np.uint32) & 0x7F800000).view(np.float32)
    return max(power, smallest) * precision


@register_jitable  # type: ignore[untyped-decorator]
def _checksum(row: Floats) -> np.uint32:
    total = np.uint32(0)
    for i in range(len(row)):
        bits = np.float32(row[i]).view(np.uint32)
        total = np.uint32(total + (bits ^ (bits >> np.uint32(13))))
    return total


@register_jitable  # type: ignore[untyped-decorator]
def _uniform(index: int) -> np.float32:
    """A number in [0, 1) that depends on `index` alone, by MurmurHash3's mixer."""
    bits = np.uint32(np.uint32(index) * np.uint32(0x9E3779B9))
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.float32(np.int32(bits >> np.uint32(8))) * np.float32(2.0**-24)


@register_jitable(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _nearest_keeps(old: Floats, new: Floats, precision: np.float32, smallest: np.float32) -> bool:
    """Whether the error of rounding a row to the nearest has next to no part along its change."""
    along, energy = np.float32(0), np.float32(0)
    for i in range(len(new)):
        step, change = _step(new[i], precision, smallest), new[i] - old[i]
        along += (np.rint(new[i] / step) * step - new[i]) * change
        energy += change * change
    return bool(abs(along) <= _TOLERANCE * energy)


def _round_rows(
    before: Floats, after: Floats, first: int, precision: np.float32, smallest: np.float32
) -> None:
    for row in range(len(after)):
        old, new = before[row], after[row]
        if _nearest_keeps(old, new, precision, smallest):
            continue
        # With the same numbers, a second bake would pass over the weights that the first left.
        start = first + row * len(new) + _checksum(old)
        for i in range(len(new)):
            value = new[i]
            step = _step(value, precision, smallest)
            below = np.floor(value / step)
            goes_up = _uniform(start + i) < value / step - below
            rounded = (below + np.float32(goes_up)) * step
            new[i] = rounded if np.isfinite(value) and value != old[i] else value


@cache
def _kernel() -> Callable[..., None]:
    matrix, number = numba.float32[:, ::1], numba.float32
    return compile_kernel(_round_rows, (matrix, matrix, numba.int64, number, number))


def keep_change(before: Floats, after: Floats, first: int, dtype: str) -> None:
    """Round at random, in place, the rows of `after` whose change from `before` would be lost.

    `dtype` is BF16 or F16. `first` is the place of the first value in its tensor, so that the
    result does not depend on how the tensor is cut into tiles.
    """
    mantissa_bits, lowest_power = _FORMATS[dtype]
    _kernel()(before, after, first, 2.0**-mantissa_bits, 2.0**lowest_power)
