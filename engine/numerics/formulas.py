"""The element-wise arithmetic of a merge, written once for both back ends.

A formula takes one value per input and returns pairs of factors; the back end adds up each pair's
product along every row. Torch calls it on tensors. The CPU back end calls it on symbols while it
compiles, so loops over the inputs are unrolled and the unused half of a sort is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import add
from typing import Any, Protocol, Self

from engine.numerics.arrays import Doubles, Integers, Stored

Value = Any  # has + - * /, abs, minimum and maximum, and comparisons that give 1 or 0
Keep = Callable[[Value], Value]  # stores a result, and returns what was stored
Products = list[tuple[Value, Value]]

MAX_INPUTS = 8


@dataclass(frozen=True, eq=False)
class Formula:
    """`apply(values, weights, keep)` returns the pairs. Kernels are cached under `name`."""

    name: str
    apply: Callable[[Sequence[Value], Sequence[Value], Keep], Products]


def weighted_sum(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    return reduce(add, (value * weight for value, weight in zip(values, weights, strict=True)))


def stored(result: Value, keep: Keep) -> Products:
    """Store a result. Its sum is 0 in the rows where all of it is finite, and NaN elsewhere."""
    return [(keep(result), 0.0)]


def _squares(values: Sequence[Value]) -> Products:
    return [(value, value) for value in values]


# Each input's squared length.
SQUARES = Formula("squares", lambda v, _, __: _squares(v))
# Those, then the dot product of each pair of inputs.
GRAM = Formula("gram", lambda v, _, __: [*_squares(v), *combinations(v, 2)])
# The squared length of the weighted sum.
LENGTH = Formula("length", lambda v, w, _: _squares([weighted_sum(v, w)]))
MIX = Formula("mix", lambda v, w, keep: stored(weighted_sum(v, w), keep))
MEASURED_MIX = Formula("measured_mix", lambda v, w, keep: _squares(v) + MIX.apply(v, w, keep))


class Rows(Protocol):
    """Aligned rows of several inputs and the room for their result. It holds no policy."""

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        """Apply a formula with a line of weights for each row, and return its sums by row."""

    def part(self, rows: Integers, inputs: Integers) -> Self:
        """Narrow to some of the rows and inputs. The rest is neither read nor written."""


# Takes a (rows, columns) array for each input, and one for the result.
Backend = Callable[[Sequence[Stored], Stored], Rows]
