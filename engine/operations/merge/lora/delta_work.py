"""Making one piece of a merge of weight changes."""

from collections.abc import Sequence

import numpy as np

from engine.execution.workspace import Workspace
from engine.methods.cwb.components import Pair
from engine.methods.protocol import DeltaMethod, LayerDeltas
from engine.methods.statistics import LayerStatistics, RowStatistics
from engine.numerics.arrays import F32, Doubles, Floats
from engine.numerics.conversion import spare_f16
from engine.numerics.deltas import Delta, Factored, tiles
from engine.numerics.truncation import truncate_matrix
from engine.operations.deltas import read_delta
from engine.operations.merge.lora.pieces import Piece


def _side_by_side(
    piece: Piece, pairs: Sequence[Factored], weights: Doubles, space: Workspace
) -> Pair:
    outputs, inputs = pairs[0].shape
    down = space.buffer(("down", piece.part), (piece.rank, inputs), F32)
    up, start = space.buffer(("up", piece.part), (outputs, piece.rank), F32), 0
    for pair, column in zip(pairs, weights.astype(F32).T, strict=True):
        span, start = slice(start, start + len(pair.down)), start + len(pair.down)
        if (column != 1).any():
            pair.up[:] *= column[:, None]
        if piece.dtype == "F16":
            spare_f16(pair.down, pair.up)
        down[span], up[:, span] = pair.down, pair.up
    return down, up.T


def _expanded(changes: Sequence[Delta], weights: Doubles) -> Floats:
    result, shares = np.zeros(changes[0].shape, F32), weights.astype(F32)
    for span in tiles(changes[0].shape):
        for i, change in enumerate(changes):
            result[span] += shares[span, i, None] * change.rows(span)
    return result


def make_delta(piece: Piece, method: DeltaMethod, space: Workspace) -> tuple[Pair, LayerStatistics]:
    """Read the inputs' deltas, have the method combine them, and give the result its form."""
    patches = [patch for patch in piece.patches.values() if patch]
    signs = np.sign(piece.strengths).tolist()
    layer = LayerDeltas(
        deltas=[read_delta(patch, space, i, signs[i]) for i, patch in enumerate(patches)],
        strengths=np.abs(piece.strengths),
        weights=np.array([source.prior for source in piece.patches]) / piece.largest_prior,
        is_vector=len(piece.anchor.up.shape) < 2,
        backend=space.backend,
        gram=space.processor.gram,
    )
    combined, layer_stats = method.combine(layer), LayerStatistics()
    layer_stats.factor_stats = (
        [RowStatistics(len(patches)), combined.row_stats] if piece.rank else [combined.row_stats]
    )
    if combined.products is not None:
        # Fidelity is of the changes as the files have them, whatever their sign here.
        flips = np.array([*signs, 1])
        layer_stats.products = combined.products * flips * flips[:, None]
    if piece.keeps_factors:
        pairs = [term for term in combined.terms if isinstance(term, Factored)]
        return _side_by_side(piece, pairs, combined.row_weights, space), layer_stats
    result = _expanded(combined.terms, combined.row_weights)
    if not piece.rank:
        return (result[:0], result.T), layer_stats
    cut = truncate_matrix(result, piece.rank)
    layer_stats.energy = cut.kept, cut.total
    return (np.ascontiguousarray(cut.down), cut.up.T), layer_stats
