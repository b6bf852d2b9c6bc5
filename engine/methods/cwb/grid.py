"""The settings that a sweep tries."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine.methods.cwb.settings import Consensus, Cosine, Exponent

MAX_ROWS = 10_000


class SweepGrid(BaseModel):
    """Every combination of these values is tried."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    consensus_type: tuple[Consensus, ...] = Field(default=("mean", "median"), min_length=1)
    similarity_threshold: tuple[Cosine, ...] = Field(default=(0, 0.1, 0.25), min_length=1)
    power_alpha: tuple[Exponent, ...] = Field(default=(1, 2, 4), min_length=1)
    diversity_beta: tuple[Exponent, ...] = Field(default=(0, 2, 4, 7, 10), min_length=1)
    dynamic_similarity_contrast: tuple[bool, ...] = Field(default=(False, True), min_length=1)
    soft_comfort_bandpass: tuple[bool, ...] = Field(default=(False, True), min_length=1)

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        rows = math.prod(len(values) for _, values in self)
        if rows > MAX_ROWS:
            raise ValueError(f"the grid has {rows:,} rows, and the limit is {MAX_ROWS:,}")
        return self

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each combination, with the consensus changing slowest."""
        axes = dict(self)
        return (dict(zip(axes, row, strict=True)) for row in product(*axes.values()))
