"""`ties` (arXiv 2306.01708): trim the differences, elect a sign, average those that have it."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Annotated

from pydantic import Field

from engine.methods.protocol import DifferenceMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Chunk, Tile
from engine.numerics.arrays import F32, Floats
from engine.numerics.formulas import Formula, Keep, Products, Value, stored, weighted_sum

Density = Annotated[
    float, Field(ge=0.001, le=1, description="The share of each difference that is kept.")
]


def agreeing(deltas: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    """Each input's weight where it has the sign of the weighted sum, and elsewhere 0."""
    sign = (weighted_sum(deltas, weights) >= 0.0) * 2.0 - 1.0
    return [(delta * sign > 0.0) * weight for delta, weight in zip(deltas, weights, strict=True)]


def _trim_and_average(deltas: Sequence[Value], numbers: Sequence[Value], keep: Keep) -> Products:
    weights, thresholds = numbers[: len(deltas)], numbers[len(deltas) :]
    trimmed = [d * (abs(d) >= least) for d, least in zip(deltas, thresholds, strict=True)]
    votes = agreeing(trimmed, weights)
    total = reduce(add, votes)
    parts = [delta * vote for delta, vote in zip(trimmed, votes, strict=True)]
    mean = reduce(add, parts) / (total + (total <= 0.0))
    return [(part, part) for part in parts] + stored(mean, keep)


_TIES = Formula("ties", _trim_and_average)
_SUBTRACT = Formula("subtract", lambda v, _, keep: stored(v[0] - v[1], keep))


def _difference(chunk: Chunk, number: int) -> Floats:
    """An input's difference from the base. It is good until the next is asked for."""
    from engine.numerics.cpu import CpuRows  # planning needs no Numba

    pair = [chunk.inputs[number].reshape(1, -1), chunk.inputs[-1].reshape(1, -1)]
    delta = chunk.scratch(pair[0].shape, F32)
    CpuRows(pair, delta).run(_SUBTRACT, store=True)
    return delta


class Ties(DifferenceMethod):
    name = "ties"
    purpose = "keeps each model's largest differences from the base, and averages those that agree"
    verb = "merged by TIES"
    measures_by_weight = False

    density: Density = 0.5

    @property
    def measures(self) -> bool:
        return True

    def measure(
        self, read: Callable[[], Iterator[Chunk]], weights: tuple[float, ...]
    ) -> list[float]:
        """For each input, the smallest difference that is kept."""
        from engine.numerics.selection import Threshold

        thresholds = [Threshold(self.density) for _ in weights]
        sought = dict(enumerate(thresholds))
        while sought:
            for chunk in read():
                for number, threshold in sought.items():
                    threshold.look(_difference(chunk, number))
            for threshold in sought.values():
                threshold.finish_pass()
            sought = {number: t for number, t in sought.items() if t.value is None}
        return [threshold.value or 0 for threshold in thresholds]

    def mix(self, tile: Tile, thresholds: list[float], /) -> RowStatistics:
        # Equal weights become 1, so that differences which cancel give exactly 0.
        weights = [weight / max(tile.weights) for weight in tile.weights]
        return tile.store(_TIES, [*weights, *(thresholds[i] for i in tile.members)])
