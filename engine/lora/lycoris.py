"""Tucker, LoHa and LoKr layers as patches, with their shapes checked."""

import math
from collections.abc import Mapping

from engine.errors import StudioError
from engine.files.header import StoredTensor
from engine.lora.patches import DEFAULT_RANK, Construction, Patch
from engine.units import format_shape

Parts = Mapping[str, StoredTensor]  # by the last part of their names, such as hada_w1_a


class _MisfitError(Exception):
    """A part is missing, or its shape does not fit the others'."""


def _require(fits: object) -> None:
    if not fits:
        raise _MisfitError


def _product(
    up: StoredTensor | None, down: StoredTensor | None, core: StoredTensor | None, *, turned: bool
) -> Patch:
    if not (up and down and all(t.size and len(t.shape) >= 2 for t in (up, down, core or up))):
        raise _MisfitError
    if core is None:
        _require(up.size == up.shape[0] * down.shape[0] == up.shape[0] * up.shape[1])
        return Patch.of(up, down)
    outputs, rank = up.shape[1::-1] if turned else up.shape[:2]
    _require(core.shape[:2] == (rank, down.shape[0]) and up.size == outputs * rank)
    _require(down.size == math.prod(down.shape[:2]))
    construction = Construction("Tucker", (Patch.of(up, down),), core, turned)
    return Patch.made_by(construction, (outputs, down.shape[1], *core.shape[2:]), rank)


def _half(parts: Parts, kind: str, number: int) -> Patch:
    name = f"{kind}_w{number}"
    whole = parts.get(name)
    if whole:
        _require(whole.size and len(whole.shape) >= 2)
        return Patch.of(whole)
    core = parts.get(f"{kind}_t{number}")
    return _product(parts.get(f"{name}_a"), parts.get(f"{name}_b"), core, turned=True)


def _joined(parts: Parts, kind: str) -> Patch:
    first, second = (_half(parts, "hada" if kind == "LoHa" else "lokr", n) for n in (1, 2))
    if kind == "LoHa":
        _require(first.shape == second.shape)
        shape = first.weight_shape
    else:
        _require(first.shape[1] == first.weight_shape[1])
        outputs, inputs, *kernel = second.weight_shape
        shape = (first.shape[0] * outputs, first.shape[1] * inputs, *kernel)
    construction = Construction("LoHa" if kind == "LoHa" else "LoKr", (first, second))
    exact = math.prod(min(half.rank or DEFAULT_RANK, *half.shape) for half in (first, second))
    return Patch.made_by(construction, shape, min(exact, DEFAULT_RANK))


def read_lycoris(kind: str, roles: Parts, tensors: list[StoredTensor]) -> Patch:
    """The patch for a layer of this kind, at scale 1."""
    try:
        if kind == "Tucker":
            return _product(roles.get("up"), roles.get("down"), roles[kind], turned=False)
        return _joined({tensor.name.rpartition(".")[2]: tensor for tensor in tensors}, kind)
    except _MisfitError:
        shapes = ", ".join(f"{t.name} is {format_shape(t.shape)}" for t in tensors if t.shape)
        raise StudioError(
            f"{tensors[0].path}: a {kind} layer lacks a part, or its parts do not fit each other "
            f"({shapes}). Download or save it again."
        ) from None
