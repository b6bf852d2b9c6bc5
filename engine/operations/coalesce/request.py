"""What coalescing is asked to do."""

from typing import ClassVar

from engine.methods.cwb.limits import Coalescing
from engine.methods.cwb.method import Cwb
from engine.operations.merge.request import BlendRequest

COALESCING_PRESET = "balanced_sim_mean"


class CoalesceRequest(BlendRequest):
    """Shorten an embedding by joining similar rows. Of 2 to 8, a merge is made first."""

    fewest_inputs: ClassVar[int] = 1

    method: Cwb = Cwb()
    limits: Coalescing = Coalescing()
