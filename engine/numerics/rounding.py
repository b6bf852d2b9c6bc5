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

from engine.numerics.arrays import Floats, Stored
from engine.numerics.jit import compile_kernel

# The share of a row's change that rounding to the nearest may lose or add.
_TOLERANCE = 0.01
# How many of FP32's bits a format drops, and the size below which its steps get no finer.
_FORMATS = {"BF16": (16, 0.0), "F16": (13, 2.0**-14)}


@register_jitable  # type: ignore[untyped-decorator]
def _cut(value: np.float32, carry: np.uint32, dropped: int, smallest: float) -> np.float32:
    """Add `carry` to the bits that the format drops, and drop them."""
    floor = np.float32(smallest)
    lift = np.float32(np.copysign(floor, value) if abs(value) < floor else np.float32(0))
    bits = np.uint32(np.float32(value + lift).view(np.uint32) + carry)
    return np.uint32(bits >> dropped << dropped).view(np.float32) - lift


@register_jitable  # type: ignore[untyped-decorator]
def random_bits(index: np.uint32) -> np.uint32:
    """Bits that depend on `index` alone, by MurmurHash3's mixer. The highest are the best."""
    bits = np.uint32(index * np.uint32(0x9E3779B9))
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    return np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))


@register_jitable(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _add(total: np.float32, term: np.float32) -> np.float32:
    """A sum that may be taken in any order, and so in SIMD vectors."""
    return total + term


@cache
def _kernel(dtype: str, bytes_before: int) -> Callable[..., None]:
    dropped, smallest = _FORMATS[dtype]
    half, widening = 1 << (dropped - 1), 32 - 8 * bytes_before

    def round_rows(before: Stored, after: Floats, first: int) -> None:
        for row in range(len(after)):
            old, new = before[row], after[row]
            along, energy, checksum = np.float32(0), np.float32(0), np.uint32(0)
            for i in range(len(new)):
                change = new[i] - np.uint32(old[i] << widening).view(np.float32)
                error = _cut(new[i], np.uint32(half), dropped, smallest) - new[i]
                along, energy = _add(along, error * change), _add(energy, change * change)
                checksum = np.uint32(checksum + old[i] * np.uint32(2 * i + 1))
            if abs(along) <= _TOLERANCE * energy:
                continue
            # With the same numbers, a second bake would pass over the weights that the first left.
            start = first + row * len(new) + random_bits(checksum)
            for i in range(len(new)):
                value, carry = new[i], np.uint32(random_bits(np.uint32(start + i)) >> 32 - dropped)
                changed = value != np.uint32(old[i] << widening).view(np.float32)
                rounded = _cut(value, carry, dropped, smallest)
                new[i] = rounded if changed and np.isfinite(value) else value

    round_rows.__qualname__ = f"round_rows_{dtype}_{bytes_before}"
    bits = numba.from_dtype(np.dtype(f"u{bytes_before}"))[:, ::1]
    return compile_kernel(round_rows, (bits, numba.float32[:, ::1], numba.int64))


def keep_change(before: Stored, after: Floats, first: int, dtype: str) -> None:
    """Round at random, in place, the rows of `after` whose change from `before` would be lost.

    `before` is in BF16 or FP32, and `dtype` is BF16 or F16. `first` is the place of the first value
    in its tensor, so that the result does not depend on how the tensor is cut into tiles.
    """
    _kernel(dtype, before.itemsize)(before.view(f"u{before.itemsize}"), after, first)
