"""What blending one LoRA layer showed, and fidelity, which follows from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from engine.methods.cwb.tally import Tally
from engine.numerics.arrays import Doubles, Floats

Energy = tuple[float, float]  # what a cut to a lower rank has kept, and of how much


class SweepTable(NamedTuple):
    """Each field has an entry for each row of a grid. The last two are maxima, the rest sums."""

    groups: Doubles
    contributors: Doubles
    accepted: Doubles
    fallbacks: Doubles
    sum_largest: Doubles
    sum_effective: Doubles
    largest: Doubles
    concentration: Doubles  # the sum of a group's squared weights

    @classmethod
    def combine(cls, tables: Sequence["SweepTable"]) -> "SweepTable":
        stacked = np.array(tables)
        return cls(*stacked[:, :-2].sum(axis=0), *stacked[:, -2:].max(axis=0))


@dataclass(slots=True)
class PairFindings:
    """A candidate is a cell of a similarity table, and a match is a candidate that was taken."""

    tallies: list[Tally] = field(default_factory=list)  # of down, then of up
    products: Doubles | None = None  # inner products of the inputs' changes and, last, the result's
    source_components: int = 0
    reference_only: int = 0
    candidates: int = 0
    candidate_sum: float = 0
    candidate_min: float = math.inf
    candidate_max: float = -math.inf
    matches: list[Floats] = field(default_factory=list)
    norm_ratios: Doubles = field(default_factory=lambda: np.empty(0))
    sweep: SweepTable | None = None
    energy: Energy | None = None

    def add_candidates(self, table: Floats, matches: Floats) -> None:
        self.source_components += table.shape[1]
        self.candidates += table.size
        self.candidate_sum += float(table.sum())
        self.candidate_min = min(self.candidate_min, float(table.min()))
        self.candidate_max = max(self.candidate_max, float(table.max()))
        self.matches.append(matches)


class Fit(NamedTuple):
    """A result against its inputs, by least squares. An input that changes nothing has None."""

    cosines: list[float | None]
    unexplained: float | None  # the share of the result's energy outside their span
    strengths: list[float | None]
    shares: list[float | None]


def fidelity(products: Doubles) -> Fit:
    """Fit a result from the inner products of the inputs' changes and, last, its own."""
    lengths = np.sqrt(np.maximum(products.diagonal(), 0))
    if not (np.isfinite(products).all() and lengths[-1]):
        unknown: list[float | None] = [None] * (len(products) - 1)
        return Fit(unknown, None, unknown, unknown)
    divisors = np.where(lengths > 0, lengths, 1)
    unit = products / divisors / divisors[:, None]
    cosines = unit[-1, :-1]
    # Inputs that differ by less than the rounding of their products count as one direction.
    parts = np.linalg.pinv(unit[:-1, :-1], rcond=1e-6, hermitian=True) @ cosines

    def listed(values: Doubles) -> list[float | None]:
        return [float(v) if length else None for v, length in zip(values, lengths, strict=False)]

    return Fit(
        cosines=listed(cosines.clip(max=1)),
        unexplained=min(max(1 - float(cosines @ parts), 0.0), 1.0),
        strengths=listed(parts * lengths[-1] / divisors[:-1]),
        shares=listed(np.abs(parts) / (np.abs(parts).sum() or 1)),
    )
