"""A model's tensors under keys that are the same in every naming of its family."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from engine.families.kinds import DENOISER_PREFIXES, Identity, describe_tensors
from engine.families.roots import Component, Found, Root, find_layer, parse_root
from engine.families.tables import Family, RowRange, Size, denoiser_families, flatten, load_table
from engine.files.model import Model

SECOND_EXPERT = "transformer_2/"

# What checkpoints and folders put before a component's names, and what LoRAs put there.
_PREFIXES = {
    **dict.fromkeys(["model.model.", "unet/", "transformer/", SECOND_EXPERT], "diffusion_model."),
    **dict.fromkeys(["cond_stage_model.transformer.", "cond_stage_model.model."], "text_encoder."),
    **dict.fromkeys(["conditioner.embedders.0.transformer.", "text_encoder/"], "text_encoder."),
    "conditioner.embedders.1.model.": "text_encoder_2.",
}
_FIRST_EMBEDDER = "conditioner.embedders.0.model."  # SD-Turbo's encoder, or the SDXL refiner's
_CLIP_G_WIDTH = 1280
# The maker's norms have a `scale` where ComfyUI's have a `weight`.
_PARAMETER = re.compile(r"(.+?)(?:[._](weight|bias)|\.scale)?", re.DOTALL)


class Key(NamedTuple):
    """Rows that every naming keeps together: a layer, a fused layer's part, or a swapped half."""

    component: str  # "model", "te1", "te2", "te3" (T5), or SECOND_EXPERT
    layer: str  # its native name or, if no table has it, its flattened name without prefixes
    bias: bool
    part: int


@dataclass(frozen=True, slots=True)
class Place:
    """The rows of a model's tensor that hold a key."""

    tensor: str
    rows: RowRange
    transposed: bool = False  # inputs x outputs, as OpenCLIP's text projection is


def keys_of(found: Found, *, bias: bool, rows: int) -> Iterator[tuple[Key, RowRange]]:
    """Cut the rows of a tensor that has this name into the runs that have keys."""
    layer, part = found.layer, found.part
    runs = {part or 0: (0, rows)}
    if layer.fused and part is None and not rows % sum(layer.shares):
        runs = dict(enumerate(layer.part_rows(rows)))
    elif layer.swapped:
        halves = (0, rows // 2), (rows // 2, rows)
        runs = dict(enumerate(halves if part is None else halves[::-1]))
    return ((Key(found.component, layer.native, bias, n), run) for n, run in runs.items())


def lone_encoder(model: Model) -> Component:
    """Which text encoder a model's only one is."""
    widths = {t.shape[-1:] for name, t in model.tensors.items() if "token_embedding" in name}
    return "te2" if (_CLIP_G_WIDTH,) in widths else "te1"


def root_of(name: str, identity: Identity, lone: Component) -> Root:
    """What a LoRA would put before a layer of this name. `lone` is from `lone_encoder`."""
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
    inner = name.removeprefix(prefix or _FIRST_EMBEDDER).replace("/", ".")
    root = parse_root(_PREFIXES.get(prefix, "") + inner)
    is_encoder = identity.kind == "text-encoder" or name.startswith(_FIRST_EMBEDDER)
    return replace(root, component=lone) if is_encoder and root.component == "model" else root


def _split_open_clip(root: Root) -> list[Root]:
    """The layers, in transformers' names, that share a tensor's rows equally."""
    match = load_table("_open_clip").find(root.flat) if root.component != "model" else None
    if match is None or match.part is not None:
        return [root]
    return [replace(root, flat=flatten(part)) for part in match.layer.parts]


def locate_tensors(model: Model, identity: Identity, family: Family | None) -> dict[Key, Place]:
    """List every row of every tensor under one key. `family` is usually `identity.table`.

    Two models of a family hold the same weights under the same key, whatever their prefixes and
    names, and whether their q, k and v are fused. A tensor whose key is taken gets its own name.
    """
    places: dict[Key, Place] = {}
    lone = lone_encoder(model)
    for name, tensor in model.tensors.items():
        match = _PARAMETER.fullmatch(name)
        stem, bias = (match[1], match[2] == "bias") if match else (name, False)
        weight = model.tensors.get(f"{stem}.weight", tensor)
        shape = (*weight.shape, 1)[0], math.prod(weight.shape[1:])
        roots = _split_open_clip(root_of(stem, identity, lone))
        all_rows = (*tensor.shape, 1)[0]
        rows = all_rows // len(roots)
        transposed = name.rpartition(".")[2] == "text_projection"
        own: dict[Key, Place] = {}
        for i, root in enumerate(roots):
            for key, run in keys_of(find_layer(root, family, shape), bias=bias, rows=rows):
                component = SECOND_EXPERT if name.startswith(SECOND_EXPERT) else key.component
                place = Place(name, (i * rows + run[0], i * rows + run[1]), transposed)
                own[key._replace(component=component)] = place
        if any(key in places for key in own):
            own = {Key("", name, bias, 0): Place(name, (0, all_rows))}
        places |= own
    return places


def size_of(model: Model, identity: Identity) -> Size | None:
    """The published size whose blocks a model has. Its width decides between equal depths."""
    family = identity.table
    if family is None:
        return None
    depths: dict[str, int] = {}
    for key in locate_tensors(model, identity, family):
        block = key.component == "model" and family.block_of(key.layer)
        if block:
            depths[block[0]] = max(depths.get(block[0], 0), block[1] + 1)
    sizes = [size for size in family.sizes if size.blocks.items() <= depths.items()]
    widths = Counter(model.tensors[name].shape[-1:] for name in identity.denoiser)
    return max(sizes, key=lambda size: widths[size.width,], default=None)


def variants_of(model: Model, identity: Identity) -> list[str]:
    """The names of a model's size and of the variants that its tensors show."""
    if identity.table is None:
        return []
    size, text = size_of(model, identity), describe_tensors(model, model.tensors)
    shown = [
        n for n, mark in identity.table.variants.items() if re.search(mark, text, re.MULTILINE)
    ]
    return [*shown, size.name] if size and size.name else shown


def is_marker(name: str) -> bool:
    """Whether a tensor's presence changes how a model is sampled."""
    return name in _markers()


@cache
def _markers() -> set[str]:
    markers = {marker for family in denoiser_families() for marker in family.markers}
    return {prefix + marker for prefix in ("", *DENOISER_PREFIXES) for marker in markers}
