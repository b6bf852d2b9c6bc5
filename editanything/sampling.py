"""The two recipes for sampling, and the tiles of a long clip."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

STG_BLOCK = 28

_DISTILLED = (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0)
# Fixed, because diffusers' own shift counts the guide's tokens too, and overflows on long clips.
_DEV_SHIFT, _DEV_END = 2.05, 0.1


class Sampling(BaseModel):
    recipe: Literal["distilled", "dev"]
    steps: int
    guidance_scale: float
    stg_scale: float
    guidance_rescale: float

    @property
    def passes(self) -> int:
        """Through the transformer, in each step."""
        return 1 + (self.guidance_scale > 1) + (self.stg_scale > 0)

    def sigmas(self) -> list[float]:
        """The noise before each step."""
        along = np.arange(self.steps) / self.steps
        if self.recipe == "distilled":
            return list(np.interp(along, np.linspace(0, 1, len(_DISTILLED)), _DISTILLED).tolist())
        clean = along / (along + np.exp(_DEV_SHIFT) * (1 - along))
        return list((1 - clean * (1 - _DEV_END) / (clean[-1] or 1)).tolist())


RECIPES = {
    "distilled": Sampling(
        recipe="distilled", steps=8, guidance_scale=1, stg_scale=0, guidance_rescale=0
    ),
    "dev": Sampling(recipe="dev", steps=30, guidance_scale=3, stg_scale=1, guidance_rescale=0.7),
}


def cut_tiles(frames: int, length: int, overlap: int) -> list[range]:
    """Tiles start at even distances until one reaches the end. The last may be short."""
    overlap = min(overlap, length - 1)
    starts = range(0, max(frames - overlap, 1), length - overlap)
    return [range(start, min(start + length, frames)) for start in starts]
