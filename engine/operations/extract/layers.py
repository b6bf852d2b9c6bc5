"""Lining a fine-tune's tensors up with its base's, as the layers that a LoRA can name."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.errors import StudioError
from engine.families.kinds import DENOISER_PREFIXES
from engine.families.layout import SECOND_EXPERT, Key, Place, locate_tensors, lone_encoder, root_of
from engine.families.roots import Component, find_layer, parse_root
from engine.families.tables import load_table
from engine.lora.adapter import Entry, Role
from engine.lora.identity import Located
from engine.lora.naming import PEFT_PREFIX, Naming
from engine.lora.patches import Patch
from engine.numerics.arrays import STORAGE
from engine.operations.extract.differences import Difference, stacked_shape
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.dense.checks import check_related
from engine.operations.merge.dense.names import align, is_weight
from engine.units import format_shape

# ComfyUI's prefixes, under which it takes every weight of an encoder.
_ENCODERS = {"te1": "clip_l.", "te2": "clip_g.", "te3": "t5xxl."}


@dataclass(frozen=True, eq=False)
class Layer:
    """A native layer's weight or bias. `parts` are its rows, in the native order."""

    located: Located
    role: Role
    parts: Sequence[Difference]

    def outputs(self, naming: Naming) -> Iterator[tuple[str, Sequence[Difference]]]:
        """The roots that a naming gives it, each with its rows."""
        layer, spellings = self.located.layer, [self.located]
        if naming.splits and layer.fused:
            for number, part in enumerate(self.parts):
                yield naming.root(spellings, number), [part]
        elif naming.splits and layer.swapped:
            yield naming.root(spellings), self.parts[::-1]
        else:
            yield naming.root(spellings), self.parts


@dataclass
class LinedUp:
    """`outside` has what no LoRA reaches, such as a VAE. `unmatched` gives reasons by name."""

    layers: list[Layer] = field(default_factory=list)
    outside: list[Difference] = field(default_factory=list)
    unmatched: dict[str, str] = field(default_factory=dict)


def _role(key: Key, parts: Sequence[Difference]) -> Role:
    """Norms, and tables such as Wan's modulation, are no layers that a pair could stand for."""
    if key.bias:
        return "diff_b"
    place, (rows, *rest) = parts[0].place, stacked_shape(parts)
    is_layer = place.transposed or place.tensor.endswith("weight")
    return "pair" if is_layer and min(rows, math.prod(rest)) > 1 else "diff"


def _denoiser_prefix(tuned: Input, name: str) -> str:
    """For a layer that no table has: a folder's names are diffusers', and a file's are native."""
    if not tuned.identity.denoiser:
        return ""
    if name.startswith(DENOISER_PREFIXES) or not tuned.model.folder:
        return "diffusion_model."
    return "unet." if any("down_blocks." in n for n in tuned.model.tensors) else "transformer."


def _layer(tuned: Input, key: Key, parts: Sequence[Difference], lone: Component | None) -> Layer:
    """Without a `lone` encoder, the fine-tune is named as PEFT would: as a model in itself."""
    family, first = tuned.identity.table, parts[0]
    stem = first.place.tensor.removesuffix(".weight").removesuffix(".bias")
    rows, *rest = stacked_shape(parts)
    shape = rows, math.prod(rest)
    if lone is None:
        text = PEFT_PREFIX + stem
    elif key.component == "model":
        text = "diffusion_model." + key.layer
        if not find_layer(parse_root(text), family).table:
            text = _denoiser_prefix(tuned, stem) + root_of(stem, tuned.identity, lone).name
    else:
        text = f"text_encoders.{_ENCODERS[key.component]}transformer.{key.layer}"
        if find_layer(parse_root(text), None).table not in (load_table("_clip"), load_table("_t5")):
            text = "text_encoders.transformer." + root_of(stem, tuned.identity, lone).name
    root, role = parse_root(text), _role(key, parts)
    found = find_layer(root, family, shape)
    entry = Entry(root, [first.tuned], {role: Patch.of(first.tuned)})
    return Layer(Located(found.component, found.layer, found.part, found.table, entry), role, parts)


def _is_reached(tuned: Input, key: Key, place: Place) -> bool:
    denoiser = tuned.identity.denoiser
    if key.component == "model":
        return place.tensor in denoiser or not denoiser
    return key.component in _ENCODERS


def line_up(merge: Merge, base: Input, *, for_peft: bool) -> LinedUp:
    """Match the tensors of the merge's one input with those of `base`, in any naming."""
    [tuned] = merge.inputs
    if any(component.prefix == SECOND_EXPERT for component in tuned.model.components):
        raise StudioError(
            f"{tuned.model.path}: holds a high-noise and a low-noise expert, and a LoRA is for "
            "one. Give the subfolder transformer (high) or transformer_2 (low)."
        )
    aligned = align([tuned, base])
    check_related(merge, aligned)
    result, layers = LinedUp(), dict[Key, list[Difference]]()
    places = locate_tensors(tuned.model, tuned.identity, tuned.identity.table)
    for key, place in sorted(places.items(), key=lambda item: item[0].part):
        name = place.tensor
        ours, theirs = tuned.model.tensors[name], aligned[1].tensors.get(name)
        has_values = ours.dtype in STORAGE and ours.size
        if not (has_values and is_weight(name)) or merge.filters.verdict([name]):
            continue
        is_reached = _is_reached(tuned, key, place)
        if theirs is None or theirs.dtype not in STORAGE:
            result.unmatched[name] = "the base has no such weight"
        elif theirs.shape != ours.shape:
            shapes = f"is {format_shape(ours.shape)}, and the base's {format_shape(theirs.shape)}"
            if is_reached and not merge.force:
                raise StudioError(
                    f"{ours.path}: {name} {shapes}. A LoRA cannot change a shape. Choose the "
                    "model that it was trained from, or leave that out with --discard or --force."
                )
            result.unmatched[name] = f"it {shapes}"
        elif is_reached:
            layers.setdefault(key._replace(part=0), []).append(Difference(ours, theirs, place))
        else:
            result.outside.append(Difference(ours, theirs, place))
    is_own_model = for_peft and not (tuned.identity.denoiser or tuned.model.is_pipeline)
    lone = None if is_own_model else lone_encoder(tuned.model)
    for key, parts in layers.items():
        layer = _layer(tuned, key, parts, lone)
        native = layer.located.layer
        if native.fused and len(parts) != len(native.parts):
            reason = f"the rest of {native.native} is missing or discarded"
            result.unmatched |= {part.place.tensor: reason for part in parts}
        else:
            result.layers.append(layer)
    return result
