"""What the weights would have been under other settings."""

import numba
import numpy as np

from engine.methods.cwb.consensus import MEASURE, cheapest_consensus
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Settings
from engine.methods.cwb.weights import WEIGHED, rule_of, weigh, weigh_group
from engine.methods.statistics import SweepTable
from engine.numerics.arrays import Doubles
from engine.numerics.formulas import Rows
from engine.numerics.jit import lazy_kernel


@lazy_kernel(numba.float64[:, ::1], numba.float64[::1], numba.float64[:, ::1])
def _sweep(similarities: Doubles, priors: Doubles, rules: Doubles) -> Doubles:
    """Return the fields of a `SweepTable`, one in each line."""
    groups, count = similarities.shape
    table, weights = np.empty((8, len(rules))), np.empty(count)
    for line in range(len(rules)):
        rule = rules[line]
        accepted = fallbacks = sum_largest = sum_effective = most = concentration = 0.0
        for group in range(groups):
            fallbacks += weigh_group(similarities[group], priors, rule, weights) != WEIGHED
            largest = squares = 0.0
            for i in range(count):
                accepted += similarities[group, i] >= rule[0]
                largest, squares = max(largest, weights[i]), squares + weights[i] * weights[i]
            sum_largest, sum_effective = sum_largest + largest, sum_effective + 1 / squares
            most, concentration = max(most, largest), max(concentration, squares)
        counts = float(groups), float(groups * count), accepted, fallbacks
        for field, value in enumerate((*counts, sum_largest, sum_effective, most, concentration)):
            table[field, line] = value
    return table


class Sweep:
    """Tries a grid on groups as they are blended."""

    def __init__(self, grid: SweepGrid, settings: Settings) -> None:
        self.grid = grid
        rules = [rule_of(settings.model_copy(update=row)) for row in grid.rows()]
        self._rules = np.array(rules[: len(rules) // len(grid.consensus_type)])

    def run(self, rows: Rows, priors: Doubles) -> SweepTable:
        """The table for groups of two or more. Groups that are not finite are left out."""
        tables: dict[str, Doubles] = {}
        kinds = [cheapest_consensus(kind, len(priors)) for kind in self.grid.consensus_type]
        for kind in set(kinds):
            sums = rows.run(MEASURE[kind])
            weighing = weigh(sums[np.isfinite(sums).all(axis=1)], priors, self._rules[0])
            tables[kind] = _sweep(weighing.similarities, priors, self._rules)
        return SweepTable(*np.concatenate([tables[kind] for kind in kinds], axis=1))
