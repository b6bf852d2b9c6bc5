"""Finding each row's partner: by position, or greedily by similarity."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from engine.cwb.arrays import Floats, Integers
from engine.cwb.jit import compile_kernel
from engine.cwb.settings import Settings
from engine.cwb.weights import MIN_NORM

UNMATCHED = -1


def to_cosines(dots: Floats, row_squares: Floats, column_squares: Floats) -> Floats:
    """Divide a table of dot products by the lengths, given as squares."""
    rows, columns = (
        np.maximum(np.sqrt(squares), MIN_NORM) for squares in (row_squares, column_squares)
    )
    return (dots / rows[:, None] / columns).astype(np.float32, copy=False)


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


@cache
def _kernel() -> Callable[..., Any]:
    return compile_kernel(_match, (numba.float32[:, ::1], numba.float64, numba.float64))


def match_by_index(rows: int, columns: int) -> Integers:
    places = np.arange(rows)
    return np.where(places < columns, places, UNMATCHED)


def match_by_similarity(cosines: Floats, settings: Settings) -> Integers:
    """Give each reference row a source column or UNMATCHED, the best pair first.

    Ties go to the lowest row, then the lowest column.
    """
    if not cosines.size:
        return np.full(len(cosines), UNMATCHED)
    table = np.ascontiguousarray(cosines)
    partners: Integers = _kernel()(table, settings.alignment_threshold, settings.position_weight)
    return partners
