"""From a group's measurements to its weights: the only place where the weighting rule exists."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import Doubles, Integers
from engine.numerics.jit import lazy_kernel

MIN_NORM = 1e-8
# How a group came by its weights.
WEIGHED, ALL_REJECTED, ZERO_SUM = range(3)


class Weighing(NamedTuple):
    similarities: Doubles  # (groups, inputs)
    weights: Doubles  # (groups, inputs), each line adding up to 1
    lengths: Doubles  # (groups, 1): the mean length of the inputs, by their priors
    mixed_lengths: Doubles  # (groups, 1): the length of the weighted sum, if made from a Gram
    totals: Doubles  # (3, inputs): groups, the sum of the weights, the sum of the similarities
    outcomes: Integers  # how many groups had each outcome
    exact: bool  # False if a Gram's rounding matters, because some inputs nearly cancel


def rule_of(settings: Settings) -> Doubles:
    """The settings that shape weights, in the order that `weigh_group` reads them."""
    ceiling = 1.5 if settings.soft_comfort_bandpass else 1.001
    exponents = settings.power_alpha, settings.diversity_beta
    contrast = settings.dynamic_similarity_contrast
    return np.array([settings.similarity_threshold, *exponents, ceiling, contrast])


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _power(base: float, exponent: float) -> float:
    # Every preset's exponents are whole or half, and pow() costs as much as a short row's blend.
    halves = int(2 * exponent)
    if halves != 2 * exponent:
        return float(base**exponent)
    result = float(np.sqrt(base)) if halves & 1 else 1.0
    while halves := halves >> 1:
        if halves & 1:
            result *= base
        base *= base
    return result


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def weigh_group(similarities: Doubles, priors: Doubles, rule: Doubles, weights: Doubles) -> int:
    """Fill `weights` for one group, and return its outcome."""
    threshold, alpha, beta, ceiling, contrast = rule[0], rule[1], rule[2], rule[3], rule[4]
    count = len(similarities)
    low = high = similarities[0]
    for i in range(1, count):
        low, high = min(low, similarities[i]), max(high, similarities[i])
    total = all_priors = 0.0
    for i in range(count):
        t = similarities[i]
        if contrast and high - low > 1e-6:
            t = 0.7 + 0.3 * (t - low) / (high - low + 1e-8)
        t = min(max(t, 0.0), 1.0)
        accepted = similarities[i] >= threshold
        weights[i] = priors[i] * _power(t, alpha) * _power(ceiling - t, beta) if accepted else 0.0
        total += weights[i]
        all_priors += priors[i]
    for i in range(count):
        weights[i] = weights[i] / total if total > 0 else priors[i] / all_priors
    return WEIGHED if total > 0 else ALL_REJECTED if high < threshold else ZERO_SUM


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _project(gram: Doubles, weights: Doubles, dots: Doubles) -> tuple[float, bool]:
    """Fill in each input's dot product with a weighted sum. Return its square, and if sound."""
    count = pair = len(weights)
    for i in range(count):
        dots[i] = weights[i] * gram[i]
    square = uncancelled = 0.0
    for i in range(count):
        for j in range(i + 1, count):
            dots[i] += weights[j] * gram[pair]
            dots[j] += weights[i] * gram[pair]
            pair += 1
        square += weights[i] * dots[i]
        uncancelled += weights[i] * weights[i] * gram[i]
    return max(square, 0.0), square >= 0.1 * uncancelled


@lazy_kernel(numba.float64[:, ::1], numba.boolean, numba.float64[::1], numba.float64[::1])
def _weigh(sums: Doubles, from_gram: bool, priors: Doubles, rule: Doubles) -> tuple[Any, ...]:
    groups, count = len(sums), len(priors)
    similarities, weights = np.empty((groups, count)), np.empty((groups, count))
    lengths, mixed_lengths = np.empty((groups, 1)), np.zeros((groups, 1))
    totals, outcomes = np.zeros((3, count)), np.zeros(3, np.int64)
    equal, dots, exact = np.full(count, 1 / count), np.empty(count), True
    for group in range(groups):
        if from_gram:
            centre_square, sound = _project(sums[group], equal, dots)
            exact &= sound
        else:
            centre_square = sums[group, 2 * count]
            for i in range(count):
                dots[i] = sums[group, count + i]
        centre_norm = max(np.sqrt(centre_square), MIN_NORM)
        length = all_priors = 0.0
        for i in range(count):
            norm = np.sqrt(sums[group, i])
            similarities[group, i] = dots[i] / (max(norm, MIN_NORM) * centre_norm)
            length += priors[i] * norm
            all_priors += priors[i]
        lengths[group, 0] = length / all_priors
        outcomes[weigh_group(similarities[group], priors, rule, weights[group])] += 1
        if from_gram:
            mixed_square, sound = _project(sums[group], weights[group], dots)
            mixed_lengths[group, 0] = np.sqrt(mixed_square)
            exact &= sound
        for i in range(count):
            totals[0, i] += 1
            totals[1, i] += weights[group, i]
            totals[2, i] += similarities[group, i]
    return similarities, weights, lengths, mixed_lengths, totals, outcomes, exact


def weigh(sums: Doubles, priors: Doubles, rule: Doubles, *, from_gram: bool = False) -> Weighing:
    """Weigh groups from the sums of a `measure` formula or, around their mean, of `gram`."""
    return Weighing(*_weigh(sums, from_gram, priors, rule))
