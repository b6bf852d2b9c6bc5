"""What a blend saw, added up over rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.numerics.arrays import Doubles, Integers


@dataclass(slots=True)
class Tally:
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

    def means(self) -> list[tuple[float, float] | None]:
        """Each input's mean weight and similarity, over the rows in which it was weighed."""
        return [
            (round(weight / rows, 6), round(similarity / rows, 6)) if rows else None
            for rows, weight, similarity in self.table[:3].T.tolist()
        ]

    def add(self, other: "Tally", places: Sequence[int] | Integers | None = None) -> None:
        """Add a tally whose inputs are ours, or stand in order at `places` among ours."""
        self.rows += other.rows
        self.all_rejected += other.all_rejected
        self.zero_sum += other.zero_sum
        self.prefix_rows += other.prefix_rows
        self.anchor_rows += other.anchor_rows
        if places is None or len(places) == self.inputs:
            self.table += other.table
        else:
            self.table[:, places] += other.table
