"""Converting and transposing whole matrices on the CPU."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from engine.numerics.arrays import Floats, Stored
from engine.numerics.cpu import CpuRows
from engine.numerics.formulas import MIX
from engine.numerics.jit import compile_kernel
from engine.numerics.rows import keep_rows

# Rows of these matrices often lie a power of two apart, and no more of them fit one cache set.
_BAND = 8
# FP16 starts to lose digits at 2**-14, and values spread well below their typical size.
_SMALLEST_SAFE_F16 = 2.0**-11


def widen(stored: Stored, out: Floats, scale: float = 1) -> bool:
    """Write `scale` times stored values to a contiguous float32 array. True if all are finite."""
    rows = CpuRows([stored.reshape(1, -1)], out.reshape(1, -1))
    return not rows.run(MIX, np.array([[scale]], np.float64), store=True)[0, 0]


def narrow(values: Floats, out: Stored) -> None:
    """Round a matrix to the format of `out`. Raises `SavedDtypeOverflowError`."""
    keep_rows(CpuRows([values], out), len(values))


def spare_f16(down: Floats, up: Floats) -> None:
    """Move a power of two from `down` to an `up` that scaling has made too small for FP16."""
    with np.errstate(over="ignore"):
        large, small = (math.sqrt(np.vdot(factor, factor) / factor.size) for factor in (down, up))
    if 0 < small < min(_SMALLEST_SAFE_F16, large) and math.isfinite(large):
        shift = 2.0 ** round(math.log2(min(_SMALLEST_SAFE_F16 / small, math.sqrt(large / small))))
        down /= shift
        up *= shift


@cache
def _transposer(dtype: np.dtype[Any]) -> Callable[..., None]:
    def flip(source: Stored, out: Stored) -> None:
        rows, columns = source.shape
        whole = rows - rows % _BAND
        for start in range(0, columns, 256):
            stop = min(start + 256, columns)
            for band in range(0, whole, _BAND):
                for column in range(np.uint64(start), np.uint64(stop)):
                    for row in range(_BAND):
                        out[column, np.uint64(band + row)] = source[np.uint64(band + row), column]
        for row in range(whole, rows):
            for column in range(columns):
                out[column, row] = source[row, column]

    flip.__qualname__ = f"transpose_{dtype}"
    matrix = numba.from_dtype(dtype)[:, ::1]
    return compile_kernel(flip, (matrix, matrix))


def transpose(source: Stored, out: Stored) -> None:
    if source.shape != out.shape[::-1]:
        raise ValueError("the result must have the transposed shape")
    _transposer(source.dtype)(source, out)
