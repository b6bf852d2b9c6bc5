"""Planning a merge of LoRAs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from statistics import median

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.files.header import StoredTensor
from engine.files.publish import Destination
from engine.lora.adapter import LYCORIS, read_adapter, require_layers
from engine.lora.identity import find_family, match_layers, spellings_of
from engine.lora.loaders import Contents, find_loaders, most_loaded
from engine.lora.naming import Naming, Style
from engine.methods.cwb.method import Components
from engine.methods.protocol import DeltaMethod
from engine.operations.lora_files import Names, asked_style, lora_files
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
from engine.operations.merge.lora.layers import MergedLora
from engine.operations.merge.lora.pieces import Providers
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.lora.summary import layer_tensors, summarise_lora
from engine.operations.merge.report import Report
from engine.operations.merge.summary import TensorPlan, refuse_nothing_blended, summarise
from engine.operations.outputs import assemble_plan
from engine.operations.strengths import Strengths
from engine.recipes import Record

# A layer takes far more Python than a dense tensor, for which the executor's limit is set.
_WORTH_THREADS_BYTES = 1_000_000
_MEMORY_BUDGET_BYTES = 500_000_000


def _usual_style(
    merge: Merge, naming: Naming, union: Sequence[Providers], strays: Collection[StoredTensor]
) -> Style:
    """The style in which all that is not discarded loads in most programs."""

    def is_kept(tensors: Sequence[StoredTensor]) -> bool:
        return merge.filters.verdict([tensor.name for tensor in tensors]) != "discard"

    layers = [spellings_of(providers) for providers in union]
    layers = [group for group in layers if is_kept([t for s in group for t in s.entry.tensors])]
    return most_loaded(naming, layers, [tensor.name for tensor in strays if is_kept([tensor])])


def _most_threads(layers: Sequence[LoraLayer]) -> int:
    sizes = [layer.working_bytes for layer in layers]
    if median(sizes) < _WORTH_THREADS_BYTES:
        return 1
    return max(2, _MEMORY_BUDGET_BYTES // max(sizes))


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
    union, anchor = match_layers(adapters, family), adapters[merge.inputs[0]]
    strays = {t.name: (source, t) for source in reversed(adapters) for t in adapters[source].strays}
    style = asked_style(merge.opened.request.output, names, anchor) or usual_names
    naming = Naming(style or "comfy", family, anchor, merge.force)
    if family and not style:
        all_strays = [tensor for adapter in adapters.values() for tensor in adapter.strays]
        naming = replace(naming, style=_usual_style(merge, naming, union, all_strays))
    check_same_model(merge, union, family)
    check_related(merge, union, must_share=by_components or family is None)

    layer_names = [spellings_of(providers)[0].layer_name for providers in union]
    strengths.factors.find_blocks(merge.inputs[0], family, layer_names, lora=True)
    result = MergedLora(merge, naming)
    if isinstance(method, DeltaMethod):
        add_layer = DeltaPlanner(result, method, strengths).add_layer
    elif isinstance(method, Components):
        refuse_all_whole(union)
        add_layer = ComponentPlanner(result, method, strengths).add_layer
    for providers in union:
        add_layer(providers)
    for source, tensor in strays.values():
        result.add_stray(source, tensor)
    layers, others = result.layers, result.other_tensors

    def tensor_plans() -> list[TensorPlan]:
        return [planned for layer in layers for planned in layer_tensors(merge, layer)] + others

    if not layers and any(planned.decision.reason == AT_ZERO for planned in others):
        raise StudioError("Every layer has strength 0 or is discarded. Narrow the rules.")
    refuse_nothing_blended(merge, tensor_plans())
    remedy = "Use --method spectral (for DoRA, `consensus bake`), --exclude those layers"
    result.usage.require_most(merge, remedy)
    warn_of_losses(merge, others)

    outputs = [output for layer in layers for output in layer.outputs]
    copies = [planned.tensor for planned in others if planned.decision.action != "dropped"]
    contents = Contents(
        patches=[tensor.name for output in outputs for tensor in output.tensors],
        whole=[tensor.name for tensor in copies if tensor.name not in strays],
        strays=[tensor.name for tensor in copies if tensor.name in strays],
    )
    loads_in, warnings = find_loaders(naming, contents)
    merge.warnings += warnings + strengths.warnings()
    layout = lora_files(merge.opened, naming, outputs, record_for(naming.style), copies)

    def report(destination: Destination) -> Report:
        summary = summarise(merge, destination, tensor_plans())
        return summarise_lora(summary, merge, layers, naming, loads_in, strengths)

    options = replace(merge.options, max_threads=_most_threads(layers))
    return assemble_plan(merge.opened, layout, [*layers, *result.other_steps], report, options)
