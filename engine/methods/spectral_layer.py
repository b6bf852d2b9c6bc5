"""The arithmetic of `spectral` on one layer. docs/quality.md has the formula.

What several inputs share is averaged and what they do not is added, as in TSV-Merge (arXiv
2412.00081). The sum is then brought near the size of one input, mostly at the cost of each input's
strongest components. It needs only the factors' Gram matrices, whose side is the summed rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from engine.methods.cwb.priors import presence
from engine.numerics.arrays import F32, Doubles, Floats, Integers
from engine.numerics.deltas import rank_spans
from engine.numerics.truncation import gram_root

_FAINT = 1e-5  # of an input's energy: rounding hides the direction of a weaker component
_SMALL = 0.25  # of the largest input's size: a smaller one counts as less than a whole input
_ALIKE = 1e-3  # of their energy: inputs that all differ by less are averaged
_RIDGE = 1e-6  # of their energy: rounding hides a smaller difference between two inputs
_LEAST_HELD = 0.5  # no direction is lengthened by more than 1 / sqrt of this
_SCALE_POWER = 0.8  # at 1, the sum would be scaled right down to a typical input's size
_FLATTENING = 0.7  # at 0, all components of an input would be scaled alike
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
        for span in rank_spans(ranks):
            of_up, of_down = up_gram[span, span], down_gram[span, span]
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


def _lengthening(overlaps: Doubles) -> Floats:
    """What a direction gains, as a share of its length. One that n inputs hold is divided by the
    root of n. A small difference is lengthened only a little, or near-copies would become noise."""
    return (np.maximum(1 + overlaps, _LEAST_HELD) ** -0.5 - 1).astype(F32)


def _lengthen_between(cosines: Floats, roots: Doubles, owner: Integers) -> Floats:
    """`_lengthening` as a function of the matrix of weighted cosines between different inputs."""
    if owner[-1] != 1:
        between = roots[:, None] * cosines * roots * (owner[:, None] != owner)
        overlaps, directions = np.linalg.eigh(between)
        vectors = directions.astype(F32)
        return np.asarray(vectors * _lengthening(overlaps) @ vectors.T, F32)
    # For two inputs it follows from the SVD of one block, which is four times as fast.
    split = np.count_nonzero(owner == 0)
    block = roots[:split, None] * cosines[:split, split:] * roots[split:]
    squares, directions = np.linalg.eigh(block @ block.T)
    overlaps, directions = np.sqrt(squares[squares > 1e-14]), directions[:, squares > 1e-14]
    left, right = directions.astype(F32), (block.T @ directions / overlaps).astype(F32)
    shared, opposed = _lengthening(overlaps), _lengthening(-overlaps)
    within, across = (shared + opposed) / 2, left * ((shared - opposed) / 2) @ right.T
    return np.block([[left * within @ left.T, across], [across.T, right * within @ right.T]])


def _separation(cosines: Floats, counts: Doubles, owner: Integers) -> Floats:
    """Mixes the inputs' vectors to make them orthogonal, as far as each one `counts`."""
    roots = np.sqrt(counts)
    mixing = _lengthen_between(cosines, roots, owner)
    mixing *= roots.astype(F32)[:, None]
    mixing /= np.where(roots > 0, roots, np.inf).astype(F32)
    mixing[np.diag_indices(len(owner))] += 1
    return mixing


def _gains(values: Doubles, scale: float, typical_size: float) -> Doubles:
    """Factors of at most 1 that scale an input by about `scale`, sparing its weak components.

    An input that is larger than is typical is scaled down somewhat more, and a smaller one less."""
    gains, known, size = np.ones(len(values)), values > 0, np.linalg.norm(values)
    if known.any():
        wanted = scale * np.clip(typical_size, size * scale**0.5, size / scale**0.5)
        flattened = values[known] ** (scale**_FLATTENING)
        gains[known] = flattened * wanted / np.linalg.norm(flattened) / values[known]
    return np.minimum(gains, 1)


