"""Planning a conversion. A LoRA is converted as a stack of one."""

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.methods.stack import Stack
from engine.operations.convert.model import plan_model
from engine.operations.convert.report import ConvertReport
from engine.operations.convert.request import ConvertRequest
from engine.operations.inputs import open_inputs
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.plan import plan_lora
from engine.operations.merge.request import LayerRules
from engine.operations.record import record_of
from engine.operations.strengths import Strengths


def plan_convert(request: ConvertRequest) -> Plan[ConvertReport]:
    opened = open_inputs(request)
    [source] = opened.inputs
    if source.identity.kind == "embedding":
        raise StudioError(f"{source.model.path}: is an embedding. Choose a model or a LoRA.")
    if source.identity.kind != "lora":
        return plan_model(request, opened)
    if request.prune:
        raise StudioError(
            f"{source.model.path}: is a LoRA, and --prune is for models. Leave it out."
        )
    method = Stack(rank=request.rank, strength=(request.strength,))
    merge = Merge(opened, method, LayerRules(**request.layers.options()))
    strengths = Strengths(method, source.letter, glob=False, blocks=request.rules.blocks)
    plan = plan_lora(
        merge,
        strengths,
        request.naming.names,
        lambda names: record_of(opened, "convert", names=names),
    )
    return plan.reporting(ConvertReport.of)
