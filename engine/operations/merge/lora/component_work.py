"""Making one piece of a `components` merge. A factor is held with a component in each row."""

import math
from functools import lru_cache

import numpy as np

from engine.execution.workspace import Workspace
from engine.lora.patches import Patch
from engine.methods.cwb.components import ComponentBlender, Stack, keep_first_input
from engine.methods.cwb.sweep import Sweep
from engine.methods.statistics import LayerStatistics
from engine.numerics.arrays import F32, Stored
from engine.numerics.conversion import spare_f16, transpose, widen
from engine.numerics.deltas import Factored, rank_spans, scale_result
from engine.operations.merge.lora.pieces import ComponentPiece

_make_sweep = lru_cache(maxsize=1)(Sweep)


def _load_up(patch: Patch, space: Workspace) -> Stored:
    width = math.prod(patch.up.shape[1:])
    runs = [
        space.load(("run", i), patch.up, start * width, (stop - start, width))
        for i, (start, stop) in enumerate(patch.rows)
    ]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _load_stack(piece: ComponentPiece, space: Workspace) -> Stack:
    outputs, inputs = piece.anchor.shape
    downs = space.buffer("downs", (sum(piece.ranks), inputs), F32)
    ups = space.buffer("ups", (sum(piece.ranks), outputs), F32)
    for patch, span in zip(piece.patches.values(), rank_spans(piece.ranks), strict=True):
        if patch and patch.down:
            widen(space.load("stored", patch.down, 0, (patch.rank, inputs)), downs[span])
            up = _load_up(patch, space)
            turned = space.buffer("turned", (patch.rank, outputs), up.dtype)
            transpose(up, turned)
            widen(turned, ups[span], patch.scale)
    return Stack.of((downs, ups), piece.ranks, space.processor.gram)


def _blend_pair(piece: ComponentPiece, space: Workspace) -> tuple[Factored, LayerStatistics]:
    stack = _load_stack(piece, space)
    outputs, inputs = piece.anchor.shape
    down = space.buffer(("down", piece.part), (piece.rank, inputs), F32)
    up = space.buffer(("up", piece.part), (piece.rank, outputs), F32)
    if piece.blender:
        sweep = _make_sweep(piece.grid, piece.blender.settings) if piece.grid else None
        blender = ComponentBlender(
            piece.blender, space.backend, lambda slot, shape: space.buffer(slot, shape, F32), sweep
        )
        layer_stats = blender.blend(stack, (down, up))
    else:
        layer_stats = keep_first_input(stack, (down, up))
    patches = [piece.patches[source] for source in piece.decision.sources]
    if piece.dtype == "F16" and any(p and (p.scale != 1 or p.up.dtype != "F16") for p in patches):
        spare_f16(down, up)
    return Factored(up.T, down), layer_stats


def _blend_direct(piece: ComponentPiece, space: Workspace) -> tuple[Factored, LayerStatistics]:
    values = []
    for source in piece.decision.sources:
        values.append(np.zeros(piece.anchor.shape, F32))
        patch = piece.patches[source]
        if patch:
            widen(_load_up(patch, space), values[-1], patch.scale)
    if piece.blender is None:
        return Factored(values[0], values[0][:0]), LayerStatistics()
    result = np.empty_like(values[0])
    if piece.anchor.is_vector:
        row_stats = piece.blender.blend_values(space.backend, values, result)
    else:
        prefixes = piece.blender.count_prefix(values)
        row_stats = piece.blender.blend_after(space.backend(values, result), prefixes, len(result))
    return Factored(result, result[:0]), LayerStatistics([row_stats])


def blend_components(piece: ComponentPiece, space: Workspace) -> tuple[Factored, LayerStatistics]:
    """Read and blend the inputs, and scale the result."""
    blend = _blend_pair if piece.rank else _blend_direct
    result, layer_stats = blend(piece, space)
    if piece.scale != 1:
        result.up[:] *= piece.scale
        if layer_stats.products is not None:
            scale_result(layer_stats.products, piece.scale)
    return result, layer_stats
