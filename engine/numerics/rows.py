"""Storing rows through a back end, with a check that they fit the saved dtype."""

from collections.abc import Iterator, Sequence

import numpy as np

from engine.numerics.arrays import Doubles, Integers, Mask, Stored
from engine.numerics.formulas import MIX, SQUARES, Backend, Rows

# Bounds the arrays that are kept for each row, which outweigh the rows when those are short.
MAX_TILE_ROWS = 8192
# Sums move to float64 after this many columns, before float32 can lose their last digits.
SUMMED_COLUMNS = 4096


class SavedDtypeOverflowError(ArithmeticError):
    """A finite result does not fit the dtype that it is stored in."""


def check_range(sums: Doubles) -> None:
    if np.count_nonzero(sums):
        raise SavedDtypeOverflowError


def keep_rows(only: Rows, count: int) -> None:
    """Store the rows of a lone input as they are, unscaled."""
    stored = only.run(MIX, np.ones((count, 1)), store=True)
    if np.count_nonzero(stored):
        # A row that was not finite to begin with has not overflowed.
        check_range(stored[only.run(MIX, np.ones((count, 1))) == 0])


def split_by_presence(present: Mask) -> Iterator[tuple[Integers, Integers]]:
    """Yield (rows, inputs) for each set of inputs that some rows of `present` share."""
    codes = present @ (1 << np.arange(present.shape[1]))
    for code in sorted(set(codes.tolist())):
        rows = (codes == code).nonzero()[0]
        yield rows, present[rows[0]].nonzero()[0]


def vector_as_rows(
    backend: Backend, inputs: Sequence[Stored], out: Stored
) -> Iterator[tuple[Rows, int]]:
    """Yield rows and their count: one long row or, where a value is not finite, one for each."""
    line = backend([array.reshape(1, -1) for array in inputs], out.reshape(1, -1))
    if np.isfinite(line.run(SQUARES)).all():
        yield line, 1
        return
    for start in range(0, out.size, MAX_TILE_ROWS):
        *columns, result = (a.reshape(-1, 1)[start:][:MAX_TILE_ROWS] for a in (*inputs, out))
        yield backend(columns, result), len(result)
