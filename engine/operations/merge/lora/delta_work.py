"""Making one piece of a merge of deltas."""

from collections.abc import Sequence

import numpy as np

from engine.execution.workspace import Workspace
from engine.methods.protocol import LayerDeltas
from engine.methods.statistics import LayerStatistics, RowStatistics
from engine.numerics.arrays import F32, Doubles, Floats
from engine.numerics.conversion import spare_f16
from engine.numerics.deltas import Delta, Factored, rank_spans, tiles
from engine.numerics.truncation import truncate_matrix
from engine.operations.deltas import read_delta
from engine.operations.merge.lora.pieces import DeltaPiece


def _side_by_side(
    piece: DeltaPiece, pairs: Sequence[Factored], weights: Doubles, space: Workspace
) -> Factored:
    outputs, inputs = pairs[0].shape
    down = space.buffer(("down", piece.part), (piece.rank, inputs), F32)
    up = space.buffer(("up", piece.part), (outputs, piece.rank), F32)
    for pair, column, span in zip(
        pairs, weights.astype(F32).T, rank_spans(piece.ranks), strict=True
    ):
        if (column != 1).any():
            pair.up[:] *= column[:, None]
        if piece.dtype == "F16":
            spare_f16(pair.down, pair.up)
        down[span], up[:, span] = pair.down, pair.up
    return Factored(up, down)


def _expanded(deltas: Sequence[Delta], weights: Doubles) -> Floats:
    result, shares = np.zeros(deltas[0].shape, F32), weights.astype(F32)
    for span in tiles(deltas[0].shape):
        for i, delta in enumerate(deltas):
            result[span] += shares[span, i, None] * delta.rows(span)
    return result


def combine_deltas(piece: DeltaPiece, space: Workspace) -> tuple[Factored, LayerStatistics]:
    """Read the inputs' deltas, have the method combine them, and make the factors to write."""
    patches = [patch for patch in piece.patches.values() if patch]
    signs = np.sign(piece.strengths).tolist()
    layer = LayerDeltas(
        deltas=[read_delta(patch, space, i, signs[i]) for i, patch in enumerate(patches)],
        strengths=np.abs(piece.strengths),
        weights=np.array(piece.weights),
        is_vector=piece.anchor.is_vector,
        backend=space.backend,
        gram=space.processor.gram,
    )
    combined = piece.method.combine(layer)
    layer_stats = LayerStatistics([combined.row_stats])
    if piece.rank:
        layer_stats.factor_stats.insert(0, RowStatistics(len(patches)))  # of `down`
    if combined.products is not None:
        # Fidelity is of the deltas as the files have them, whatever their sign here.
        flips = np.array([*signs, 1])
        layer_stats.products = combined.products * flips * flips[:, None]
    if piece.keeps_factors:
        pairs = [term for term in combined.terms if isinstance(term, Factored)]
        return _side_by_side(piece, pairs, combined.row_weights, space), layer_stats
    result = _expanded(combined.terms, combined.row_weights)
    if not piece.rank:
        return Factored(result, result[:0]), layer_stats
    cut = truncate_matrix(result, piece.rank)
    layer_stats.energy = cut.kept, cut.total
    return Factored(cut.up, np.ascontiguousarray(cut.down)), layer_stats
