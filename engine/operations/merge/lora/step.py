"""The step for one LoRA layer: make its pieces, put them together, and write the outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.execution.plan import Unit
from engine.execution.workspace import Workspace, overflow_error
from engine.files.header import StoredTensor
from engine.methods.statistics import Energy, LayerStatistics
from engine.numerics.arrays import F32
from engine.numerics.deltas import Factored
from engine.numerics.rows import SavedDtypeOverflowError
from engine.numerics.truncation import pair_energies, rank_for, truncate_pair
from engine.operations.lora_files import OutputLayer
from engine.operations.merge.dense.step import refuse_unusable
from engine.operations.merge.lora.pieces import Assembly, ComponentPiece, Piece


def _make(piece: Piece, space: Workspace) -> tuple[Factored, LayerStatistics]:
    """A direct delta is returned as `up`, with a `down` of no rows."""
    # Imported here, so that planning needs no Numba.
    from engine.operations.merge.lora.component_work import blend_components
    from engine.operations.merge.lora.delta_work import combine_deltas

    if isinstance(piece, ComponentPiece):
        return blend_components(piece, space)
    return combine_deltas(piece, space)


def _assemble(assembly: Assembly, made: Mapping[Piece, Factored]) -> Factored:
    pieces = assembly.pieces
    if len(assembly.blocks) == 1 and len(made[pieces[0]].up) == assembly.outputs:
        return made[pieces[0]]
    # Direct deltas share their columns, while each pair has components of its own.
    up = np.zeros((assembly.outputs, assembly.rank or pieces[0].anchor.shape[1]), F32, order="F")
    for block in assembly.blocks:
        left = sum(piece.rank for piece in pieces[: pieces.index(block.piece)])
        rows = made[block.piece].up[slice(*block.rows)]
        up[block.start : block.start + len(rows), left : left + rows.shape[1]] = rows
    return Factored(up, np.concatenate([made[piece].down for piece in pieces]))


@dataclass(slots=True)
class LoraLayer:
    """A `Step` of one unit, because alignment needs all of a layer's components at once."""

    pieces: Sequence[Piece]
    outputs: Mapping[OutputLayer, Assembly]
    strict: bool  # whether rows that are not finite are refused
    energies: list[Energy] = field(default_factory=list)  # of its cuts to a lower rank

    @property
    def reads(self) -> Iterator[StoredTensor]:
        for piece in self.pieces:
            for patch in filter(None, piece.patches.values()):
                yield from patch.tensors

    @property
    def name(self) -> str:
        return next(iter(self.outputs)).root

    @property
    def working_bytes(self) -> int:
        return max(piece.working_bytes for piece in self.pieces)

    def units(self, _: int) -> Iterator[Unit]:
        yield self._run

    def ranks_keeping(self, share: float, space: Workspace) -> dict[str, int]:
        """By root, the lowest rank that keeps a share of each pair's energy. Copies have none."""
        if not any(piece.rank and piece.decision.action == "blended" for piece in self.pieces):
            return {}
        ranks = {}
        try:
            made = {piece: _make(piece, space)[0] for piece in self.pieces}
            for output, assembly in self.outputs.items():
                pair = _assemble(assembly, made)
                energies = pair_energies(pair.up, pair.down)
                ranks[output.root] = min(rank_for(energies, share * energies.sum()), *pair.shape)
        except SavedDtypeOverflowError:
            raise overflow_error(next(iter(self.outputs)).up) from None
        return ranks

    def _run(self, space: Workspace) -> None:
        made, measured = {}, {}
        try:
            for piece in self.pieces:
                made[piece], measured[piece] = _make(piece, space)
            cuts = self._write(made, space)
        except SavedDtypeOverflowError:
            raise overflow_error(next(iter(self.outputs)).up) from None
        self.energies = [stats.energy for stats in measured.values() if stats.energy]
        if cuts:
            # What a piece's own cut lost is missing from the totals of the outputs' cuts.
            self.energies = cuts + [(0, total - kept) for kept, total in self.energies]
        for piece, stats in measured.items():
            piece.layer_stats = stats
            if self.strict:
                for row_stats, factor in zip(
                    stats.factor_stats[::-1], ("up", "down"), strict=False
                ):
                    tensors = [getattr(patch, factor, None) for patch in piece.patches.values()]
                    refuse_unusable(row_stats, tensors)

    def _write(self, made: Mapping[Piece, Factored], space: Workspace) -> list[Energy]:
        """Returns the energies of the outputs that were cut to a lower rank."""
        energies = []
        for output, assembly in self.outputs.items():
            pair = _assemble(assembly, made)
            if output.rank < assembly.rank:
                cut = truncate_pair(pair.up, pair.down, output.rank)
                pair = Factored(cut.up, cut.down)
                energies.append((cut.kept, cut.total))
            output.write(space, pair.up, pair.down)
        return energies
