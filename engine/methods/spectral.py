"""`spectral`, the default for LoRAs. docs/quality.md has its formula and its measured quality."""

from collections.abc import Sequence

import numpy as np

from engine.methods.protocol import Combined, DeltaMethod, LayerDeltas
from engine.methods.spectral_layer import mix_factors
from engine.methods.statistics import RowStatistics
from engine.methods.strengths import StrengthOptions
from engine.numerics.arrays import F32, Doubles, Floats
from engine.numerics.deltas import Delta, Factored, scale_result, tiles
from engine.numerics.truncation import finite_gram


def _merge_pairs(pairs: Sequence[Factored], weights: Doubles, out: Sequence[Floats]) -> Doubles:
    """Put each pair's new `up` in `out`. Returns the products of the pairs and the result."""
    down_gram = finite_gram(np.concatenate([pair.down for pair in pairs]))
    up, ranks = np.hstack([pair.up for pair in pairs]), [len(pair.down) for pair in pairs]
    mixing, products = mix_factors(finite_gram(up.T), down_gram, ranks, weights)
    for band, new_up in zip(np.hsplit(mixing, np.cumsum(ranks)[:-1]), out, strict=True):
        np.matmul(up, band, out=new_up)
    return products


def _products(deltas: Sequence[Delta], terms: Sequence[Delta], shares: Doubles) -> Doubles:
    """Inner products of the deltas and, last, of the terms' weighted sum."""
    products = np.zeros((len(deltas) + 1, len(deltas) + 1))
    for span in tiles(deltas[0].shape):
        result = np.tensordot(shares.astype(F32), [term.rows(span) for term in terms], 1)
        rows = np.array([*(delta.rows(span) for delta in deltas), result])
        products += finite_gram(rows.reshape(len(rows), -1))
    return products


def _average(deltas: Sequence[Delta], weights: Doubles) -> tuple[list[Delta], Doubles]:
    """The terms and shares of a weighted mean, in which the merge of all pairs is one input."""
    pairs = {i: delta for i, delta in enumerate(deltas) if isinstance(delta, Factored)}
    others = [i for i in range(len(deltas)) if i not in pairs]
    terms, shares = [deltas[i] for i in others], weights[others].tolist()
    total = sum(shares)
    if pairs:
        largest = weights[list(pairs)].max()
        merged = [Factored(np.empty_like(pair.up), pair.down) for pair in pairs.values()]
        _merge_pairs([*pairs.values()], weights[[*pairs]] / largest, [pair.up for pair in merged])
        terms += merged
        shares += [largest] * len(pairs)
        total += largest
    return terms, np.array(shares) / total


class Spectral(StrengthOptions, DeltaMethod):
    """A strength acts as a weight, and a layer is scaled by the largest that it has."""

    name = "spectral"
    purpose = "averages what LoRAs share and adds the rest, making none stronger than it is alone"
    verb = "merged"

    def combine(self, layer: LayerDeltas) -> Combined:
        deltas, weights = layer.deltas, layer.strengths * layer.weights
        largest = weights.max()
        pairs = [delta for delta in deltas if isinstance(delta, Factored)]
        terms, products = deltas, None
        if len(pairs) == len(deltas):
            products = _merge_pairs(pairs, weights / largest, [pair.up for pair in pairs])
            shares = np.full(len(terms), largest)
            scale_result(products, largest)
        else:
            # Such a change may have any rank, and at full rank every direction is shared.
            terms, shares = _average(deltas, weights / largest)
            shares *= largest
            if not layer.is_vector:
                products = _products(deltas, terms, shares)
        row_weights = np.tile(shares, (deltas[0].shape[0], 1))
        return Combined(terms, row_weights, RowStatistics(len(deltas)), products)
