"""Finding each row's partner: by position, or greedily by similarity."""

import numba
import numpy as np

from engine.methods.cwb.settings import Settings
from engine.methods.cwb.weights import MIN_NORM
from engine.numerics.arrays import Floats, Integers
from engine.numerics.jit import lazy_kernel

UNMATCHED = -1


def unit_rows(rows: Floats) -> Floats:
    """Scale rows to length 1. One that is not finite becomes zeros, and so resembles nothing."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        units: Floats = rows / np.maximum(lengths, MIN_NORM)[:, None]
    units[~np.isfinite(lengths)] = 0
    return units


def cosines_between(gram: Floats, rows: slice | Integers, columns: slice) -> Floats:
    """The cosines of some of a Gram matrix's vectors with a run of them."""
    lengths: Floats = np.maximum(np.sqrt(gram.diagonal()), MIN_NORM)
    return gram[rows, columns] / (lengths[rows, None] * lengths[columns])


@lazy_kernel(numba.float32[:, ::1], numba.float64, numba.float64)
def _match(cosines: Floats, threshold: float, position_weight: float) -> Integers:
    rows, columns = cosines.shape
    width = max(1 - position_weight, 1 / max(rows, columns))
    partners, taken = np.full(rows, UNMATCHED), np.zeros(columns, np.bool_)
    # Each free row's best free column. Only rows that lose theirs have to look again.
    wanted, scores = np.zeros(rows, np.int64), np.full(rows, np.inf)
    while True:
        row = scores.argmax()
        if scores[row] == -np.inf:
            return partners
        if scores[row] != np.inf and not taken[wanted[row]]:
            partners[row], taken[wanted[row]], scores[row] = wanted[row], True, -np.inf
            continue
        scores[row] = -np.inf
        for column in range(columns):
            if taken[column] or not cosines[row, column] >= threshold:
                continue
            score = (1 - position_weight) * cosines[row, column]
            if score + position_weight > scores[row]:
                gap = (row / max(rows - 1, 1) - column / max(columns - 1, 1)) / width
                score += position_weight * np.exp(-0.5 * gap * gap)
                if score > scores[row]:
                    wanted[row], scores[row] = column, score


def match_by_index(rows: int, columns: int) -> Integers:
    places = np.arange(rows)
    return np.where(places < columns, places, UNMATCHED)


def match_rows(cosines: Floats, settings: Settings) -> Integers:
    """Give each reference row a source column, or UNMATCHED.

    By similarity the best pair goes first, and ties go to the lowest row, then the lowest column.
    """
    if settings.alignment_method == "index" or not cosines.size:
        return match_by_index(*cosines.shape)
    return _match(cosines, settings.alignment_threshold, settings.position_weight)
