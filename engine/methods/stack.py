"""`stack`: the sum of the LoRAs' deltas, each times its strength."""

import numpy as np

from engine.methods.protocol import Combined, DeltaMethod, LayerDeltas
from engine.methods.statistics import RowStatistics
from engine.methods.strengths import StrengthOptions
from engine.numerics.deltas import inner_products, with_weighted_sum


class Stack(StrengthOptions, DeltaMethod):
    name = "stack"
    purpose = "adds LoRAs up at their strengths, as loading them together does"
    verb = "stacked"
    implied_by = ("strength", "strength_for")
    takes_weights = False

    def combine(self, layer: LayerDeltas) -> Combined:
        weights = np.tile(layer.strengths, (layer.deltas[0].shape[0], 1))
        products = None
        if not layer.is_vector:
            products = with_weighted_sum(inner_products(layer.deltas), layer.strengths)
        return Combined(layer.deltas, weights, RowStatistics(len(layer.deltas)), products)
