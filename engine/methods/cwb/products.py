"""Inner products of deltas, from the Gram matrices of their factors alone.

Two rank-one components have the inner product (a . a') (b . b'). A result's rows are weighted
sums of the inputs' rows, so its products follow from theirs, and no factor is read again.
"""

import numba
import numpy as np
from numba.extending import register_jitable

from engine.numerics.arrays import Doubles, Floats, Integers
from engine.numerics.jit import lazy_kernel

_GRAM = numba.float32[:, ::1]


@register_jitable  # type: ignore[untyped-decorator]
def _against_rows(gram: Floats, rows: Integers, weights: Doubles) -> Doubles:
    """The dot products of one weighted sum of rows with every row."""
    dots = np.zeros(len(gram))
    for i in range(len(rows)):
        row, weight = gram[rows[i]], weights[i]
        for other in range(len(gram)):
            dots[other] += weight * row[other]
    return dots


@lazy_kernel(_GRAM, _GRAM, numba.int64[::1], numba.int64[:, ::1], numba.float64[:, :, ::1])
def measure_result(
    down: Floats, up: Floats, owners: Integers, rows: Integers, weights: Doubles
) -> tuple[Doubles, Doubles]:
    """Component k of factor f is the sum over inputs i of `weights[f, k, i]` x row `rows[k, i]`.

    `down` and `up` are Gram matrices, and `owners` gives each row's input. Returns the inner
    products of all deltas, the result's last, and each component's size over the summed sizes of
    its sources (not finite if 0). A negative row must have weight 0.
    """
    total = len(owners)
    rank, inputs = rows.shape
    table, ratios = np.zeros((inputs + 1, inputs + 1)), np.zeros(rank)
    sums = np.zeros((inputs + 1, total))
    for row in range(total):
        line = sums[owners[row]]
        for other in range(total):
            line[other] += np.float64(down[row, other]) * up[row, other]
    for k in range(rank):
        a = _against_rows(down, rows[k], weights[0, k])
        b = _against_rows(up, rows[k], weights[1, k])
        for other in range(total):
            sums[inputs, other] += a[other] * b[other]
        with_a = with_b = size = 0.0
        for j in range(k + 1):
            with_a = with_b = 0.0
            for i in range(inputs):
                with_a += weights[0, j, i] * a[rows[j, i]]
                with_b += weights[1, j, i] * b[rows[j, i]]
            table[inputs, inputs] += with_a * with_b * (1 if j == k else 2)
        for i in range(inputs):
            row = rows[k, i]
            size += np.sqrt(np.float64(down[row, row]) * up[row, row]) if row >= 0 else 0.0
        ratios[k] = np.sqrt(abs(with_a * with_b)) / size
    for other in range(total):
        for i in range(inputs + 1):
            table[i, owners[other]] += sums[i, other]
        table[owners[other], inputs] += sums[inputs, other]
    return table, ratios
