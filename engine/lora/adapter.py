"""A LoRA file as layers, each with the patches that the file has for it."""

import math
import re
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from engine.errors import StudioError
from engine.families.roots import Root, parse_root
from engine.families.tables import Family
from engine.files.header import DTYPE_BITS, ScaledTensor, StoredTensor
from engine.files.model import Model
from engine.files.quantisation import is_low_bit
from engine.files.reader import Reader
from engine.lora.keys import COMPANIONS, split_key
from engine.lora.lycoris import read_lycoris
from engine.lora.patches import Patch
from engine.lora.peft_config import MAX_ALPHA
from engine.lora.scales import FileScales, read_scales
from engine.numerics.arrays import F32, STORAGE, decode
from engine.units import format_shape

MAX_RANK = 4096
INCOMPLETE = "incomplete pair"
STRAY = "not part of a LoRA layer"

Role = Literal["pair", "diff", "diff_b"]

LYCORIS = ("Tucker", "LoHa", "LoKr")

_BUNDLED_EMBEDDING = r"^bundle_emb\."
_RANK_FACTORS = ("hada_w1_b", "lokr_w2_b", "lokr_w1_b")
_FOREIGN = {
    ":0:up": "has numbered keys (the 2022 cloneofsimo format), which do not name their layers",
    "_lora1.": "is in the XLabs format",
}


@dataclass(slots=True)
class Entry:
    """One layer of one file. `whole` says why it can only be copied, and so has no patches."""

    root: Root
    tensors: list[StoredTensor]
    patches: dict[Role, Patch] = field(default_factory=dict)
    whole: str | None = None
    alpha: float | None = None  # what a whole layer needs, if it has no tensor that says so


@dataclass(frozen=True)
class Adapter:
    """`strays` are tensors that belong to no layer."""

    model: Model
    entries: list[Entry]
    strays: list[StoredTensor]
    scales: FileScales


def _read_number(reader: Reader, tensor: StoredTensor) -> float:
    value = math.nan
    if tensor.size == 1 and isinstance(tensor, ScaledTensor):
        from engine.numerics.fp8 import widen_fp8  # no other planning needs Numba

        code, widened = np.empty(1, np.uint8), np.empty(1, F32)
        reader.read(tensor.path, tensor.offset, code)
        widen_fp8(code, tensor.stored.dtype, widened)
        value = float(widened[0])
    elif tensor.size == 1 and (tensor.dtype in STORAGE or tensor.dtype[0] in "IU"):
        integer = f"{tensor.dtype[0].lower()}{DTYPE_BITS[tensor.dtype] // 8}"
        stored = np.empty(1, STORAGE.get(tensor.dtype, integer))
        reader.read(tensor.path, tensor.offset, stored)
        value = float((decode(stored) if tensor.dtype in STORAGE else stored)[0])
    if not abs(value) <= MAX_ALPHA:
        raise StudioError(
            f"{tensor.path}: {tensor.name} is not one finite number, so the layer's strength is "
            "unknown. Download or save the LoRA again."
        )
    return value


def _pair_rank(roles: dict[str, StoredTensor]) -> int | None:
    """The rank of a layer's `down` and `up`, or None if they make no plain pair."""
    down, up = roles.get("down"), roles.get("up")
    if not (down and up and min(len(down.shape), len(up.shape)) >= 2):
        return None
    # A Tucker core may join two ranks, and packed values are fewer than their shape says.
    excused = "Tucker" in roles or is_low_bit(down) or is_low_bit(up)
    if down.shape[0] != up.shape[1] and not excused:
        raise StudioError(
            f"{down.path}: {down.name} is {format_shape(down.shape)} (rank x inputs), but "
            f"{up.name} is {format_shape(up.shape)} (outputs x rank), so their ranks differ. "
            "Download or save the LoRA again."
        )
    if not (down.size and up.size):
        return None
    rank = down.shape[0]
    if rank > MAX_RANK:
        raise StudioError(
            f"{down.path}: {down.name} has rank {rank:,}, and the limit is {MAX_RANK:,}. "
            "Resize the LoRA first."
        )
    return rank if up.shape[1] == rank == math.prod(up.shape[1:]) else None


def _lycoris_rank(tensors: list[StoredTensor]) -> int | None:
    """What a LoHa or LoKr layer's alpha is divided by. A LoKr with no split factor takes none."""
    factors = {tensor.name.rpartition(".")[2]: tensor for tensor in tensors if tensor.shape}
    return next((factors[name].shape[0] for name in _RANK_FACTORS if name in factors), None)


def _why_whole(
    found: list[tuple[str, StoredTensor]], has_delta: bool, takes: Collection[str]
) -> str | None:
    roles = {role for role, _ in found}
    for kind in COMPANIONS:
        if kind in roles and kind not in takes:
            return f"{kind} layer"
    if not has_delta and roles & {"down", "up", "DoRA"}:
        return INCOMPLETE
    weights = [tensor for role, tensor in found if role not in {"alpha", "scale"}]
    if any(map(is_low_bit, weights)):
        return "low-bit layer"
    return None if all(t.dtype in STORAGE and t.size for t in weights) else "integer or empty layer"


