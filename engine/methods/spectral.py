"""`spectral`, the default for LoRAs. docs/quality.md has its formula and its measured quality."""

from collections.abc import Sequence

import numpy as np

from engine.methods.cwb.tally import Tally
from engine.methods.protocol import Combined, DeltaMethod, LayerDeltas
from engine.methods.spectral_layer import mix_factors
from engine.methods.strengths import StrengthOptions
from engine.numerics.arrays import F32, Doubles
from engine.numerics.deltas import Delta, Factored, tiles
from engine.numerics.truncation import finite_gram


def _merge_pairs(pairs: Sequence[Factored], weights: Doubles) -> tuple[list[Factored], Doubles]:
    """Each pair with a new `up`, and the inner products of the pairs and of the new ones' sum."""
    up = np.concatenate([pair.up for pair in pairs], axis=1)
    down = np.concatenate([pair.down for pair in pairs])
    ranks = [len(pair.down) for pair in pairs]
    mixing, products = mix_factors(finite_gram(up.T), finite_gram(down), ranks, weights)
    bands = np.split(mixing, np.cumsum(ranks[:-1], dtype=int), axis=1)
    return [Factored(up @ band, p.down) for band, p in zip(bands, pairs, strict=True)], products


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
        terms += _merge_pairs(list(pairs.values()), weights[list(pairs)] / largest)[0]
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
        terms: Sequence[Delta]
        products = None
        if len(pairs) == len(deltas):
            terms, products = _merge_pairs(pairs, weights / largest)
            shares = np.full(len(terms), largest)
            products[-1] *= largest
            products[:, -1] *= largest
        else:
            # Such a change may have any rank, and at full rank every direction is shared.
            terms, shares = _average(deltas, weights / largest)
            shares *= largest
            if not layer.is_vector:
                products = _products(deltas, terms, shares)
        row_weights = np.tile(shares, (deltas[0].shape[0], 1))
        return Combined(terms, row_weights, Tally(len(deltas)), products)
