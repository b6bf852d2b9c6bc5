"""Reading what a fine-tune has changed in some rows of a tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from engine.errors import StudioError
from engine.execution.workspace import Workspace
from engine.families.layout import Place
from engine.files.header import StoredTensor
from engine.files.source import local_file
from engine.numerics.arrays import F32, Floats, Stored, decode
from engine.numerics.formulas import MIX
from engine.numerics.rows import SavedDtypeOverflowError

_TILE_VALUES = 1 << 17
_REMOTE_TILE_VALUES = 1 << 22  # after the first. In a survey, each is a request to the Hub.
_SUBTRACT = np.array([[1.0, -1.0]])


def _is_rounded(coarse: Stored, fine: Stored) -> bool:
    """Whether `coarse` is `fine`, saved in its own dtype."""
    from engine.numerics.conversion import narrow  # planning needs no Numba

    rounded = fine
    if coarse.dtype != fine.dtype:
        rounded = np.empty_like(coarse)
        try:
            narrow(decode(fine), rounded)
        except SavedDtypeOverflowError:
            return False
    return np.array_equal(coarse.view(np.uint8), rounded.view(np.uint8))


@dataclass(frozen=True, eq=False)
class Difference:
    """The rows at `place` in the fine-tune, and the same rows of the base."""

    tuned: StoredTensor
    base: StoredTensor
    place: Place

    @property
    def shape(self) -> tuple[int, ...]:
        start, stop = self.place.rows
        return (stop - start, *self.tuned.shape[1:])

    def _tiles(self, space: Workspace) -> Iterator[tuple[int, Stored, Stored]]:
        """Where each tile starts among these rows' values, and its values in both models."""
        size = math.prod(self.shape)
        first = self.place.rows[0] * (size // self.shape[0])
        is_local = local_file(self.tuned.path) and local_file(self.base.path)
        step = _TILE_VALUES if is_local else _REMOTE_TILE_VALUES
        for start, stop in pairwise([0, *range(_TILE_VALUES, size, step), size]):
            shape = 1, stop - start
            tuned = space.load("tuned", self.tuned, first + start, shape)
            yield start, tuned, space.load("base", self.base, first + start, shape)

    def exists(self, space: Workspace) -> bool:
        """Whether anything but the dtype has changed. It reads no further than the first change."""
        for _, tuned, base in self._tiles(space):
            if not (_is_rounded(tuned, base) or _is_rounded(base, tuned)):
                return True
        return False

    def read(self, space: Workspace, out: Floats) -> None:
        flat = out.reshape(1, -1)
        for start, tuned, base in self._tiles(space):
            rows = space.backend([tuned, base], flat[:, start : start + tuned.size])
            if rows.run(MIX, _SUBTRACT, store=True)[0, 0]:
                culprit = self.base if np.isfinite(decode(tuned)).all() else self.tuned
                raise StudioError(
                    f"{culprit.path}: {culprit.name} holds NaN or infinity, so its change cannot "
                    "be told. Choose an earlier save of the model, or --discard that tensor."
                )


def stacked_shape(parts: Sequence[Difference]) -> tuple[int, ...]:
    return sum(part.shape[0] for part in parts), *parts[0].shape[1:]


def read_stacked(parts: Sequence[Difference], space: Workspace) -> Floats:
    """The differences as one matrix, each below the one before. Good until the next call."""
    rows, *rest = stacked_shape(parts)
    matrix, start = space.buffer("difference", (rows, math.prod(rest)), F32), 0
    for part in parts:
        part.read(space, matrix[start : start + part.shape[0]])
        start += part.shape[0]
    return matrix
