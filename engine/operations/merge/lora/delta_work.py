"""Making one piece of a `delta` or `stack` merge."""

from collections.abc import Sequence

import numpy as np

from engine.execution.workspace import Workspace
from engine.methods.cwb.components import Pair
from engine.methods.cwb.delta_rows import weigh_changes
from engine.methods.cwb.findings import PairFindings
from engine.methods.cwb.tally import Tally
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


def make_change(piece: Piece, space: Workspace) -> tuple[Pair, PairFindings]:
    """A strength's sign goes into its change. Its size is a prior, or in a stack a factor."""
    patches, sizes = [patch for patch in piece.patches.values() if patch], np.abs(piece.strengths)
    signs, (outputs, _) = np.sign(piece.strengths).tolist(), piece.anchor.shape
    changes = [
        read_delta(p, space, i, sign)
        for i, (p, sign) in enumerate(zip(patches, signs, strict=True))
    ]
    findings, tally = PairFindings(), Tally(len(changes))
    if piece.blender and len(piece.anchor.up.shape) < 2:
        values, result = [c.rows(slice(None)) for c in changes], np.empty((outputs, 1), F32)
        findings.tallies = [piece.blender.blend_values(space.backend, values, result)]
        return (result[:0], result.T * F32.type(sizes.max())), findings
    weights = np.tile(sizes, (outputs, 1))
    if piece.blender:
        shares, tally, products = weigh_changes(
            changes, piece.blender, space.backend, space.processor.gram
        )
        # Fidelity is of the changes as the files have them, whatever their sign here.
        scales, weights = np.array([*signs, sizes.max()]), shares * sizes.max()
        findings.products = products * scales * scales[:, None]
    findings.tallies = [Tally(len(changes)), tally] if piece.rank else [tally]
    if piece.keeps_factors:
        pairs = [change for change in changes if isinstance(change, Factored)]
        return _side_by_side(piece, pairs, weights, space), findings
    result = _expanded(changes, weights)
    if not piece.rank:
        return (result[:0], result.T), findings
    cut = truncate_matrix(result, piece.rank)
    findings.energy = cut.kept, cut.total
    return (np.ascontiguousarray(cut.down), cut.up.T), findings