@dataclass(frozen=True)
class _Inputs:
    """The inputs as wholes. Arrays have an entry for each."""

    products: Doubles  # inner products of the weight changes
    sizes: Doubles
    weights: Doubles
    counts: Doubles  # the weight, or less for an input that is much smaller than another
    mean: Doubles  # the strengths in their weighted mean

    @classmethod
    def of(cls, products: Doubles, weights: Doubles) -> Self:
        sizes = np.sqrt(products.diagonal().clip(0))
        counts = weights * np.minimum(sizes / (_SMALL * (weights * sizes).max() or 1), 1)
        return cls(products, sizes, weights, counts, weights / max(counts.sum(), 1))

    def _units(self, lengths: Doubles) -> Doubles:
        """The factors that give the inputs these lengths. One of zeros gets 0."""
        return lengths / np.where(self.sizes > 0, self.sizes, np.inf)

    def are_copies(self) -> bool:
        """Whether all that are not faint are multiples of one change, or nearly so."""
        units = self._units(presence(self.weights))
        return bool(np.linalg.eigvalsh(units[:, None] * self.products * units)[:-1].sum() < _ALIKE)

    def typical_size(self) -> float:
        """Their weighted root mean square, or the size of their mean if that is larger."""
        square = np.sum((self.weights * self.sizes) ** 2) / np.maximum(
            self.weights @ self.counts, 1
        )
        return float(np.sqrt(np.maximum(square, self.mean @ self.products @ self.mean)))

    def correction(self, with_result: Doubles) -> Doubles:
        """How much of each to add to a result, given their inner products with it.

        It is the least change that puts each one's least-squares strength between that in the mean
        and its weight."""
        # The ridge takes an input out of the fit as its weight tends to 0.
        products, units = self.products, self._units(presence(self.weights) ** 2)
        fit = units[:, None] * products * units + _RIDGE * np.eye(len(units))
        strengths = self.mean.copy()
        for _ in range(3):  # each round leaves less of the ridge's bias
            strengths += units * np.linalg.solve(fit, units * (with_result - products @ strengths))
        bounded = strengths.clip(self.mean, self.weights)
        sweeps = _SWEEPS if (bounded != strengths).any() else 0
        for _ in range(sweeps):  # of coordinate descent
            for i in np.flatnonzero(self.sizes):
                step = products[i] @ (strengths - bounded) / products[i, i]
                bounded[i] = min(max(bounded[i] + step, self.mean[i]), self.weights[i])
        return np.asarray(bounded - strengths, np.float64)


def _core(parts: _Components, inputs: _Inputs, owner: Integers) -> tuple[Floats, Doubles, float]:
    """The merge as U @ core @ V.T, its inner product with each component, and its energy.

    `owner` is each component's input."""
    counts = inputs.counts[owner] * parts.clear
    left = _separation(parts.left_cosines, counts, owner)
    right = _separation(parts.right_cosines, counts, owner)
    old_left, old_right = parts.left_cosines @ left, parts.right_cosines @ right
    # The inner products of the separated components with each other.
    among_new = ((left.T @ old_left) * (right.T @ old_right)).astype(np.float64)
    values = parts.values * np.where(parts.clear, inputs.weights[owner], inputs.mean[owner])
    energy, typical = float(values @ among_new @ values), inputs.typical_size()
    if energy > typical**2:
        scale = float(typical / np.sqrt(energy)) ** _SCALE_POWER
        for own in (owner == i for i in range(len(inputs.weights))):
            values[own] *= _gains(parts.values[own] * parts.clear[own], scale, typical)
    with_components = (old_left * old_right) @ values * parts.values
    return left * values.astype(F32) @ right.T, with_components, float(values @ among_new @ values)


def mix_factors(
    up_gram: Floats, down_gram: Floats, ranks: Sequence[int], weights: Doubles
) -> tuple[Floats, Doubles]:
    """The matrix M for which `up @ M @ down` is the merge, with the inputs' factors side by side.

    The largest weight is 1. Also returns the inner products of the inputs and, last, the result."""
    owner, starts = np.repeat(np.arange(len(ranks)), ranks), np.cumsum([0, *ranks[:-1]])
    pairs = up_gram.astype(np.float64) * down_gram
    products = np.add.reduceat(np.add.reduceat(pairs, starts), starts, axis=1)
    inputs = _Inputs.of(products, weights)
    if inputs.are_copies():
        mixing, with_result, energy = np.zeros_like(up_gram), np.zeros(len(ranks)), 0.0
        added = inputs.mean
    else:
        parts = _Components.of(up_gram, down_gram, ranks)
        core, with_components, energy = _core(parts, inputs, owner)
        mixing = _sandwich(parts.to_left, core, parts.to_right)
        with_result = np.add.reduceat(with_components, starts)
        added = inputs.correction(with_result)
    mixing += np.diag(added[owner].astype(F32))
    energy += float(added @ (2 * with_result + products @ added))
    with_result += products @ added
    return mixing, np.block([[products, with_result[:, None]], [with_result, energy]])
