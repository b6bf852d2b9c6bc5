"""Reading, blending and writing one LoRA layer. A factor is held with a component in each row."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from engine.execution.workspace import Workspace, overflow_error
from engine.files.header import TensorSpec
from engine.lora.patches import Patch
from engine.methods.cwb.components import ComponentBlender, Pair, Stack, keep_first_input
from engine.methods.cwb.sweep import Sweep
from engine.methods.statistics import Energy, LayerStatistics
from engine.numerics.arrays import F32, STORAGE, Floats, Stored
from engine.numerics.conversion import narrow, spare_f16, transpose, widen
from engine.numerics.rows import SavedDtypeOverflowError
from engine.numerics.truncation import truncate_pair
from engine.operations.merge.decisions import EXCLUDED
from engine.operations.merge.dense.step import refuse_unusable
from engine.operations.merge.lora.delta_work import make_delta
from engine.operations.merge.lora.pieces import Form, Output, Piece
from engine.operations.merge.lora.step import LoraLayer

_make_sweep = lru_cache(maxsize=1)(Sweep)


def _load_up(patch: Patch, space: Workspace) -> Stored:
    width = math.prod(patch.up.shape[1:])
    runs = [
        space.load(("run", i), patch.up, start * width, (stop - start, width))
        for i, (start, stop) in enumerate(patch.rows)
    ]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _load_stack(piece: Piece, space: Workspace) -> Stack:
    (outputs, inputs), ranks = piece.anchor.shape, piece.ranks
    downs = space.buffer("downs", (sum(ranks), inputs), F32)
    ups, start = space.buffer("ups", (sum(ranks), outputs), F32), 0
    for patch in piece.patches.values():
        if patch and patch.down:
            span, start = slice(start, start + patch.rank), start + patch.rank
            widen(space.load("stored", patch.down, 0, (patch.rank, inputs)), downs[span])
            up = _load_up(patch, space)
            transpose(up, turned := space.buffer("turned", (patch.rank, outputs), up.dtype))
            widen(turned, ups[span], patch.scale)
    return Stack.of((downs, ups), ranks, space.processor.gram)


def _make_pair(piece: Piece, space: Workspace) -> tuple[Pair, LayerStatistics]:
    stack, (outputs, inputs) = _load_stack(piece, space), piece.anchor.shape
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
    return (down, up), layer_stats


def _make_direct(piece: Piece, space: Workspace) -> tuple[Pair, LayerStatistics]:
    """A direct change has no `down`. It is returned transposed, as an `up` is."""
    shape, values = piece.anchor.shape, []
    for source in piece.decision.sources:
        values.append(np.zeros(shape, F32))
        if patch := piece.patches[source]:
            widen(_load_up(patch, space), values[-1], patch.scale)
    result, layer_stats = values[0], LayerStatistics()
    if piece.blender:
        result = np.empty(shape, F32)
        if len(piece.anchor.up.shape) < 2:
            layer_stats.factor_stats = [piece.blender.blend_values(space.backend, values, result)]
        else:
            kept = piece.blender.count_prefix(values)
            layer_stats.factor_stats = [
                piece.blender.blend_after(space.backend(values, result), kept, shape[0])
            ]
    return (result[:0], result.T), layer_stats


def _assemble(form: Form, made: Mapping[Piece, Pair]) -> Pair:
    pieces, first = form.pieces, form.cuts[0]
    if len(form.cuts) == 1 and made[first.piece][1].shape[1] == form.outputs:
        return made[first.piece]
    # Direct changes share their columns, while each pair has components of its own.
    height = form.rank or first.piece.anchor.shape[1]
    up = np.zeros((height, form.outputs), F32)
    for cut in form.cuts:
        top = sum(piece.rank for piece in pieces[: pieces.index(cut.piece)])
        block = made[cut.piece][1][:, slice(*cut.rows)]
        up[top : top + len(block), cut.start : cut.start + block.shape[1]] = block
    return np.concatenate([made[piece][0] for piece in pieces]), up


def _store(spec: TensorSpec, values: Floats, space: Workspace, *, turn: bool) -> None:
    if turn and not values.flags.c_contiguous:
        values, turn = np.ascontiguousarray(values.T), False
    stored = space.buffer("stored", values.shape, STORAGE[spec.dtype])
    narrow(values, stored)
    if turn:
        transpose(stored, stored := space.buffer("turned", values.shape[::-1], stored.dtype))
    space.write(spec.name, 0, stored)


def _write(outputs: Sequence[Output], made: Mapping[Piece, Pair], space: Workspace) -> list[Energy]:
    """Returns the energies of those that were cut to a lower rank."""
    energies = []
    for output in outputs:
        down, up = _assemble(output.form, made)
        if output.rank < output.form.rank:
            cut = truncate_pair(up.T, down, output.rank)
            down, up = cut.down, cut.up.T
            energies.append((cut.kept, cut.total))
        if output.down:
            _store(output.down, down, space, turn=False)
        _store(output.up, up if output.gain == 1 else up * output.gain, space, turn=True)
    return energies


def _make(piece: Piece, space: Workspace) -> tuple[Pair, LayerStatistics]:
    if piece.method:
        return make_delta(piece, piece.method, space)
    (down, up), layer_stats = _make_pair(piece, space) if piece.rank else _make_direct(piece, space)
    presence = max(source.presence for source in piece.decision.sources)
    if presence < 1 and piece.decision.reason != EXCLUDED:  # only faint inputs have this layer
        up *= presence
        if layer_stats.products is not None:
            layer_stats.products[-1] *= presence
            layer_stats.products[:, -1] *= presence
    return (down, up), layer_stats


def run_layer(layer: LoraLayer, space: Workspace) -> None:
    made, layer_stats = {}, {}
    try:
        for piece in layer.pieces:
            made[piece], layer_stats[piece] = _make(piece, space)
        cuts = _write(layer.outputs, made, space)
    except SavedDtypeOverflowError:
        raise overflow_error(layer.outputs[0].up) from None
    if earlier := [found.energy for found in layer_stats.values() if found.energy]:
        # What expanding lost is missing from the totals of a later cut.
        cuts = [*cuts, *((0, total - kept) for kept, total in earlier)] if cuts else earlier
    layer.energies[:] = cuts
    for piece, found in layer_stats.items():
        if layer.strict:
            for row_stats, factor in zip(
                reversed(found.factor_stats), ("up", "down"), strict=False
            ):
                refuse_unusable(
                    row_stats, [getattr(p, factor, None) for p in piece.patches.values()]
                )
        piece.layer_stats = found
