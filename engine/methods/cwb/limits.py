"""The options by which an embedding is shortened."""

from pydantic import Field

from engine.files.source import Location
from engine.methods.cwb.settings import Cosine
from engine.options import Options


class Coalescing(Options):
    target: int = Field(
        0, ge=0, description="Stop at this many rows. 0 goes on while pairs qualify."
    )
    threshold: Cosine | None = Field(
        None,
        description="The lowest cosine at which two rows are joined. "
        "By default 0.95, or lower if the target needs it.",
    )
    window: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How far apart they may be, as a share of the length. "
        "By default 0.1, or 1 if the target needs it.",
    )
    vision_boundaries: bool = Field(
        False,
        description="Check the first and last rows against Model A's, and keep those as they are.",
    )
    boundary_reference: Location | None = Field(
        None,
        description="A clean vision embedding. Its boundaries are searched for in each input, and "
        "the rows outside them are dropped.",
    )
    boundary_threshold: Cosine = Field(
        0.95, description="The lowest cosine that counts as a boundary."
    )

    @property
    def has_boundaries(self) -> bool:
        return self.vision_boundaries or self.boundary_reference is not None
