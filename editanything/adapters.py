"""An EditAnything LoRA and its module, checked against each other and against the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from editanything.base_model import BaseModelFiles, is_audio
from editanything.keys import (
    PAIR_KEY,
    UNAPPLIED,
    Build,
    build_of,
    extras_among,
    group_of,
    in_module,
    stated_extras,
)
from engine.errors import StudioError
from engine.families.tables import load_table
from engine.files.header import StoredTensor
from engine.files.model import Model, open_model
from engine.files.quantisation import guard_quantisation
from engine.files.source import Location
from engine.lora.adapter import read_adapter, require_layers
from engine.lora.identity import locate
from engine.lora.patches import Patch
from engine.operations.metadata import inference_setting
from engine.units import format_shape

REF_ATTN_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")

_PROJECTOR = re.compile(r"(ref_adaln_proj|ref_visual_proj)\.(.+)")
_Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Adapters:
    """`changes` and `ref_attn` are by the name of the transformer's tensor that they add to."""

    lora: Model
    module: Model | None
    changes: dict[str, list[Patch]]
    ref_attn: dict[str, list[Patch]] = field(default_factory=dict)
    projectors: dict[str, dict[str, StoredTensor]] = field(default_factory=dict)
    role: StoredTensor | None = None

    @property
    def extras(self) -> tuple[str, ...]:
        return extras_among(self.module.tensors) if self.module else ()

    @property
    def build(self) -> Build | None:
        return build_of(self.extras or stated_extras(self.lora))

    @property
    def downscale(self) -> int:
        """By how much the guide and the reference were smaller than the target in training."""
        stated = inference_setting(self.lora.metadata, "reference_downscale_factor") or "1"
        if not re.fullmatch(r"[1-8](\.0)?", stated):
            raise StudioError(
                f"{self.lora.path}: its reference_downscale_factor is {stated!r}, not a whole "
                "number from 1 to 8. Download the LoRA again."
            )
        return int(stated[0])


def _misfit(tensor: StoredTensor, found: tuple[int, ...], wanted: tuple[int, ...]) -> StudioError:
    return StudioError(
        f"{tensor.path}: {tensor.name} is for {format_shape(found)}, but the model needs "
        f"{format_shape(wanted)}. Choose a LoRA trained for this model."
    )


def _video_patches(model: Model) -> Iterator[tuple[str, Patch]]:
    adapter = read_adapter(model)
    require_layers(adapter)
    for tensor in adapter.strays:
        raise StudioError(
            f"{model.path}: {tensor.name} belongs to no LoRA layer or known extra, and cannot be "
            "applied. Choose an EditAnything LoRA for LTX-2.3."
        )
    for entry in adapter.entries:
        located = locate(entry, load_table("ltx2"))
        if entry.whole or not located.known or located.component != "model":
            raise StudioError(
                f"{model.path}: {entry.root.text} cannot be applied "
                f"({entry.whole or 'not a layer of the transformer'}). "
                "Choose a plain LoRA for LTX-2.3."
            )
        if not is_audio(layer := located.layer.parts[0]):
            for role, patch in entry.patches.items():
                yield f"{layer}.{'bias' if role == 'diff_b' else 'weight'}", patch


def _fitted(model: Model, base: BaseModelFiles) -> dict[str, list[Patch]]:
    patches: dict[str, list[Patch]] = {}
    for name, patch in _video_patches(model):
        if (weight := base.weights.get(name.replace(".ref_attn.", ".attn2."))) is None:
            raise StudioError(
                f"{model.path}: changes {name}, which {base.model.name} does not have. "
                "Choose a LoRA trained for this model."
            )
        if patch.shape != (*weight.shape, 1)[:2]:
            raise _misfit(patch.up, patch.shape, weight.shape)
        patches.setdefault(name, []).append(patch)
    return patches


def _linear(name: str, outputs: int, inputs: int) -> _Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _projector_shapes(name: str, found: dict[str, StoredTensor], base: BaseModelFiles) -> _Shapes:
    """What the projector must hold. Only its hidden width and its pooling are its own choice."""

    def size(part: str, axis: int) -> int:
        return (*found[part].shape, 0, 0)[axis] if part in found else 0

    hidden, channels, width = size("fc1.weight", 0), base.channels, base.width
    if name == "ref_visual_proj":
        shapes = _linear("fc1", hidden, 3 * channels) | _linear("proj", width, hidden)
        tokens = max(size("pos_embed", 1), 1)
        return shapes | {
            "norm.weight": (width,),
            "norm.bias": (width,),
            "pos_embed": (1, tokens, width),
        }
    pooled = size("fc1.weight" if hidden else "proj.weight", 1)
    pooled = pooled if pooled in {channels, 2 * channels} else 6 * channels
    first = _linear("fc1", hidden, pooled) if hidden else {}
    return first | _linear("proj", 9 * width, hidden or pooled)


