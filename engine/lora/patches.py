"""The delta of one weight, as a file describes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from engine.files.header import StoredTensor

# What a layer that has no factors of its own is given, unless a rank is asked for.
DEFAULT_RANK = 128


@dataclass(frozen=True, slots=True)
class Construction:
    """How a delta is built from others. `turned` says that a Tucker term's `up` is transposed."""

    kind: Literal["Tucker", "LoHa", "LoKr", "sum"]
    terms: tuple["Patch", ...]
    core: StoredTensor | None = None
    turned: bool = False


@dataclass(frozen=True, slots=True)
class Patch:
    """The delta `scale * up @ down` or, with no `down`, the direct delta `scale * up`.

    With a `construction`, `up` and `down` only give the shapes of the factors to write."""

    up: StoredTensor
    down: StoredTensor | None
    scale: float
    rows: tuple[tuple[int, int], ...]  # the (start, stop) runs of `up` that it takes, in order
    construction: Construction | None = None
    magnitude: StoredTensor | None = None  # DoRA's

    @classmethod
    def of(cls, up: StoredTensor, down: StoredTensor | None = None, scale: float = 1) -> "Patch":
        return cls(up, down, scale, ((0, up.shape[0] if up.shape else 1),))

    @classmethod
    def made_by(cls, construction: Construction, shape: Sequence[int], rank: int) -> "Patch":
        """For a weight of this shape. At rank 0 it is written as a direct change."""
        like, ones = construction.terms[0].up, [1] * (len(shape) - 2)
        up, down = replace(like, shape=tuple(shape)), None
        if rank:
            up = replace(like, shape=(shape[0], rank, *ones))
            down = replace(like, shape=(rank, *shape[1:]))
        return cls(up, down, 1, ((0, shape[0]),), construction)

    @property
    def rank(self) -> int:
        return self.down.shape[0] if self.down else 0

    @property
    def is_vector(self) -> bool:
        """Whether it is for a bias or a norm."""
        return len(self.up.shape) < 2

    @property
    def form(self) -> str:
        return "a pair" if self.down else "a direct change"

    @property
    def shape(self) -> tuple[int, int]:
        """Of the delta, flattened as loaders do: a 1x1 convolution equals a linear layer."""
        outputs = sum(stop - start for start, stop in self.rows)
        return outputs, math.prod((self.down or self.up).shape[1:])

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.shape[0], *(self.down or self.up).shape[1:]

    @property
    def has_factors(self) -> bool:
        return self.down is not None and (
            self.construction is None or self.construction.kind == "Tucker"
        )

    @property
    def tensors(self) -> list[StoredTensor]:
        """Those that the file holds."""
        if self.construction is None:
            return [self.down, self.up] if self.down else [self.up]
        tensors = [tensor for term in self.construction.terms for tensor in term.tensors]
        if self.construction.core:
            tensors.append(self.construction.core)
        return tensors
