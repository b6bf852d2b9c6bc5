"""What makes a blend tend to the blend without an input, as that input's prior tends to 0.

A consensus, a threshold and a contrast all count heads, however small a prior is. So an input under
a tenth of the largest prior is *faint*: it counts as a tenth, but in only a part of the result.
"""

from typing import NamedTuple

import numpy as np

from engine.numerics.arrays import Doubles, Integers

FAINT_BELOW = 0.1


class Level(NamedTuple):
    """A blend of some of the inputs, and the fraction of the result that it makes up."""

    members: Integers
    priors: Doubles  # of the members
    fraction: float


def presence(priors: Doubles, floor: float = FAINT_BELOW, *, largest: float = 0) -> Doubles:
    """1 for a prior of at least `floor` times the `largest`, and in proportion below that."""
    ratios = priors / (largest or priors.max()) / floor
    return np.where(ratios > 1 - 1e-9, 1, ratios)  # 0.3 is a tenth of 3, whatever the rounding


def split_into_levels(priors: Doubles, floor: float = FAINT_BELOW) -> list[Level]:
    """Nested blends, from that of the inputs fully present to that of all, with no faint input.

    Their priors, mixed by their fractions, are in the proportions of `priors`.
    """
    present = presence(priors, floor)
    raised = np.where(present < 1, floor * priors.max(), priors)
    heights = sorted(set(present.tolist()), reverse=True)
    levels = []
    for height, below in zip(heights, [*heights[1:], 0], strict=True):
        members = np.flatnonzero(present >= height)
        fraction = (height - below) * raised[members].sum() / priors.sum()
        levels.append(Level(members, raised[members], float(fraction)))
    return levels
