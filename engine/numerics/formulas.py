"""The element-wise arithmetic of a blend, written once for both back ends.

A formula takes one value per input and returns pairs of factors; the back end adds up each pair's
product along every row. Torch calls it on tensors. The CPU back end calls it on symbols while it
compiles, so loops over the inputs are unrolled and the unused half of a sort is dropped.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations
from operator import add
from typing import Any, Protocol, Self

from engine.numerics.arrays import Doubles, Integers, Stored

Value = Any  # has +, *, minimum and maximum
Keep = Callable[[Value], Value]  # stores a result, and returns what was stored
Products = list[tuple[Value, Value]]
Formula = Callable[[Sequence[Value], Sequence[Value], Keep], Products]

MAX_INPUTS = 8
# A sorting network for eight. Without the comparisons that reach past n, it sorts n.
_NETWORK = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)


def _centre(consensus: str, values: Sequence[Value]) -> Value:
    count = len(values)
    if consensus == "mean":
        return reduce(add, values) * (1 / count)
    ranked = list(values)
    for i, j in _NETWORK:
        if j < count:
            ranked[i], ranked[j] = ranked[i].minimum(ranked[j]), ranked[i].maximum(ranked[j])
    low = ranked[(count - 1) // 2]
    return low if count % 2 or consensus == "median_low" else (low + ranked[count // 2]) * 0.5


def _measure(consensus: str, values: Sequence[Value], _: Sequence[Value], __: Keep) -> Products:
    c = _centre(consensus, values)
    return [*((v, v) for v in values), *((v, c) for v in values), (c, c)]


def _gram(values: Sequence[Value], _: Sequence[Value], __: Keep) -> Products:
    return [*((v, v) for v in values), *combinations(values, 2)]


def _weighted(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    return reduce(add, (v * w for v, w in zip(values, weights, strict=True)))


def _length(values: Sequence[Value], weights: Sequence[Value], _: Keep) -> Products:
    m = _weighted(values, weights)
    return [(m, m)]


def _mix(values: Sequence[Value], weights: Sequence[Value], keep: Keep) -> Products:
    return [(keep(_weighted(values, weights)), 0.0)]


def _scaled(
    consensus: str, values: Sequence[Value], scale: Sequence[Value], keep: Keep
) -> Products:
    return [(keep(_centre(consensus, values) * scale[0]), 0.0)]


def _nested(
    consensus: str, values: Sequence[Value], fractions: Sequence[Value], keep: Keep
) -> Products:
    """A weighted sum of the centres of the first input, of the first two, and so on."""
    centres = [_centre(consensus, values[: last + 1]) for last in range(len(values))]
    return _mix(centres, fractions, keep)


FORMULAS: dict[str, Formula] = {
    # Each input's squared length, its dot product with the consensus, the consensus's square.
    **{f"measure_{c}": partial(_measure, c) for c in ("mean", "median", "median_low")},
    # Each input's squared length, then the dot product of each pair.
    "gram": _gram,
    # The squared length of the weighted sum.
    "length": _length,
    # These store their result. Their sum is 0 where all of it is finite, and NaN elsewhere.
    "mix": _mix,
    **{f"scaled_{c}": partial(_scaled, c) for c in ("median", "median_low")},
    **{f"nested_{c}": partial(_nested, c) for c in ("median", "median_low")},
}


def count_products(formula: str, inputs: int) -> int:
    """How many sums a formula gives for each row."""
    if formula == "gram":
        return inputs * (inputs + 1) // 2
    return 2 * inputs + 1 if formula.startswith("measure") else 1


class Rows(Protocol):
    """Aligned rows of several inputs and the room for their result. It holds no policy."""

    def run(self, formula: str, weights: Doubles | None = None, *, store: bool = False) -> Doubles:
        """Apply a formula with (rows, inputs) weights, and return its (rows, products) sums."""

    def part(self, rows: Integers, inputs: Integers) -> Self:
        """Narrow to some of the rows and inputs. The rest is neither read nor written."""


# Takes a (rows, columns) array for each input, and one for the result.
Backend = Callable[[Sequence[Stored], Stored], Rows]
