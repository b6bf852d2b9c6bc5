"""Inpainting and edit models, whose first convolution has channels for a mask or a picture."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Unit
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor, TensorSpec
from engine.numerics.arrays import Stored, decode
from engine.operations.inputs import Input
from engine.operations.merge.dense.step import MergeTensor

_FIRST_CONVOLUTIONS = ("input_blocks.0.0.weight", "conv_in.weight")
_LATENT_CHANNELS, _WIDER = 4, (8, 9)


def shared_shape(name: str, tensors: Mapping[Input, StoredTensor]) -> tuple[int, ...] | None:
    """The shape of the latent's channels, if this is a first convolution of several widths."""
    if not name.endswith(_FIRST_CONVOLUTIONS):
        return None
    (first, anchor), shapes = next(iter(tensors.items())), {t.shape for t in tensors.values()}
    if len(anchor.shape) != 4 or len(shapes) == 1:
        return None
    outputs, channels, *kernel = anchor.shape
    if not shapes <= {(outputs, count, *kernel) for count in (_LATENT_CHANNELS, *_WIDER)}:
        return None
    if channels == _LATENT_CHANNELS:
        wider = next(source for source, t in tensors.items() if t.shape != anchor.shape)
        raise StudioError(
            f"{wider.model.path}: is an inpainting or edit model ({name} has "
            f"{tensors[wider].shape[1]} channels), and {first.model.name} is not. Swap them, so "
            "that it is Model A and keeps its extra channels, or --exclude that tensor."
        )
    return outputs, _LATENT_CHANNELS, *kernel


@dataclass(slots=True)
class MergeFirstConvolution(MergeTensor):
    """`out` has the latent's channels, which are merged. The rest of `whole` is from `widest`."""

    widest: StoredTensor
    whole: TensorSpec

    @property
    def reads(self) -> list[StoredTensor]:
        merged = [source for source in self.sources if isinstance(source, StoredTensor)]
        return merged if self.widest in merged else [*merged, self.widest]

    def units(self, _: int) -> Iterator[Unit]:
        return MergeTensor.units(self, 16 * self.whole.size)  # all of it in one tile

    def read(
        self, space: Workspace, slot: int, source: StoredTensor, first: int, shape: tuple[int, ...]
    ) -> Stored:
        columns = math.prod(source.shape[1:])
        rows = space.load(slot, source, first // shape[1] * columns, (shape[0], columns))
        return np.ascontiguousarray(rows[:, : shape[1]])

    def write(self, space: Workspace, first: int, result: Stored) -> None:
        shape = len(result), math.prod(self.whole.shape[1:])
        start = first // result.shape[1] * shape[1]
        rows = decode(space.load("widest", self.widest, start, shape))
        rows[:, : result.shape[1]] = decode(result)
        space.store(self.whole, start, rows)
