"""The share that each input really has in the rows of a result."""

import numba
import numpy as np

from engine.numerics.arrays import Doubles
from engine.numerics.jit import lazy_kernel

_SHORTEST = 1e-8  # so that rows of zeros are shared by their weights


@lazy_kernel(numba.float64[:, ::1], numba.float64[:, ::1], numba.float64[::1])
def add_shares(sums: Doubles, weights: Doubles, shares: Doubles) -> None:
    """Add each input's share in each group to `shares`. `sums` starts with the squared lengths.

    A share is the length of what an input adds to the row, over the sum of those lengths. So at
    equal weights, a row three times as long as its partner makes up three quarters of the result.
    """
    parts = np.empty(len(shares))
    for group in range(len(sums)):
        total = 0.0
        for i in range(len(shares)):
            parts[i] = abs(weights[group, i]) * max(np.sqrt(sums[group, i]), _SHORTEST)
            total += parts[i]
        for i in range(len(shares)):
            shares[i] += parts[i] / total if total > 0 else 0.0
