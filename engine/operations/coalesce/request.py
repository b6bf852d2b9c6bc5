"""What coalescing is asked to do."""

from typing import Annotated

from pydantic import Field

from engine.methods.cwb.limits import Coalescing
from engine.methods.cwb.method import CwbSettings
from engine.operations.merge.request import BlendRequest

COALESCING_PRESET = "balanced_sim_mean"


class CoalesceRequest(BlendRequest):
    """Shorten an embedding by joining similar rows. Of 2 to 8, a merge is made first."""

    weight: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] = Field(
        (), description=BlendRequest.model_fields["weight"].description
    )
    method: CwbSettings = CwbSettings()
    limits: Coalescing = Coalescing()
