"""From a request to a plan. Every refusal happens here, before any work."""

from engine.errors import StudioError
from engine.files.kinds import DESCRIPTIONS
from engine.merge.dense import plan_dense
from engine.merge.inputs import Merge
from engine.merge.plan import Plan
from engine.merge.request import MergeRequest


def plan_merge(request: MergeRequest) -> Plan:
    """Open the inputs' headers, and plan with the planner for their kind."""
    merge = Merge(request)
    for source in merge.inputs:
        kind = source.identity.kind
        if kind == "lora" or (kind == "embedding" and request.kind == "auto"):
            raise StudioError(
                f"{source.model.path}: is {DESCRIPTIONS[kind]}. "
                "Choose checkpoints, diffusion models or text encoders."
            )
    return plan_dense(merge)
