"""From a request to a plan. Every refusal happens here, before anything is written."""

from engine.errors import StudioError
from engine.execution.plan import Plan
from engine.families.kinds import DESCRIPTIONS, identify
from engine.files.model import could_be_embedding, open_model
from engine.methods.cwb.settings import Menu
from engine.operations.inputs import Merge
from engine.operations.merge.dense.plan import plan_dense
from engine.operations.merge.lora.plan import plan_lora
from engine.operations.merge.report import Report
from engine.operations.outputs import SUFFIX
from engine.operations.request import CoalesceRequest, MergeRequest

LORA_OPTIONS = (
    *("method", "names", "include_1d_diffs", "sweep", "sweep_grid"),
    *("strength", "strength_for", "rank"),
)


def menu_for(kind: str) -> Menu:
    return "lora" if kind == "lora" else "embedding" if kind == "embedding" else "dense"


def _common_menu(merge: Merge) -> str:
    stated, first = merge.request.kind, merge.inputs[0]
    menu = menu_for(first.identity.kind if stated == "auto" else stated)
    # A token may have any name, so one input that is clearly an embedding speaks for the rest.
    kinds = {source.identity.kind for source in merge.inputs}
    if stated == "auto" and kinds == {"embedding", "model"}:
        return "embedding"
    for source in merge.inputs:
        kind = source.identity.kind
        # A LoRA is known for certain. Other kinds are guesses, which --kind may correct.
        if menu_for(kind) != menu and (stated == "auto" or kind == "lora"):
            other = (
                f"{first.model.name} is {DESCRIPTIONS[first.identity.kind]}"
                if stated == "auto"
                else f"--kind says {stated}"
            )
            raise StudioError(
                f"{source.model.path}: is {DESCRIPTIONS[kind]}, but {other}. "
                "Choose inputs of one kind"
                + (
                    ", or bake LoRAs into a model (`consensus bake`)."
                    if {menu, menu_for(kind)} == {"lora", "dense"}
                    else "."
                )
            )
    return menu


def _plan_embedding(merge: Merge, coalescing: CoalesceRequest | None = None) -> Plan[Report]:
    # Imported here, because this planner computes and the others need no Numba.
    from engine.operations.merge.embedding.plan import plan_embedding

    return plan_embedding(merge, coalescing)


def plan_merge(request: MergeRequest) -> Plan[Report]:
    """Open the inputs' headers, and plan with the planner for their kind."""
    merge = Merge(request)
    menu, first = _common_menu(merge), merge.inputs[0]
    if menu == "lora":
        return plan_lora(merge)
    for option in request.model_dump(include=set(LORA_OPTIONS), exclude_defaults=True):
        raise StudioError(
            f"{first.model.path}: is {DESCRIPTIONS[first.identity.kind]}, and "
            f"--{option.replace('_', '-')} is for LoRAs. Leave that option out."
        )
    if menu == "embedding":
        if request.dequantize:
            raise StudioError(f"{first.model.path}: is an embedding. Leave out --dequantize.")
        return _plan_embedding(merge)
    return plan_dense(merge)


def file_merge(request: MergeRequest) -> tuple[str, str]:
    """The kind of the result, and its name: a folder's, where Model A has a configuration."""
    weights = request.weight or [1.0] * len(request.inputs)
    first, *others = (path for path, w in zip(request.inputs, weights, strict=True) if w)
    model, name = open_model(first), request.output
    kind = identify(model).kind if request.kind == "auto" else request.kind
    if kind == "model" and could_be_embedding(model):
        kinds = {identify(open_model(path)).kind for path in others}
        kind = "embedding" if "embedding" in kinds else kind
    configured = any(side.endswith("config.json") for side in model.side_files())
    as_folder = configured and kind != "embedding" and request.names == "auto"
    return kind, name.rstrip("/") + "/" if as_folder and not name.endswith(SUFFIX) else name


def plan_coalesce(request: CoalesceRequest) -> Plan[Report]:
    return _plan_embedding(Merge(request.as_merge()), request)
