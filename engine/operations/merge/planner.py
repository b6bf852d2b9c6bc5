"""From a request to a plan. Every refusal happens here, before anything is written."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Literal

from engine.errors import StudioError
from engine.execution.plan import Plan, RunOptions
from engine.families.kinds import DESCRIPTIONS, identify
from engine.files.model import could_be_embedding, open_model
from engine.files.names import is_safetensors
from engine.files.source import Location
from engine.lora.naming import Style
from engine.methods.protocol import InputKind, Method, TensorMethod
from engine.methods.registry import METHODS
from engine.operations.inputs import Input, open_inputs
from engine.operations.merge.context import Merge
from engine.operations.merge.dense.plan import plan_dense
from engine.operations.merge.lora.plan import plan_lora
from engine.operations.merge.report import Report
from engine.operations.merge.request import MergeRequest
from engine.operations.merge.weights import check_lone_weight, weight_rules
from engine.operations.strengths import Strengths
from engine.operations.take import take_parts


def input_kind(kind: str) -> InputKind:
    """Checkpoints, diffusion models, text encoders and VAEs are all merged in one way."""
    if kind == "lora":
        return "lora"
    return "embedding" if kind == "embedding" else "dense"


def _common_kind(inputs: Sequence[Input], stated: str) -> InputKind:
    first, is_stated = inputs[0], stated != "auto"
    common = input_kind(stated if is_stated else first.identity.kind)
    # A token may have any name, so one input that is clearly an embedding speaks for the rest.
    if not is_stated and {source.identity.kind for source in inputs} == {"embedding", "model"}:
        return "embedding"
    for source in inputs:
        kind = source.identity.kind
        # A LoRA is known for certain. Other kinds are guesses, which --kind may correct.
        if input_kind(kind) == common or (is_stated and kind != "lora"):
            continue
        other = f"{first.model.name} is {DESCRIPTIONS[first.identity.kind]}"
        if is_stated:
            other = f"--kind says {stated}"
        remedy = "Choose inputs of one kind"
        if {common, input_kind(kind)} == {"lora", "dense"}:
            remedy += ", or bake LoRAs into a model (`consensus bake`)"
        raise StudioError(f"{source.model.path}: is {DESCRIPTIONS[kind]}, but {other}. {remedy}.")
    return common


def plan_merge(request: MergeRequest) -> Plan[Report]:
    """Open the inputs' headers, and plan with the planner for their kind."""
    letters = ascii_uppercase[: len(request.inputs)]
    strengths = Strengths(
        request.method, letters, glob=request.layers.glob, blocks=request.rules.blocks
    )
    count = len(request.inputs)
    weights = (
        request.weight or [METHODS.get(request.method.method, Method).default_weight(count)] * count
    )
    opened = open_inputs(request, weights, strengths.idle(), weighed_by_layer=request.has_rules)
    take_parts(opened, request.parts)
    first, kind = opened.inputs[0], _common_kind(opened.inputs, request.reading.kind)
    subject = f"{first.model.path}: is {DESCRIPTIONS[first.identity.kind]}"
    if request.method.base and kind != "dense":
        raise StudioError(f"{subject}, and --base is for models. Leave that option out.")
    try:
        method = request.method.choose(kind, request.asks_of_method)
    except ValueError as error:
        raise StudioError(f"{subject}, and {error}.") from error
    if count == 1:
        check_lone_weight(method, "--weight", weights[0])
    machine = request.machine
    device: Literal["cpu", "cuda"] = "cuda" if request.wants_gpu else "cpu"
    options = RunOptions(device, machine.lazy_load, machine.force_clear_cache)
    merge = Merge(opened, method.resolved(kind), request.layers, options, request.reading.kind)
    merge.weight_rules = weight_rules(request, method, kind)
    if kind == "lora":
        # The ComfyUI nodes' own merge keeps their names.
        usual: Style | None = "comfy" if request.method.method == "cwb" else None
        return plan_lora(
            merge, strengths, request.naming.names, lambda names: merge.record(names=names), usual
        )
    if request.naming.names != "auto":
        raise StudioError(f"{subject}, and --names is for LoRAs. Leave that option out.")
    if kind == "dense" and isinstance(merge.method, TensorMethod):
        base = request.method.base and opened.open_also(request.method.base, "the base")
        return plan_dense(merge, merge.method, base or None)
    assert merge.settings  # embeddings are merged by CWB alone
    if request.reading.dequantize:
        raise StudioError(f"{subject}. Leave out --dequantize.")
    # Imported here, because this planner computes and the others need no Numba.
    from engine.operations.merge.embedding.plan import plan_embedding

    return plan_embedding(merge, merge.settings)


def file_result(
    inputs: Sequence[Location], name: str, kind: str = "auto", names: str = "auto"
) -> tuple[str, str]:
    """The kind of the result, and its name: a folder's, where Model A has a configuration."""
    model = open_model(inputs[0], gguf=True)
    kind = identify(model).kind if kind == "auto" else kind
    if kind == "model" and could_be_embedding(model):
        kinds = {identify(open_model(path)).kind for path in inputs[1:]}
        kind = "embedding" if "embedding" in kinds else kind
    configured = any(side.endswith("config.json") for side in model.side_files())
    as_folder = configured and kind != "embedding" and names == "auto"
    return kind, name.rstrip("/") + "/" if as_folder and not is_safetensors(name) else name


def file_merge(request: MergeRequest) -> tuple[str, str]:
    weights = request.weight or [1.0] * len(request.inputs)
    return file_result(
        request.inputs_at(weights), request.output, request.reading.kind, request.naming.names
    )
