"""Reading FP8, through a table of its 256 values, and rounding to E4M3."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from engine.numerics.arrays import BF16, F16, F32, F64, FP8_FORMATS, Floats, Stored, decode
from engine.numerics.conversion import widen
from engine.numerics.jit import compile_kernel, lazy_kernel
from engine.numerics.rounding import random_bits

_LARGEST = np.float32(448)  # of E4M3
_LARGEST_BITS, _SMALLEST_NORMAL_BITS = 0x43E00000, 0x3C800000  # 448 and 2**-6, in float32
_HALF_STEP = np.float32(2.0**-27)  # times a signed 24-bit number, at most half of a step of 1/8
_INFINITY_BITS = {BF16: 0x7F80, F16: 0x7C00, F32: 0x7F800000, F64: 0x47EFFFFFF0000000}  # as F32
_CACHED_VALUES = 1 << 17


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


@cache
def _largest_kernel(itemsize: int) -> Callable[..., int]:
    unsigned = np.dtype(f"u{itemsize}").type
    size_bits = unsigned(np.iinfo(unsigned).max >> 1)

    def largest(bits: Stored, infinity: Any) -> Any:
        found = unsigned(0)
        for i in range(len(bits)):
            size = unsigned(bits[i] & size_bits)
            found = max(found, size if size < infinity else unsigned(0))
        return found

    largest.__qualname__ = f"largest_{itemsize}"
    kind = numba.from_dtype(unsigned)
    return compile_kernel(largest, (kind[::1], kind))


def scale_for_fp8(stored: Stored) -> np.float32:
    """The scale at which the largest finite value of a flat array is E4M3's largest."""
    bits = stored.view(f"u{stored.itemsize}")
    largest = _largest_kernel(stored.itemsize)(bits, _INFINITY_BITS[stored.dtype])
    size = decode(np.array([largest], bits.dtype).view(stored.dtype))[0]
    return max(size / _LARGEST, np.finfo(F32).tiny) if size else np.float32(1)


@cache
def _encoder(*, from_bf16: bool, at_random: bool) -> Callable[..., None]:
    word, widening = np.uint32, 16 if from_bf16 else 0

    def encode(bits: Stored, scale: np.float32, codes: Stored, first: int) -> None:
        for i in range(len(bits)):
            value = word(bits[i] << widening)
            size = word(value & word(0x7FFFFFFF))
            scaled = np.float32(size.view(np.float32) / scale)
            scaled_bits = min(word(scaled.view(np.uint32)), word(_LARGEST_BITS))
            exponent = max(word(scaled_bits & word(0x7F800000)), word(_SMALLEST_NORMAL_BITS))
            scaled = word(scaled_bits).view(np.float32)
            if at_random:
                share = np.float32(np.int32(random_bits(word(first + i))) >> 8) * _HALF_STEP
                scaled = abs(scaled + share * word(exponent).view(np.float32))
            # Beside 2**20 times the power of two, a float's last bit is worth one step of E4M3.
            lift = word(exponent + word(20 << 23))
            steps = word(np.float32(scaled + lift.view(np.float32)).view(np.uint32) - lift)
            code = word(steps + (word(exponent - word(_SMALLEST_NORMAL_BITS)) >> word(20)))
            code = code if size < word(0x7F800000) else word(0x7F)
            codes[i] = word(code | word(word(value >> word(24)) & word(0x80)))

    encode.__qualname__ = f"encode_fp8_{from_bf16}_{at_random}"
    source = numba.uint16 if from_bf16 else numba.uint32
    return compile_kernel(encode, (source[::1], numba.float32, numba.uint8[::1], numba.int64))


def narrow_fp8(stored: Stored, scale: np.float32, codes: Stored, first: int | None = None) -> None:
    """Write the E4M3 codes of flat values divided by `scale`. What is not finite becomes NaN.

    They are rounded to the nearest or, with `first`, at random by the numbers from that one on."""
    encode = _encoder(from_bf16=stored.dtype == BF16, at_random=first is not None)
    if stored.dtype == BF16:
        encode(stored, scale, codes, first or 0)
        return
    room = np.empty(_CACHED_VALUES, F32)
    for start in range(0, len(stored), len(room)):
        part = stored[start : start + len(room)]
        values = room[: len(part)]
        widen(part, values)
        encode(values.view(np.uint32), scale, codes[start:], (first or 0) + start)
