"""Planning a conversion. A LoRA is converted as a stack of one."""

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.families.kinds import DESCRIPTIONS
from engine.methods.stack import Stack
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
    if source.identity.kind != "lora":
        raise StudioError(
            f"{source.model.path}: is {DESCRIPTIONS[source.identity.kind]}. Choose a LoRA."
        )
    method = Stack(rank=request.rank, strength=(request.strength,))
    merge = Merge(opened, method, LayerRules(**request.layers.options()))
    strengths = Strengths(method, source.letter, glob=False)
    plan = plan_lora(
        merge,
        strengths,
        request.naming.names,
        lambda names: record_of(opened, "convert", names=names),
    )
    return plan.reporting(ConvertReport.of)
