"""What a method saw while it worked, which the report adds up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from engine.numerics.arrays import Doubles, Floats, Integers

Energy = tuple[float, float]  # what a cut to a lower rank has kept, and of how much


@dataclass(slots=True)
class RowStatistics:
    """Arrays have one entry for each input."""

    inputs: int
    rows: int = 0
    all_rejected: int = 0
    zero_sum: int = 0
    prefix_rows: int = 0
    anchor_rows: int = 0  # had no usable input, and are the anchor's
    # Lines: rows weighed, sum of weights, sum of similarities, rows left out as not finite, and
    # the sum of the shares in the rows of the result.
    table: Doubles = field(init=False)

    def __post_init__(self) -> None:
        self.table = np.zeros((5, self.inputs))

    @property
    def unusable_rows(self) -> Doubles:
        return self.table[3]  # type: ignore[no-any-return]

    @property
    def shares(self) -> Doubles:
        return self.table[4]  # type: ignore[no-any-return]

    def means(self) -> list[tuple[float | None, float | None]]:
        """Each input's mean weight and similarity, over the rows in which it was weighed."""
        return [
            (round(weight / rows, 6), round(similarity / rows, 6)) if rows else (None, None)
            for rows, weight, similarity in self.table[:3].T.tolist()
        ]

    def add(self, other: "RowStatistics", places: Sequence[int] | Integers | None = None) -> None:
        """Add statistics whose inputs are ours, or stand in order at `places` among ours."""
        self.rows += other.rows
        self.all_rejected += other.all_rejected
        self.zero_sum += other.zero_sum
        self.prefix_rows += other.prefix_rows
        self.anchor_rows += other.anchor_rows
        if places is None or len(places) == self.inputs:
            self.table += other.table
        else:
            self.table[:, places] += other.table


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
class LayerStatistics:
    """A candidate is a cell of a similarity table, and a match is a candidate that was taken."""

    factor_stats: list[RowStatistics] = field(default_factory=list)  # of down, then of up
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


class Fidelity(BaseModel):
    """A result against its inputs, by least squares. An input that changes nothing has None."""

    cosines: list[float | None]
    unexplained: float | None  # the share of the result's energy outside their span
    strengths: list[float | None] = []  # at which the inputs' sum is nearest to the result
    shares: list[float | None] = []  # of that sum, by the inputs' sizes at those strengths


def fidelity(products: Doubles) -> Fidelity:
    """Fit a result from the inner products of the inputs' changes and, last, its own."""
    lengths = np.sqrt(np.maximum(products.diagonal(), 0))
    if not (np.isfinite(products).all() and lengths[-1]):
        unknown: list[float | None] = [None] * (len(products) - 1)
        return Fidelity(cosines=unknown, unexplained=None, strengths=unknown, shares=unknown)
    divisors = np.where(lengths > 0, lengths, 1)
    unit = products / divisors / divisors[:, None]
    cosines = unit[-1, :-1]
    # Inputs that differ by less than the rounding of their products count as one direction.
    parts = np.linalg.pinv(unit[:-1, :-1], rcond=1e-6, hermitian=True) @ cosines

    def listed(values: Doubles) -> list[float | None]:
        return [float(v) if length else None for v, length in zip(values, lengths, strict=False)]

    return Fidelity(
        cosines=listed(cosines.clip(max=1)),
        unexplained=min(max(1 - float(cosines @ parts), 0.0), 1.0),
        strengths=listed(parts * lengths[-1] / divisors[:-1]),
        shares=listed(np.abs(parts) / (np.abs(parts).sum() or 1)),
    )
