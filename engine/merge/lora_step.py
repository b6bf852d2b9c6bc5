"""The step for one LoRA layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from engine.cwb.grid import SweepGrid
from engine.merge.lora_pieces import Output, Piece
from engine.merge.plan import Unit


@dataclass(frozen=True, slots=True)
class LoraLayer:
    """A `Step` of one unit, because alignment needs all of a layer's components at once."""

    pieces: Sequence[Piece]
    outputs: Sequence[Output]
    strict: bool
    grid: SweepGrid | None

    @property
    def name(self) -> str:
        return self.outputs[0].root

    @property
    def working_bytes(self) -> int:
        """About what a thread holds: the inputs as float32, as much again lined up, their Grams."""
        sizes = (
            (sum(piece.ranks), piece.anchor.shape, len(piece.patches)) for piece in self.pieces
        )
        return max(
            8 * rank * (sum(shape) + 2 * rank) if rank else 4 * (count + 2) * shape[0] * shape[1]
            for rank, shape, count in sizes
        )

    def units(self, _: int) -> Iterator[Unit]:
        # Imported here, so that planning needs no Numba.
        from engine.merge.lora_work import run_layer

        yield partial(run_layer, self)
