"""Planning the coalescing of an embedding, which a merge may come before."""

from engine.execution.plan import Plan
from engine.methods.cwb.method import CwbSettings
from engine.operations.coalesce.request import COALESCING_PRESET, CoalesceRequest
from engine.operations.inputs import open_inputs
from engine.operations.merge.context import Merge
from engine.operations.merge.report import Report
from engine.operations.merge.usage import LeftOutError


def _plan_with(request: CoalesceRequest, method: CwbSettings) -> Plan[Report]:
    # Imported here, because this planner computes and the others need no Numba.
    from engine.operations.merge.embedding.plan import plan_embedding

    method = method.resolved("embedding")
    merge = Merge(open_inputs(request, request.weight), method, request.layers)
    return plan_embedding(merge, method.settings, request.limits)


def plan_coalesce(request: CoalesceRequest) -> Plan[Report]:
    """Unless told how, pair rows by similarity or, where most have no like, by position."""
    method = request.method
    if method.preset or method.config:
        return _plan_with(request, method)
    try:
        return _plan_with(request, method.with_options(preset=COALESCING_PRESET))
    except LeftOutError:
        return _plan_with(request, method.with_options(preset="balanced_idx_mean"))
