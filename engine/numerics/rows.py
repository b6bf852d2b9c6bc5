"""Storing rows through a back end, with a check that they fit the saved dtype."""

import numpy as np

from engine.numerics.arrays import Doubles
from engine.numerics.formulas import Rows

# Bounds the arrays that are kept for each row, which outweigh the rows when those are short.
MAX_TILE_ROWS = 8192


class SavedDtypeOverflowError(ArithmeticError):
    """A finite result does not fit the dtype that it is stored in."""


def check_range(sums: Doubles) -> None:
    if np.count_nonzero(sums):
        raise SavedDtypeOverflowError


def keep_rows(only: Rows, count: int) -> None:
    """Store the rows of a lone input as they are, unscaled."""
    stored = only.run("mix", np.ones((count, 1)), store=True)
    if np.count_nonzero(stored):
        # A row that was not finite to begin with has not overflowed.
        check_range(stored[only.run("mix", np.ones((count, 1))) == 0])
