"""`add-difference`: the base plus each input's difference from it. Also called task arithmetic."""

from engine.methods.protocol import DifferenceMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Tile


class AddDifference(DifferenceMethod):
    name = "add-difference"
    purpose = "adds what each model has learned since the base, as in A + (B - C)"
    verb = "added to the base"
    takes_negative_weights = True

    @classmethod
    def weights_for_share(cls, share: float) -> tuple[float, float]:
        return 1, share

    def mix(self, tile: Tile, _: object, /) -> RowStatistics:
        return tile.store_sum(tile.weights)
