"""The innermost loop of the CPU back end: one formula over a span of columns, in vectors."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from engine.numerics.arrays import BF16
from engine.numerics.formulas import Formula
from engine.numerics.simd import LANES, VECTORS, Codec, RunningSum, Vector

# Numba hands an intrinsic only literals, so a kernel's name stands for its formula and for the
# number of its weights.
COMPILING: dict[str, tuple[Formula, int]] = {}


class _Anything:
    """A value that takes every operation, for finding out what a formula returns."""

    def _same(self, *_: object) -> "_Anything":
        return self

    __add__ = __sub__ = __mul__ = __truediv__ = __abs__ = minimum = maximum = _same
    __ge__ = __gt__ = __le__ = _same


@cache
def count_sums(formula: Formula, inputs: int, weights: int) -> int:
    """How many sums a formula gives for each row."""
    return len(formula.apply([_Anything()] * inputs, [_Anything()] * weights, lambda value: value))


@dataclass(frozen=True)
class _Cursor:
    """The span's first element in one array."""

    pointer: ir.Value
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class _SpanLoop:
    """Emits the loop. A `count` marks its last step, which has fewer than LANES values."""

    builder: ir.IRBuilder
    codec: Codec
    formula: Formula
    inputs: Sequence[_Cursor]
    weights: Sequence[Vector]
    out: _Cursor | None

    def emit(self, length: ir.Value) -> list[ir.Value]:
        """Return the sum of each product."""
        b, number = self.builder, length.type
        products = count_sums(self.formula, len(self.inputs), len(self.weights))
        # Wide sums hide the latency of adding, but many of them outgrow AVX2's sixteen registers.
        sums = [RunningSum(b, LANES if products <= 5 else LANES // 2) for _ in range(products)]
        rest = b.and_(length, number(LANES - 1))
        whole = b.sub(length, rest)
        with cgutils.for_range_slice(b, number(0), whole, number(LANES)) as (column, _):
            self._step(sums, column, None)
        with b.if_then(b.icmp_signed(">", rest, number(0)), likely=False):
            self._step(sums, whole, rest)
        return [running.total() for running in sums]

    def _step(self, sums: Sequence[RunningSum], column: ir.Value, count: ir.Value | None) -> None:
        values = [self._load(cursor, column, count) for cursor in self.inputs]
        products = self.formula.apply(
            values, self.weights, lambda result: self._store(result, column, count)
        )
        for running, factors in zip(sums, products, strict=True):
            running.add(*factors)

    def _place(self, cursor: _Cursor, column: ir.Value) -> ir.Value:
        element = self.builder.gep(cursor.pointer, [column])
        return self.builder.bitcast(element, VECTORS[cursor.dtype].as_pointer())

    def _load(self, cursor: _Cursor, column: ir.Value, count: ir.Value | None) -> Vector:
        b, source = self.builder, self._place(cursor, column)
        if count is not None:
            padded = cgutils.alloca_once(b, VECTORS[cursor.dtype], zfill=True)
            cgutils.raw_memcpy(b, padded, source, count, cursor.dtype.itemsize)
            source = padded
        return self.codec.widen(b.load(source, align=1), cursor.dtype)

    def _store(self, lanes: Vector, column: ir.Value, count: ir.Value | None) -> Vector:
        if self.out is None:
            return lanes
        b, target, dtype = self.builder, self._place(self.out, column), self.out.dtype
        stored = self.codec.narrow(lanes, dtype)
        if count is None:
            b.store(stored, target, align=1)
        else:
            whole = cgutils.alloca_once_value(b, stored)
            cgutils.raw_memcpy(b, target, whole, count, dtype.itemsize)
        # Converting back shows an overflow. BF16 made from BF16 cannot have one of its own.
        return lanes if self.codec.only_bf16 else self.codec.widen(stored, dtype)


def _has_native_halves(context: Any) -> bool:
    # Without the instructions LLVM calls a library routine that the JIT cannot link.
    features = context.codegen().magic_tuple()[2].split(",")
    return "+f16c" in features or platform.machine().lower() in {"arm64", "aarch64"}


def _generate(context: Any, b: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    name, input_types, out_type, _, _, weights_type, sums_type, _ = signature.args
    _, inputs, out, first, length, weights, sums, line = arguments

    formula, weight_count = COMPILING[name.literal_value]

    def cursor(array_type: Any, array: ir.Value) -> _Cursor:
        data = context.make_array(array_type)(context, b, array).data
        return _Cursor(b.gep(data, [first]), as_dtype(array_type.dtype))

    def cell(array_type: Any, array: ir.Value, column: int) -> ir.Value:
        table = context.make_array(array_type)(context, b, array)
        return cgutils.get_item_pointer(context, b, array_type, table, [line, line.type(column)])

    sources = [cursor(kind, b.extract_value(inputs, i)) for i, kind in enumerate(input_types)]
    target = None if out_type == types.none else cursor(out_type, out)
    shares = [
        Vector.filled(b, b.fptrunc(b.load(cell(weights_type, weights, i)), ir.FloatType()))
        for i in range(weight_count)
    ]
    only_bf16 = all(array.dtype == BF16 for array in (*sources, target) if array)
    codec = Codec(b, _has_native_halves(context), only_bf16)
    totals = _SpanLoop(b, codec, formula, sources, shares, target).emit(length)
    for column, total in enumerate(totals):
        place = cell(sums_type, sums, column)
        b.store(b.fadd(b.load(place), b.fpext(total, ir.DoubleType())), place)
    return context.get_dummy_value()


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def run_span(
    _: Any,
    formula: Any,
    inputs: Any,
    out: Any,
    first: Any,
    length: Any,
    weights: Any,
    sums: Any,
    line: Any,
) -> Any:
    """Apply the named formula to `length` elements from `first` on, adding to `sums[line]`."""
    return types.void(formula, inputs, out, first, length, weights, sums, line), _generate
