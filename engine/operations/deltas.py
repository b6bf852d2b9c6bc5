"""Reading a patch as the delta that it stands for."""

import math
from collections.abc import Hashable
from functools import reduce

import numpy as np

from engine.errors import StudioError
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor
from engine.lora.patches import Construction, Patch
from engine.numerics.arrays import F32, Floats
from engine.numerics.conversion import widen
from engine.numerics.deltas import Computed, Delta, Factored, Span


def read_matrix(tensor: StoredTensor, space: Workspace, slot: Hashable, scale: float = 1) -> Floats:
    """Read a finite tensor as an FP32 matrix, which is good until `slot` is used again."""
    shape = (*tensor.shape, 1)[0], math.prod(tensor.shape[1:])
    matrix = space.buffer(slot, shape, F32)
    if not widen(space.load("stored", tensor, 0, shape), matrix, scale):
        raise StudioError(
            f"{tensor.path}: {tensor.name} holds NaN or infinity, which would spread to the whole "
            "layer. Choose an earlier save of the LoRA, or set the strength to 0."
        )
    return matrix


def _tucker(
    construction: Construction, core: StoredTensor, pair: Factored, space: Workspace
) -> Factored:
    inner = read_matrix(core, space, "core").reshape(*core.shape[:2], -1)
    down = (pair.down.T @ inner).reshape(len(inner), -1)
    return Factored(np.ascontiguousarray(pair.up.T) if construction.turned else pair.up, down)


def _kronecker(first: Delta, second: Delta) -> Computed:
    outer, inner = (half.rows(slice(None)) for half in (first, second))
    places = np.arange(len(outer) * len(inner))

    def rows(span: Span) -> Floats:
        blocks, within = np.divmod(places[span], len(inner))
        return (outer[blocks, :, None] * inner[within, None, :]).reshape(len(blocks), -1)

    return Computed((len(places), outer.shape[1] * inner.shape[1]), rows)


def _whole(patch: Patch, space: Workspace, slot: Hashable, scale: float) -> Delta:
    construction = patch.construction
    if construction is None:
        up = read_matrix(patch.up, space, (slot, "up"), scale)
        if patch.down is None:
            return Computed((len(up), up.shape[1]), lambda span: up[span].copy())
        return Factored(up, read_matrix(patch.down, space, (slot, "down")))
    # A sum is scaled in every term, and a product in its first.
    terms = [
        read_delta(term, space, (slot, i), scale if i == 0 or construction.kind == "sum" else 1)
        for i, term in enumerate(construction.terms)
    ]
    if construction.core and isinstance(terms[0], Factored):
        return _tucker(construction, construction.core, terms[0], space)
    if len(terms) == 1:
        return terms[0]
    if construction.kind == "LoKr":
        return _kronecker(*terms)
    join = np.add if construction.kind == "sum" else np.multiply
    return Computed(terms[0].shape, lambda span: reduce(join, (term.rows(span) for term in terms)))


def read_delta(patch: Patch, space: Workspace, slot: Hashable, strength: float = 1) -> Delta:
    """Read a patch's rows, times its scale and `strength`. Good until `slot` is used again."""
    whole = _whole(patch, space, slot, strength * patch.scale)
    if patch.rows == ((0, whole.shape[0]),):
        return whole
    taken = np.concatenate([np.arange(*run) for run in patch.rows])
    if isinstance(whole, Factored):
        return Factored(whole.up[taken], whole.down)
    return Computed(patch.shape, lambda span: whole.rows(taken[span]))
