"""Arithmetic on the inputs' differences from a base, without ever storing those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from engine.numerics.arrays import Doubles, Integers
from engine.numerics.formulas import Formula, Keep, Products, Rows, Value


@cache
def _on_differences(formula: Formula, count: int, masked: bool) -> Formula:
    def apply(values: Sequence[Value], weights: Sequence[Value], keep: Keep) -> Products:
        base = values[-1]
        deltas = [value - base for value in values[:count]]
        if masked:
            deltas = [delta * mask for delta, mask in zip(deltas, values[count:-1], strict=True)]
        return formula.apply(deltas, weights, lambda delta: keep(base + delta))

    return Formula(f"{formula.name}_of_{'masked_' if masked else ''}differences", apply)


@dataclass(frozen=True, slots=True)
class Differences:
    """`Rows` in which formulas see each input less the base. What they store is added to it.

    `operands` holds `count` inputs, then a mask for each if `masked`, and last the base."""

    operands: Rows
    count: int
    masked: bool

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        shifted = _on_differences(formula, self.count, self.masked)
        return self.operands.run(shifted, weights, store=store)

    def part(self, rows: Integers, inputs: Integers) -> Self:
        masks = inputs + self.count if self.masked else inputs[:0]
        base = self.count * (2 if self.masked else 1)
        operands = self.operands.part(rows, np.concatenate([inputs, masks, [base]]))
        return replace(self, operands=operands, count=len(inputs))
