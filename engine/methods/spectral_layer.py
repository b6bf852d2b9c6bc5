"""The arithmetic of `spectral` on one layer. docs/quality.md has the formula.

What several inputs share is averaged and what they do not is added, as in TSV-Merge (arXiv
2412.00081). The sum is then brought to the size of one input, mostly at the cost of each input's
strongest components. It needs only the factors' Gram matrices, whose side is the summed rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from engine.numerics.arrays import F32, Doubles, Floats
from engine.numerics.truncation import gram_root

_FAINT = 1e-5  # of an input's energy: rounding hides the direction of a weaker component
_SMALL = 0.25  # of the largest input's size: a smaller one counts as less than a whole input
_RIDGE = 1e-5  # of their energy: inputs that differ by less count as copies
_SWEEPS = 20


def _blocks_times(blocks: Sequence[Floats], matrix: Floats) -> Floats:
    """The block-diagonal matrix of `blocks`, times `matrix`."""
    bands = np.split(matrix, np.cumsum([len(block) for block in blocks[:-1]], dtype=int))
    return np.concatenate([block @ band for block, band in zip(blocks, bands, strict=True)])


def _sandwich(left: Sequence[Floats], matrix: Floats, right: Sequence[Floats]) -> Floats:
    """left @ matrix @ right.T, where both are block-diagonal."""
    return _blocks_times(left, _blocks_times(right, matrix.T).T)


@dataclass(frozen=True)
class _Components:
    """Every input's singular value decomposition, side by side.

    The left vectors are `up @ to_left` and the right ones `down.T @ to_right`, with a block on the
    diagonal for each input."""

    values: Doubles
    clear: Doubles  # 0 for a faint component, whose vectors are not of length 1, and otherwise 1
    to_left: list[Floats]
    to_right: list[Floats]
    left_cosines: Floats
    right_cosines: Floats

    @classmethod
    def of(cls, up_gram: Floats, down_gram: Floats, ranks: Sequence[int]) -> Self:
        values, clear, to_left, to_right = [], [], [], []
        for start, stop in pairwise(accumulate(ranks, initial=0)):
            of_up, of_down = up_gram[start:stop, start:stop], down_gram[start:stop, start:stop]
            root = gram_root(of_down)
            energies, vectors = np.linalg.eigh(root.T @ of_up @ root)
            noise = _FAINT * (of_up.diagonal().astype(np.float64) @ of_down.diagonal()) or 1.0
            values.append(np.sqrt(np.maximum(energies, noise)))
            clear.append(np.where(energies > noise, 1.0, 0.0))
            to_left.append((root @ vectors / values[-1]).astype(F32))
            to_right.append(np.linalg.solve(root.T, vectors).astype(F32))
        from_left, from_right = [b.T for b in to_left], [b.T for b in to_right]
        return cls(
            np.concatenate(values),
            np.concatenate(clear),
            to_left,
            to_right,
            _sandwich(from_left, up_gram, from_left),
            _sandwich(from_right, down_gram, from_right),
        )

    def projections(self, core: Floats) -> Floats:
        """u.T @ change @ v for all left and right vectors, of the change U @ core @ V.T."""
        return self.left_cosines @ core @ self.right_cosines


def _sharing(cosines: Floats, counts: Doubles) -> Floats:
    """Mixes the vectors so that a direction which n inputs hold is divided by the root of n.

    `counts` says how much each vector counts. Nothing is lengthened: that would blow up the small
    differences between near-copies."""
    roots = np.sqrt(counts)[:, None]
    held, directions = np.linalg.eigh(roots * cosines * roots.T)
    held, directions = held[held > 1], directions[:, held > 1]
    removed = directions * roots * (1 - held**-0.5)
    found_in = directions / np.where(roots > 0, roots, np.inf)
    return np.eye(len(counts), dtype=F32) - removed.astype(F32) @ found_in.astype(F32).T


def _gains(values: Doubles, scale: float) -> Doubles:
    """Factors of at most 1 that scale an input by about `scale`, sparing its weak components."""
    gains = (values / values.max()) ** (scale**2 - 1)
    gains *= scale * np.linalg.norm(values) / np.linalg.norm(values * gains)
    return np.minimum(gains, 1)


def _correction(products: Doubles, with_result: Doubles, least: Doubles, most: Doubles) -> Doubles:
    """How much of each input to add, so that its least-squares strength comes within bounds.

    `products` are the inputs' inner products, and `with_result` theirs with the result."""
    sizes = np.sqrt(products.diagonal())
    # The ridge takes an input out of the fit as its weight, `most`, tends to 0.
    units = most / np.where(sizes > 0, sizes, np.inf)
    fit = units[:, None] * products * units + _RIDGE * np.eye(len(units))
    strengths = least + units * np.linalg.solve(fit, units * (with_result - products @ least))
    # The nearest result within the bounds, by coordinate descent.
    bounded = strengths.clip(least, most)
    for _ in range(_SWEEPS if (bounded != strengths).any() else 0):
        for i in np.flatnonzero(sizes):
            step = products[i] @ (strengths - bounded) / products[i, i]
            bounded[i] = min(max(bounded[i] + step, least[i]), most[i])
    return bounded - strengths


def mix_factors(
    up_gram: Floats, down_gram: Floats, ranks: Sequence[int], weights: Doubles
) -> tuple[Floats, Doubles]:
    """The matrix M for which `up @ M @ down` is the merge, with the inputs' factors side by side.

    The largest weight is 1. Also returns the inner products of the inputs and, last, the result."""
    owner, starts = np.repeat(np.arange(len(ranks)), ranks), np.cumsum([0, *ranks[:-1]])
    pairs = up_gram.astype(np.float64) * down_gram
    products = np.add.reduceat(np.add.reduceat(pairs, starts), starts, axis=1)
    np.fill_diagonal(products, products.diagonal().clip(0))
    sizes = np.sqrt(products.diagonal())
    counts = weights * np.minimum(sizes / (_SMALL * (weights * sizes).max() or 1), 1)
    mean = weights / max(counts.sum(), 1)

    parts = _Components.of(up_gram, down_gram, ranks)
    left = _sharing(parts.left_cosines, counts[owner] * parts.clear)
    right = _sharing(parts.right_cosines, counts[owner] * parts.clear)
    values = parts.values * np.where(parts.clear, weights[owner], mean[owner])

    core = left * values.astype(F32) @ right.T
    energy = np.sum(core * parts.projections(core), dtype=np.float64)
    wanted = np.sum((weights * sizes) ** 2) / max(weights @ counts, 1)
    if energy > wanted:
        scale = np.sqrt(wanted / energy)
        values *= np.concatenate([_gains(own, scale) for own in np.split(parts.values, starts[1:])])
        core = left * values.astype(F32) @ right.T

    projections = parts.projections(core)
    with_result = np.add.reduceat(projections.diagonal() * parts.values, starts)
    added = _correction(products, with_result, mean, weights)
    energy = np.sum(core * projections, dtype=np.float64) + 2 * added @ with_result
    energy += added @ products @ added
    with_result += products @ added
    mixing = _sandwich(parts.to_left, core, parts.to_right) + np.diag(added[owner].astype(F32))
    return mixing, np.block([[products, with_result[:, None]], [with_result, energy]])
