"""The CPU back end: a Numba kernel for each formula and mix of formats, made on first use."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np

from engine.numerics.arrays import Doubles, Integers, Stored
from engine.numerics.formulas import Formula
from engine.numerics.jit import compile_kernel
from engine.numerics.rows import SUMMED_COLUMNS
from engine.numerics.span import COMPILING, count_sums, run_span


@cache
def _kernel(
    formula: Formula,
    dtypes: tuple[np.dtype[Any], ...],
    out_dtype: np.dtype[Any] | None,
    weight_count: int,
) -> Callable[..., None]:
    formats = "".join(dtype.char + str(dtype.itemsize) for dtype in dtypes)
    name = f"{formula.name}_{formats}_{out_dtype}_{weight_count}"
    COMPILING[name] = formula, weight_count

    def sweep(
        inputs: tuple[Stored, ...], out: Stored, rows: Integers, weights: Doubles, sums: Doubles
    ) -> None:
        columns = inputs[0].shape[1]
        for line in range(len(rows)):
            for start in range(0, columns, SUMMED_COLUMNS):
                first, length = rows[line] * columns + start, min(SUMMED_COLUMNS, columns - start)
                run_span(name, inputs, out, first, length, weights, sums, line)

    def matrix(dtype: Any) -> Any:
        return numba.from_dtype(dtype)[:, ::1] if dtype is not None else numba.none

    sweep.__qualname__ = name
    doubles = numba.float64[:, ::1]
    input_types = numba.types.Tuple([matrix(dtype) for dtype in dtypes])
    weights_type = doubles if weight_count else numba.none
    signature = numba.void(input_types, matrix(out_dtype), numba.int64[::1], weights_type, doubles)
    return compile_kernel(sweep, signature)


class CpuRows:
    """`Rows` for the CPU. It works on the stored bits in place."""

    def __init__(self, inputs: Sequence[Stored], out: Stored, rows: Integers | None = None) -> None:
        self._inputs, self._out = tuple(inputs), out
        self._dtypes = tuple([array.dtype for array in inputs if array.shape == out.shape])
        if len(self._dtypes) != len(inputs):  # the kernels check no bounds
            raise ValueError("the inputs and the result must have one shape")
        self._rows = np.arange(len(out), dtype=np.int64) if rows is None else rows

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        if weights is not None and len(weights) != len(self._rows):
            raise ValueError("there must be a line of weights for each row")
        weight_count = 0 if weights is None else weights.shape[1]
        sums = np.zeros((len(self._rows), count_sums(formula, len(self._inputs), weight_count)))
        out_dtype = self._out.dtype if store else None
        kernel = _kernel(formula, self._dtypes, out_dtype, weight_count)
        kernel(self._inputs, self._out if store else None, self._rows, weights, sums)
        return sums

    def part(self, rows: Integers, inputs: Integers) -> "CpuRows":
        return CpuRows([self._inputs[i] for i in inputs.tolist()], self._out, self._rows[rows])