def _scale(
    root: Root, roles: dict[str, StoredTensor], rank: int, scales: FileScales, reader: Reader
) -> float:
    if "scale" in roles:
        return _read_number(reader, roles["scale"])
    if "alpha" in roles:
        return _read_number(reader, roles["alpha"]) / rank
    return scales.scale(root, rank)


def _by_role(found: list[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    roles: dict[str, StoredTensor] = {}
    for role, tensor in found:
        first = roles.setdefault(role, tensor)
        if first is not tensor and role not in COMPANIONS:
            raise given_twice(first, tensor)
    return roles


def _entry(
    root: Root,
    found: list[tuple[str, StoredTensor]],
    scales: FileScales,
    reader: Reader,
    takes: Collection[str],
) -> Entry:
    roles = _by_role(found)
    rank = _pair_rank(roles)
    kind = next((kind for kind in LYCORIS if kind in roles), None)
    entry = Entry(root, [t for _, t in found], whole=_why_whole(found, bool(rank or kind), takes))
    delta = read_lycoris(kind, roles, entry.tensors) if kind and not entry.whole else None
    if delta and kind == "Tucker":
        rank = roles["down"].shape[0]
    elif delta or (rank is None and "alpha" not in roles):
        rank = _lycoris_rank(entry.tensors) or (scales.stated_rank if delta else None)
    scale = _scale(root, roles, rank, scales, reader) if rank else 1.0
    if entry.whole:
        if rank and scale != 1 and "alpha" not in roles:
            entry.alpha = scale * rank
        return entry
    if delta or rank:
        delta = delta or Patch.of(roles["up"], roles["down"])
        entry.patches["pair"] = replace(delta, scale=scale, magnitude=roles.get("DoRA"))
    if "diff" in roles:
        entry.patches["diff"] = Patch.of(roles["diff"])
    if "diff_b" in roles and "up_bias" in roles:
        raise given_twice(roles["diff_b"], roles["up_bias"])
    if "diff_b" in roles:
        entry.patches["diff_b"] = Patch.of(roles["diff_b"])
    if "up_bias" in roles:
        entry.patches["diff_b"] = Patch.of(roles["up_bias"], scale=scale)
    return entry


def given_twice(first: StoredTensor, second: StoredTensor) -> StudioError:
    return StudioError(
        f"{first.path}: {first.name} and {second.name} describe the same layer, so its change is "
        "ambiguous. Save the LoRA with one set of names."
    )


def refuse_stray(tensor: StoredTensor, family: Family | None, remedy: str) -> None:
    """Refuse a tensor that is in no layer, unless it is known to be no change to a weight."""
    known = [_BUNDLED_EMBEDDING, *(family.extras if family else ())]
    if not any(re.search(pattern, tensor.name) for pattern in known):
        raise StudioError(
            f"{tensor.path}: {tensor.name} has no suffix of a known kind of LoRA layer, so its "
            f"effect on the model is unknown. {remedy}."
        )


def read_adapter(model: Model, takes: Collection[str] = ()) -> Adapter:
    """Group a LoRA's tensors by layer, and find each layer's scale. Only alphas are read.

    The kinds of layer in `takes` become patches too, and the others are kept whole."""
    layers: dict[str, list[tuple[str, StoredTensor]]] = {}
    strays = []
    for name, tensor in model.tensors.items():
        parts = split_key(name)
        if parts:
            layers.setdefault(parts[0], []).append((parts[1], tensor))
        else:
            strays.append(tensor)
    entries, scales = [], read_scales(model)
    with closing(Reader({})) as reader:
        reader.expect(r for t in model.tensors.values() if t.size == 1 for r in t.ranges())
        for root, found in layers.items():
            # On their own these are ordinary weights: a norm's scale, a vocoder's alpha.
            if all(role in {"alpha", "scale"} for role, _ in found):
                strays += [tensor for _, tensor in found]
            else:
                entries.append(_entry(parse_root(root), found, scales, reader, takes))
    return Adapter(model, entries, strays, scales)


def require_layers(adapter: Adapter) -> None:
    """Refuse a file in a format whose layers cannot be told, or whose scale is unknown."""
    adapter.scales.require_known()
    if adapter.entries:
        return
    names = adapter.model.tensors
    known = (cause for mark, cause in _FOREIGN.items() if any(mark in name for name in names))
    cause = next(known, f"has keys like {next(iter(names))}")
    raise StudioError(
        f"{adapter.model.path}: no layers recognised: it {cause}. "
        "Convert it to kohya, ComfyUI, diffusers or PEFT names."
    )
