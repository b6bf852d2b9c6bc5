"""The step for one LoRA layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from engine.execution.plan import Unit
from engine.methods.statistics import Energy
from engine.operations.merge.lora.pieces import Output, Piece


def _working_bytes(piece: Piece) -> int:
    """About what a thread holds: the inputs as float32, as much again lined up, their Grams."""
    rank, shape = sum(piece.ranks), piece.anchor.shape
    if piece.keeps_factors:
        return (12 if piece.strengths else 8) * rank * (sum(shape) + 2 * rank)
    return 4 * (2 if piece.rank else len(piece.patches) + 2) * shape[0] * shape[1]


@dataclass(frozen=True, slots=True)
class LoraLayer:
    """A `Step` of one unit, because alignment needs all of a layer's components at once."""

    pieces: Sequence[Piece]
    outputs: Sequence[Output]
    strict: bool
    energies: list[Energy] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.outputs[0].root

    @property
    def working_bytes(self) -> int:
        return max(map(_working_bytes, self.pieces))

    def units(self, _: int) -> Iterator[Unit]:
        # Imported here, so that planning needs no Numba.
        from engine.operations.merge.lora.work import run_layer

        yield partial(run_layer, self)
