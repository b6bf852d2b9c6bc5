"""`slerp`: spherical interpolation between two models, tensor by tensor."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from engine.methods.protocol import TensorMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Chunk, Tile
from engine.numerics.formulas import GRAM

_PARALLEL = 0.9995  # beyond this cosine the arc is as good as straight, and the sines are unsteady


class Slerp(TensorMethod):
    name = "slerp"
    purpose = "moves along the arc between two models, which keeps the size of unlike tensors"
    verb = "interpolated"
    most_inputs = 2
    measures_by_weight = False

    @property
    def measures(self) -> bool:
        return True

    def measure(self, read: Callable[[], Iterator[Chunk]], weights: tuple[float, ...]) -> float:
        """The cosine between the two tensors, over the rows that are finite in both."""
        if len(weights) == 1:
            return 1
        totals = np.zeros(3)
        for chunk in read():
            sums = chunk.rows.run(GRAM)
            totals += sums[np.isfinite(sums).all(axis=1)].sum(axis=0)
        first, second, product = totals.tolist()
        return float(product / math.sqrt(first * second)) if first and second else 1

    def mix(self, tile: Tile, cosine: float, /) -> RowStatistics:
        shares = np.array(tile.weights) / sum(tile.weights)
        if abs(cosine) > _PARALLEL:
            return tile.store_sum(shares)
        angle = math.acos(cosine)
        return tile.store_sum(np.sin(shares * angle) / math.sin(angle))
