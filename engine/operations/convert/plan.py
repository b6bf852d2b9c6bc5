"""Planning a conversion."""

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.operations.convert.lora import convert_lora
from engine.operations.convert.model import plan_model
from engine.operations.convert.report import ConvertReport
from engine.operations.convert.request import ConvertRequest
from engine.operations.inputs import open_inputs
from engine.operations.take import take_parts


def plan_convert(request: ConvertRequest) -> Plan[ConvertReport]:
    opened = open_inputs(request)
    take_parts(opened, request.parts)
    [source] = opened.inputs
    if source.identity.kind == "embedding":
        raise StudioError(f"{source.model.path}: is an embedding. Choose a model or a LoRA.")
    if source.identity.kind != "lora":
        return plan_model(request, opened)
    if request.prune:
        raise StudioError(
            f"{source.model.path}: is a LoRA, and --prune is for models. Leave it out."
        )
    return convert_lora(request, opened)
