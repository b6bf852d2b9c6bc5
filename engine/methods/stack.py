"""`stack`: the sum of the LoRAs' weight changes, each times its strength."""

import numpy as np

from engine.methods.cwb.delta_rows import measure_sum
from engine.methods.protocol import Combined, DeltaMethod, LayerDeltas
from engine.methods.statistics import RowStatistics
from engine.methods.strengths import StrengthOptions


class Stack(StrengthOptions, DeltaMethod):
    name = "stack"
    purpose = "adds LoRAs up at their strengths, as loading them together does"
    verb = "stacked"
    implied_by = ("strength", "strength_for")
    takes_weights = False

    def combine(self, layer: LayerDeltas) -> Combined:
        weights, products = np.tile(layer.strengths, (layer.deltas[0].shape[0], 1)), None
        if not layer.is_vector:
            products = measure_sum(layer.deltas, weights, layer.backend, layer.gram)
        return Combined(layer.deltas, weights, RowStatistics(len(layer.deltas)), products)
