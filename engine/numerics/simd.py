"""Vectors of float32 in LLVM: arithmetic on them, and conversion from and to stored formats."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.numerics.arrays import BF16, F16, F32, F64

LANES = 16

FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS, _WORDS = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(32), LANES)
_PAIRS = ir.VectorType(ir.IntType(32), LANES // 2)
VECTORS = {BF16: _SHORTS, F16: _SHORTS, F32: FLOATS, F64: ir.VectorType(ir.DoubleType(), LANES)}
# Sums and products may be fused and nothing more, so NaN and infinity propagate through them.
_FUSE = ("contract",)


def _words(value: int) -> ir.Constant:
    return ir.Constant(_WORDS, [value] * LANES)


def _pairs(value: int) -> ir.Constant:
    return ir.Constant(_PAIRS, [value] * (LANES // 2))


def _floats(value: float) -> ir.Constant:
    return ir.Constant(FLOATS, [value] * LANES)


@dataclass(frozen=True)
class Vector:
    """A symbol for LANES float32 values. Its operators emit the instructions."""

    builder: ir.IRBuilder
    vector: ir.Value

    @classmethod
    def filled(cls, builder: ir.IRBuilder, scalar: ir.Value) -> Self:
        first = builder.insert_element(_floats(0), scalar, ir.IntType(32)(0))
        return cls(builder, builder.shuffle_vector(first, first, _words(0)))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._of(self.builder.fadd(self.vector, _operand(other), flags=_FUSE))

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._of(self.builder.fsub(self.vector, _operand(other), flags=_FUSE))

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._of(self.builder.fmul(self.vector, _operand(other), flags=_FUSE))

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._of(self.builder.fdiv(self.vector, _operand(other)))

    def __abs__(self) -> "Vector":
        size = self.builder.and_(self.builder.bitcast(self.vector, _WORDS), _words(0x7FFFFFFF))
        return self._of(self.builder.bitcast(size, FLOATS))

    def __ge__(self, other: "Vector | float") -> "Vector":
        return self._compare(">=", other)

    def __gt__(self, other: "Vector | float") -> "Vector":
        return self._compare(">", other)

    def __le__(self, other: "Vector | float") -> "Vector":
        return self._compare("<=", other)

    def _compare(self, relation: str, other: "Vector | float") -> "Vector":
        """1 where it holds, and elsewhere 0."""
        holds = self.builder.fcmp_ordered(relation, self.vector, _operand(other))
        return self._of(self.builder.select(holds, _floats(1), _floats(0)))

    def _of(self, vector: ir.Value) -> "Vector":
        return Vector(self.builder, vector)

    def minimum(self, other: "Vector") -> "Vector":
        return self._choose("minnum", other)

    def maximum(self, other: "Vector") -> "Vector":
        return self._choose("maxnum", other)

    def _choose(self, function: str, other: "Vector") -> "Vector":
        # One instruction, whose result is unspecified for NaN: the squared lengths show those.
        b, signature = self.builder, ir.FunctionType(FLOATS, [FLOATS, FLOATS])
        callee = cgutils.get_or_insert_function(b.module, signature, f"llvm.{function}.v{LANES}f32")
        return Vector(b, b.call(callee, [self.vector, other.vector], fastmath=("nnan", "nsz")))


def _operand(value: Vector | float) -> ir.Value:
    return value.vector if isinstance(value, Vector) else _floats(value)


class RunningSum:
    """Adds up products across the steps of a loop, in `width` lanes."""

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self._builder, self._width = builder, width
        self._slot = cgutils.alloca_once(builder, ir.VectorType(ir.FloatType(), width), zfill=True)

    def add(self, x: Vector, y: Vector | float) -> None:
        b, factor = self._builder, _operand(y)
        for start in range(0, LANES, self._width):
            left, right = (
                _pick(b, v, v, range(start, start + self._width)) for v in (x.vector, factor)
            )
            product = b.fmul(left, right, flags=_FUSE)
            b.store(b.fadd(b.load(self._slot), product, flags=_FUSE), self._slot)

    def total(self) -> ir.Value:
        """Add the lanes up, in a fixed order."""
        b, vector = self._builder, self._builder.load(self._slot)
        while vector.type.count > 1:
            vector = b.fadd(*_halve(b, vector))
        return b.extract_element(vector, ir.IntType(32)(0))


@dataclass(frozen=True)
class Codec:
    """Converts between stored vectors and float32, rounding to the nearest and ties to even."""

    builder: ir.IRBuilder
    native_halves: bool  # the processor has instructions for FP16
    # With BF16 alone the order of the lanes is free: even elements first, then odd ones, needs no
    # shuffling. Nor can a NaN then have low bits that rounding would carry into its sign.
    only_bf16: bool

    def widen(self, stored: ir.Value, dtype: np.dtype[Any]) -> Vector:
        b = self.builder
        if self.only_bf16:
            pairs = b.bitcast(stored, _PAIRS)
            even, odd = b.shl(pairs, _pairs(16)), b.and_(pairs, _pairs(0xFFFF0000))
            vector = b.bitcast(_pick(b, even, odd, range(LANES)), FLOATS)
        elif dtype == BF16:
            vector = b.bitcast(b.shl(b.zext(stored, _WORDS), _words(16)), FLOATS)
        elif dtype == F16 and self.native_halves:
            vector = b.fpext(b.bitcast(stored, _HALVES), FLOATS)
        elif dtype == F16:
            vector = _from_half(b, stored)
        else:
            vector = stored if dtype == F32 else b.fptrunc(stored, FLOATS)
        return Vector(b, vector)

    def narrow(self, lanes: Vector, dtype: np.dtype[Any]) -> ir.Value:
        b, vector = self.builder, lanes.vector
        if dtype == BF16:
            rounded = _round_off(b, b.bitcast(vector, _WORDS), 16)
            if self.only_bf16:
                even, odd = _halve(b, rounded)
                return b.bitcast(b.or_(even, b.shl(odd, _pairs(16))), _SHORTS)
            is_nan = b.fcmp_unordered("uno", vector, vector)
            return b.trunc(b.select(is_nan, _words(0x7FC0), rounded), _SHORTS)
        if dtype == F16 and self.native_halves:
            return b.bitcast(b.fptrunc(vector, _HALVES), _SHORTS)
        if dtype == F16:
            return _to_half(b, vector)
        return vector if dtype == F32 else b.fpext(vector, VECTORS[F64])


def _pick(b: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: range) -> ir.Value:
    return b.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _halve(b: ir.IRBuilder, vector: ir.Value) -> tuple[ir.Value, ir.Value]:
    half = vector.type.count // 2
    return _pick(b, vector, vector, range(half)), _pick(b, vector, vector, range(half, 2 * half))


def _round_off(b: ir.IRBuilder, bits: ir.Value, dropped: int) -> ir.Value:
    odd = b.and_(b.lshr(bits, _words(dropped)), _words(1))
    return b.lshr(b.add(b.add(bits, odd), _words((1 << (dropped - 1)) - 1)), _words(dropped))


def _from_half(b: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    bits = b.zext(stored, _WORDS)
    shifted = b.shl(b.and_(bits, _words(0x7FFF)), _words(13))
    # Multiplying moves the exponent's bias, and normalises subnormal values on the way.
    finite = b.bitcast(b.fmul(b.bitcast(shifted, FLOATS), _floats(2.0**112)), _WORDS)
    special = b.icmp_unsigned(">=", shifted, _words(0x7C00 << 13))
    size = b.select(special, b.or_(shifted, _words(0x7F800000)), finite)
    return b.bitcast(b.or_(size, b.shl(b.and_(bits, _words(0x8000)), _words(16))), FLOATS)


def _to_half(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    bits = b.bitcast(vector, _WORDS)
    size = b.and_(bits, _words(0x7FFFFFFF))
    half = _round_off(b, b.sub(size, _words(112 << 23)), 13)
    # Beside 0.5, a float's last bit is worth one subnormal step of a half: adding rounds to it.
    steps = b.bitcast(b.fadd(b.bitcast(size, FLOATS), _floats(0.5)), _WORDS)
    subnormal = b.sub(steps, _words(0x3F000000))
    half = b.select(b.icmp_unsigned("<", size, _words(113 << 23)), subnormal, half)
    half = b.select(b.icmp_unsigned(">=", size, _words(143 << 23)), _words(0x7C00), half)
    half = b.select(b.fcmp_unordered("uno", vector, vector), _words(0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, _words(16)), _words(0x8000))), _SHORTS)
