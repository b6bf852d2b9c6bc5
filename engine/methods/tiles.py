"""The pieces of a dense tensor that a method is handed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Stored
from engine.numerics.formulas import MEASURED_MIX, Formula, Rows
from engine.numerics.rows import SavedDtypeOverflowError

# Given an element's place and room for two more values than are wanted, the mask from there on.
Mask = Callable[[int, Stored], Stored]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Values from the row `start` on, for measuring: every input's, and then the base's."""

    start: int
    inputs: Sequence[Stored]
    rows: Rows
    scratch: Callable[[tuple[int, ...], np.dtype[Any]], Stored]  # lends an array


@dataclass(frozen=True, slots=True)
class Tile:
    """`count` rows of some inputs from the row `start` on, and the room for their result.

    With a base, `rows` are the differences from it, and what is stored is added to it."""

    rows: Rows
    start: int
    count: int
    weights: tuple[float, ...]
    members: Sequence[int]  # which of the tensor's inputs these are
    is_vector: bool  # of a scalar, a bias or a norm, whose values make up no rows of their own

    def store_sum(self, factors: Sequence[float] | Doubles) -> RowStatistics:
        """Store the sum of the inputs, each times its factor."""
        by_row = np.full((self.count, len(factors)), factors, np.float64)
        return self._store(MEASURED_MIX, by_row, by_row)

    def store(self, formula: Formula, numbers: Sequence[float]) -> RowStatistics:
        """Run a formula whose sums start with the squared length of what each input adds."""
        by_row = np.full((self.count, len(numbers)), numbers, np.float64)
        return self._store(formula, by_row, np.ones((self.count, len(self.weights))))

    def _store(self, formula: Formula, numbers: Doubles, factors: Doubles) -> RowStatistics:
        from engine.methods.shares import add_shares  # planning needs no Numba

        sums = self.rows.run(formula, numbers, store=True)
        if not np.isfinite(sums).all():
            raise SavedDtypeOverflowError
        row_stats = RowStatistics(len(self.weights))
        add_shares(sums, factors, row_stats.shares)
        return row_stats
