"""The formulas around a consensus: the element-wise mean or median of the inputs."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import get_args

from engine.methods.cwb.settings import Consensus
from engine.numerics.formulas import MIX, Formula, Keep, Products, Value, stored

# A sorting network for eight. Without the comparisons that reach past n, it sorts n.
_NETWORK = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)


def cheapest_consensus(consensus: str, inputs: int) -> str:
    """The median of two is their mean."""
    return "mean" if consensus == "median" and inputs <= 2 else consensus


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


def _scaled(
    consensus: str, values: Sequence[Value], scale: Sequence[Value], keep: Keep
) -> Products:
    return stored(_centre(consensus, values) * scale[0], keep)


def _nested(
    consensus: str, values: Sequence[Value], fractions: Sequence[Value], keep: Keep
) -> Products:
    centres = [_centre(consensus, values[: last + 1]) for last in range(len(values))]
    return MIX.apply(centres, fractions, keep)


_KINDS: tuple[str, ...] = get_args(Consensus)
# Each input's squared length, its dot product with the consensus, and the consensus's square.
MEASURE = {kind: Formula(f"measure_{kind}", partial(_measure, kind)) for kind in _KINDS}
# Stores the consensus times the first weight.
SCALED = {kind: Formula(f"scaled_{kind}", partial(_scaled, kind)) for kind in _KINDS}
# Stores a weighted sum of the consensus of the first input, of the first two, and so on.
NESTED = {kind: Formula(f"nested_{kind}", partial(_nested, kind)) for kind in _KINDS}
