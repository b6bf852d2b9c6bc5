"""Planning the coalescing of an embedding, which a merge may come before."""

from engine.execution.plan import Plan
from engine.operations.coalesce.request import COALESCING_PRESET, CoalesceRequest
from engine.operations.inputs import open_inputs
from engine.operations.merge.context import Merge
from engine.operations.merge.report import Report


def plan_coalesce(request: CoalesceRequest) -> Plan[Report]:
    # Imported here, because this planner computes and the others need no Numba.
    from engine.operations.merge.embedding.plan import plan_embedding

    method = request.method
    if not (method.preset or method.config):
        method = method.with_options(preset=COALESCING_PRESET)
    merge = Merge(open_inputs(request, request.weight), request, method, "embedding")
    return plan_embedding(merge, method.resolved("embedding").settings, request.limits)