def _projectors(module: Model, base: BaseModelFiles) -> dict[str, dict[str, StoredTensor]]:
    projectors: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in module.tensors.items():
        if match := _PROJECTOR.search(key):
            projectors.setdefault(match[1], {})[match[2]] = tensor
    for name, found in projectors.items():
        wanted = _projector_shapes(name, found, base)
        for part in sorted(wanted.keys() ^ found.keys()):
            raise StudioError(
                f"{module.path}: {name}.{part} is {'missing' if part in wanted else 'unknown'}. "
                "Download or split the checkpoint again."
            )
        for part, tensor in found.items():
            if tensor.shape != wanted[part]:
                raise _misfit(tensor, tensor.shape, wanted[part])
    return projectors


def _role(module: Model, base: BaseModelFiles) -> StoredTensor | None:
    role = next((t for k, t in module.tensors.items() if group_of(k) == "role_embedding"), None)
    if role and role.shape not in {(1, base.channels), (3, base.channels)}:
        raise _misfit(role, role.shape, (1, base.channels))
    return role


def _check_pair(lora: Model, module: Model) -> None:
    if not (extras := extras_among(module.tensors)):
        raise StudioError(
            f"{module.path}: is no EditAnything module. Give the .module.safetensors half."
        )
    remedy = "Use the two halves that were split from one checkpoint."
    if (own := build_of(stated_extras(lora))) not in {None, build_of(extras)}:
        raise StudioError(
            f"{module.path}: is from the {build_of(extras)} build, and {lora.name} is from the "
            f"{own} build. {remedy}"
        )
    pairs = {model.metadata.get(PAIR_KEY) for model in (lora, module)} - {None}
    if len(pairs) > 1:
        raise StudioError(f"{module.path}: is from another checkpoint than {lora.name}. {remedy}")


def open_adapters(
    lora_path: Location, module_path: Location | None, base: BaseModelFiles
) -> Adapters:
    lora = open_model(lora_path)
    guard_quantisation(lora)
    module = open_model(module_path) if module_path else None
    if unsplit := bool(extras_among(lora.tensors)):
        if all(map(in_module, lora.tensors)):
            raise StudioError(
                f"{lora.path}: is a module. Give it as --module, and the standard half as --lora."
            )
        if module:
            raise StudioError(
                f"{lora.path}: is unsplit, and holds its own module. Leave --module out."
            )
        module = lora
    changes = _fitted(lora.only(lambda t: not in_module(t.name)) if unsplit else lora, base)
    if not changes:
        raise StudioError(f"{lora.path}: changes no video layer. Choose an EditAnything LoRA.")
    if module is None:
        return Adapters(lora, None, changes)
    _check_pair(lora, module)
    guard_quantisation(module)
    extras = extras_among(module.tensors)
    if ("ref_attn" in extras) != ("ref_visual_proj" in extras):
        raise StudioError(
            f"{module.path}: has only one of ref_attn and ref_visual_proj, which need each other. "
            "Split the checkpoint again with `consensus split`."
        )
    branch = module.only(lambda tensor: group_of(tensor.name) == "ref_attn")
    ref_attn = _fitted(branch, base) if branch.tensors else {}
    return Adapters(lora, module, changes, ref_attn, _projectors(module, base), _role(module, base))


def adapter_warnings(adapters: Adapters, *, has_reference: bool) -> list[str]:
    module, warnings = adapters.module, []
    if module and UNAPPLIED in map(group_of, module.tensors):
        warnings.append(f"{module.name} has {UNAPPLIED} tensors, which are never applied.")
    if adapters.build and not has_reference:
        warnings.append(f"{adapters.lora.name} was trained with a reference, and there is none.")
    elif adapters.build and not module:
        warnings.append(
            f"{adapters.lora.name} is used without its module, so the reference has less effect."
        )
    return warnings
