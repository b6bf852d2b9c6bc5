"""`linear`: the weighted mean."""

from engine.methods.protocol import TensorMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Tile


class Linear(TensorMethod):
    name = "linear"
    purpose = "takes the weighted mean of models"
    verb = "averaged"

    def mix(self, tile: Tile, _: object, /) -> RowStatistics:
        total = sum(tile.weights)
        return tile.store_sum([weight / total for weight in tile.weights])
