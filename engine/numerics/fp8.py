"""Reading FP8, through a table of its 256 values."""

from functools import cache

import numba
import numpy as np

from engine.numerics.arrays import F32, FP8_FORMATS, Floats, Stored
from engine.numerics.jit import lazy_kernel


@cache
def _values(dtype: str) -> Floats:
    bits, bias = FP8_FORMATS[dtype]
    exponent, mantissa = np.divmod(np.arange(128), 1 << bits)
    sizes = ((exponent > 0) + mantissa / (1 << bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == "F8_E4M3":
        sizes[-1] = np.nan
    elif dtype == "F8_E5M2":
        sizes[-4:] = np.inf, np.nan, np.nan, np.nan
    table = np.concatenate([sizes, -sizes]).astype(F32)
    if dtype.endswith("UZ"):
        table[128] = np.nan
    return table


@lazy_kernel(numba.uint8[::1], numba.float32[::1], numba.float32[::1])
def _look_up(codes: Stored, table: Floats, out: Floats) -> None:
    for i in range(len(codes)):
        out[i] = table[codes[i]]


def widen_fp8(codes: Stored, dtype: str, out: Floats, scale: float = 1) -> None:
    """Both arrays are flat, and of one length."""
    _look_up(codes, _values(dtype) * F32.type(scale), out)
