"""The `delta` method: blending the rows of deltas, without expanding them if it can be.

A blend gives each row one weight for each input. So it is all in those weights, and the result is
the inputs' factors side by side, with the rows of `up` scaled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from engine.methods.cwb.blend import Blender, count_agreeing_rows
from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Floats, Integers
from engine.numerics.deltas import Delta, Factored, rank_spans, tiles
from engine.numerics.formulas import GRAM, MAX_INPUTS, Backend, Formula


def _pairs(count: int) -> list[tuple[int, int]]:
    """In the order of the `gram` formula's sums."""
    return [*((i, i) for i in range(count)), *combinations(range(count), 2)]


def _factor_grams(deltas: Sequence[Factored], gram: Callable[[Floats], Floats]) -> Doubles:
    """Row r of two deltas has the dot product up[r] (down down'^T) up'[r]."""
    table = gram(np.concatenate([delta.down for delta in deltas]))
    spans = rank_spans([len(delta.down) for delta in deltas])
    columns = []
    for i, j in _pairs(len(deltas)):
        block = table[spans[i], spans[j]]
        columns.append(np.vecdot(deltas[i].up @ block, deltas[j].up))
    sums = np.stack(columns, 1).astype(np.float64)
    sums[:, : len(deltas)].clip(0, out=sums[:, : len(deltas)])
    return sums


@dataclass(frozen=True)
class _DeltaRows:
    """`Rows` that stores nothing. What `sums` cannot answer is measured on expanded tiles."""

    deltas: Sequence[Delta]
    backend: Backend
    chosen: Integers
    sums: Doubles | None = None  # of the `gram` formula

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        if store:
            return np.zeros((len(self.chosen), 1))
        if self.sums is not None and formula is GRAM:
            return self.sums
        if self.sums is not None and weights is not None:
            left, right = np.array(_pairs(len(self.deltas))).T
            terms = self.sums * weights[:, left] * weights[:, right] * np.where(left == right, 1, 2)
            squares: Doubles = terms.sum(axis=1, keepdims=True)
            if (squares >= 0.1 * terms[:, left == right].sum(axis=1, keepdims=True)).all():
                return squares
        found = []
        for span in tiles((len(self.chosen), self.deltas[0].shape[1])):
            inputs = [delta.rows(self.chosen[span]) for delta in self.deltas]
            shares = None if weights is None else weights[span]
            found.append(self.backend(inputs, inputs[0]).run(formula, shares))
        return np.concatenate(found)

    def part(self, rows: Integers, inputs: Integers) -> Self:
        sums = None
        if self.sums is not None:
            pairs = _pairs(len(self.deltas))
            columns = [pairs.index((inputs[i], inputs[j])) for i, j in _pairs(len(inputs))]
            sums = np.ascontiguousarray(self.sums[rows][:, columns])
        deltas = [self.deltas[i] for i in inputs]
        return replace(self, deltas=deltas, chosen=self.chosen[rows], sums=sums)


def _common_prefix(deltas: Sequence[Delta]) -> int:
    if len(deltas) == 1:
        return 0
    for span in tiles(deltas[0].shape):
        agreeing = span.start + count_agreeing_rows([delta.rows(span) for delta in deltas])
        if agreeing < span.stop:
            return int(agreeing)
    return deltas[0].shape[0]


def _products(sums: Doubles, weights: Doubles) -> Doubles:
    """Inner products of the inputs' deltas and, last, of the result."""
    count = weights.shape[1]
    left, right = np.array(_pairs(count)).T
    grams = np.empty((len(sums), count, count))
    grams[:, left, right] = grams[:, right, left] = sums
    with_result, table = np.einsum("rij,rj->ri", grams, weights), np.empty((count + 1, count + 1))
    table[:-1, :-1] = grams.sum(axis=0)
    table[-1, :-1] = table[:-1, -1] = with_result.sum(axis=0)
    table[-1, -1] = np.vdot(with_result, weights)
    return table


def weigh_deltas(
    deltas: Sequence[Delta], blender: Blender, backend: Backend, gram: Callable[[Floats], Floats]
) -> tuple[Doubles, RowStatistics, Doubles]:
    """What each row of each delta is multiplied by, statistics, and products for fidelity."""
    count = deltas[0].shape[0]
    pairs = [delta for delta in deltas if isinstance(delta, Factored)]
    if len(pairs) == len(deltas):
        sums = _factor_grams(pairs, gram)
    else:
        sums = _DeltaRows(deltas, backend, np.arange(count)).run(GRAM)
    prefixes = blender.find_prefixes(lambda members: _common_prefix([deltas[i] for i in members]))
    weights = np.zeros((count, len(deltas)))
    row_stats = replace(blender, most_from_gram=MAX_INPUTS).blend_after(
        _DeltaRows(deltas, backend, np.arange(count), sums), prefixes, count, weights
    )
    return weights, row_stats, _products(sums, weights)
