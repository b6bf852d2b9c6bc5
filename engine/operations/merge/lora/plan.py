"""Planning a merge of LoRAs."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.files.publish import Destination
from engine.lora.adapter import LYCORIS, read_adapter, require_layers
from engine.lora.identity import find_family
from engine.lora.loaders import find_loaders
from engine.lora.naming import Style
from engine.methods.cwb.method import Components
from engine.methods.protocol import DeltaMethod
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import AT_ZERO
from engine.operations.merge.lora.checks import (
    check_related,
    check_same_model,
    refuse_all_whole,
    warn_of_losses,
)
from engine.operations.merge.lora.component_layers import ComponentPlanner
from engine.operations.merge.lora.delta_layers import DeltaPlanner
from engine.operations.merge.lora.files import (
    Names,
    add_alphas,
    asked_style,
    choose_naming,
    lora_files,
)
from engine.operations.merge.lora.layers import LayerPlanner
from engine.operations.merge.lora.pieces import union_of
from engine.operations.merge.lora.summary import layer_tensors, summarise_lora
from engine.operations.merge.report import Report
from engine.operations.merge.summary import TensorPlan, refuse_nothing_blended, summarise
from engine.operations.outputs import assemble_plan
from engine.operations.strengths import Strengths
from engine.recipes import Record

_WORTH_THREADS_BYTES = 1_000_000
_MEMORY_BUDGET_BYTES = 500_000_000


def plan_lora(
    merge: Merge,
    strengths: Strengths,
    names: Names,
    record_for: Callable[[Style], Record],
    usual_names: Style | None = None,
) -> Plan[Report]:
    """Match the inputs' layers across their names, and decide on each.

    Where neither `names` nor the output decide the style, it is `usual_names`, or else the one
    that loads in most programs."""
    method = merge.method
    by_components = isinstance(method, Components)
    takes = () if by_components else LYCORIS
    adapters = {source: read_adapter(source.model, takes) for source in merge.inputs}
    for adapter in adapters.values():
        require_layers(adapter)
    family = find_family(list(adapters.values()), force=merge.force)
    union = union_of(adapters, family)
    style = asked_style(merge.opened.request.output, names, adapters[merge.inputs[0]])
    naming = choose_naming(merge, style or usual_names, list(adapters.values()), family, union)
    check_same_model(merge, union, family)
    check_related(merge, union, must_share=by_components or family is None)
    planner: LayerPlanner
    if isinstance(method, DeltaMethod):
        planner = DeltaPlanner(merge, naming, method, strengths)
    elif isinstance(method, Components):
        refuse_all_whole(union)
        planner = ComponentPlanner(merge, naming, method)
    for providers in union:
        planner.add_layer(providers)
    strays = {t.name: (source, t) for source in reversed(adapters) for t in adapters[source].strays}
    for source, tensor in strays.values():
        planner.add_stray(source, tensor)

    def all_tensors() -> list[TensorPlan]:
        return [
            *(f for layer in planner.layers for f in layer_tensors(merge, layer)),
            *planner.other_tensors,
        ]

    def report(destination: Destination) -> Report:
        summary = summarise(merge, destination, all_tensors())
        return summarise_lora(summary, merge, planner.layers, naming, loads_in, strengths)

    tensor_plans = all_tensors()
    if not planner.layers and any(planned.decision.reason == AT_ZERO for planned in tensor_plans):
        raise StudioError("Every layer has strength 0 or is discarded. Narrow the patterns.")
    refuse_nothing_blended(merge, tensor_plans)
    remedy = "Use --method spectral (for DoRA, `consensus bake`), --exclude those layers"
    planner.usage.require_most(merge, remedy)
    warn_of_losses(merge, planner.other_tensors)
    loads_in, warnings = find_loaders(naming, planner.contents(strays))
    merge.warnings += warnings
    merge.warnings += strengths.warnings()
    record = record_for(naming.style)
    tensors = [planned.tensor for planned in tensor_plans if planned.decision.action != "dropped"]
    alphas = add_alphas(planner.layers, family)
    steps = [*planner.layers, *planner.other_steps, *alphas.values()]
    layout = lora_files(merge, naming, [*tensors, *alphas], planner.layers, record)
    plan = assemble_plan(merge.opened, layout, steps, report, merge.options)
    threads = max(2, _MEMORY_BUDGET_BYTES // max(layer.working_bytes for layer in planner.layers))
    # Small layers are mostly Python's work, and threads that compete for it slow each other down.
    if median(layer.working_bytes for layer in planner.layers) < _WORTH_THREADS_BYTES:
        threads = 1
    return replace(plan, options=replace(plan.options, max_threads=threads))
