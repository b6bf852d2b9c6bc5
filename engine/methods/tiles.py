"""The pieces of a dense tensor that a method is handed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Stored
from engine.numerics.formulas import MEASURED_MIX, Rows
from engine.numerics.rows import SavedDtypeOverflowError


@dataclass(frozen=True, slots=True)
class Chunk:
    """Values of every input from the row `start` on, for measuring. They are stored nowhere."""

    start: int
    inputs: Sequence[Stored]
    rows: Rows


@dataclass(frozen=True, slots=True)
class Tile:
    """`count` rows of every input from the row `start` on, and the room for their result."""

    rows: Rows
    start: int
    count: int
    weights: tuple[float, ...]
    is_vector: bool  # of a scalar, a bias or a norm, whose values make up no rows of their own

    def store_sum(self, factors: Sequence[float] | Doubles) -> RowStatistics:
        """Store the sum of the inputs, each times its factor."""
        from engine.methods.shares import add_shares  # planning needs no Numba

        by_row = np.full((self.count, len(factors)), factors, np.float64)
        sums = self.rows.run(MEASURED_MIX, by_row, store=True)
        if not np.isfinite(sums).all():
            raise SavedDtypeOverflowError
        row_stats = RowStatistics(len(factors))
        add_shares(sums, by_row, row_stats.shares)
        return row_stats
