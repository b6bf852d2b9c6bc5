"""`delta`: Consensus-Weighted Blending of the rows of the LoRAs' weight changes."""

import numpy as np

from engine.methods.cwb.blend import Blender
from engine.methods.cwb.delta_rows import weigh_deltas
from engine.methods.cwb.method import CwbMethod
from engine.methods.cwb.priors import presence
from engine.methods.protocol import Combined, DeltaMethod, LayerDeltas
from engine.methods.strengths import StrengthOptions
from engine.numerics.arrays import F32
from engine.numerics.deltas import Computed, scale_result


class DeltaBlend(StrengthOptions, CwbMethod, DeltaMethod):
    """A strength acts as a weight, and the result is scaled by the largest."""

    name = "delta"
    purpose = "blends the rows of LoRAs' weight changes by consensus"
    own_menu = "delta"

    def combine(self, layer: LayerDeltas) -> Combined:
        blender = Blender(self.settings, layer.strengths * layer.weights)
        # A layer that only faint inputs have fades with their weights.
        largest = (layer.strengths * presence(layer.weights, largest=1)).max()
        if layer.is_vector:
            values = [delta.rows(slice(None)) for delta in layer.deltas]
            result = np.empty(values[0].shape, F32)
            row_stats = blender.blend_values(layer.backend, values, result)
            term = Computed(layer.deltas[0].shape, lambda span: result[span].copy())
            return Combined([term], np.full((len(result), 1), largest), row_stats)
        weights, row_stats, products = weigh_deltas(
            layer.deltas, blender, layer.backend, layer.gram
        )
        scale_result(products, largest)
        return Combined(layer.deltas, weights * largest, row_stats, products)
