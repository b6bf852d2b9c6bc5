"""`dare` and `dare-ties` (arXiv 2311.03099): drop differences at random, and enlarge the rest."""

import hashlib
from collections.abc import Sequence
from functools import partial, reduce
from operator import add

from pydantic import Field

from engine.methods.protocol import DifferenceMethod
from engine.methods.statistics import RowStatistics
from engine.methods.ties import Density, agreeing
from engine.methods.tiles import Mask, Tile
from engine.numerics.arrays import Stored
from engine.numerics.formulas import Formula, Keep, Products, Value, stored


def _fill(key: bytes, density: float, first: int, room: Stored) -> Stored:
    from engine.numerics.masks import LEVELS, fill_mask  # planning needs no Numba

    return fill_mask(key, round(density * LEVELS), first, room)


class Dare(DifferenceMethod):
    name = "dare"
    purpose = "adds a random share of each model's differences from the base"
    verb = "merged by DARE"
    takes_negative_weights = True

    density: Density = 0.5
    seed: int = Field(0, ge=0, lt=2**53, description="The same seed drops the same differences.")

    @classmethod
    def default_weight(cls, inputs: int) -> float:
        return 1 / inputs

    def mask(self, tensor: str, letter: str) -> Mask:
        key = hashlib.blake2b(f"{self.seed}/{letter}/{tensor}".encode(), digest_size=8).digest()
        return partial(_fill, key, self.density)

    def mix(self, tile: Tile, _: object, /) -> RowStatistics:
        return tile.store_sum([weight / self.density for weight in tile.weights])


def _add_agreeing(deltas: Sequence[Value], numbers: Sequence[Value], keep: Keep) -> Products:
    *weights, scale = numbers
    parts = [delta * vote for delta, vote in zip(deltas, agreeing(deltas, weights), strict=True)]
    return [(part, part) for part in parts] + stored(reduce(add, parts) * scale, keep)


_DARE_TIES = Formula("dare_ties", _add_agreeing)


class DareTies(Dare):
    name = "dare-ties"
    purpose = "drops differences as dare does, and adds those that agree in sign"
    verb = "merged by DARE and TIES"
    takes_negative_weights = False

    def mix(self, tile: Tile, _: object, /) -> RowStatistics:
        largest = max(tile.weights)
        weights = [weight / largest for weight in tile.weights]
        return tile.store(_DARE_TIES, [*weights, largest / self.density])
