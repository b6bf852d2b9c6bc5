"""Shortening a sequence by joining its most similar nearby rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.methods.cwb.blend import Blender
from engine.methods.cwb.neighbours import Neighbours
from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import Floats
from engine.numerics.cpu import CpuRows
from engine.units import round_down


@dataclass(frozen=True)
class Coalesced:
    """`members` lists, for each remaining row, the rows that went into it."""

    halves: list[Floats]
    members: list[list[int]]
    joins: list[tuple[int, int, float]]  # places at the time, and the cosine
    stopped: str


def _why_no_pair(neighbours: Neighbours, threshold: float, window: float, first_row: int) -> str:
    near, (i, j, best) = neighbours.best()[2], neighbours.best(anywhere=True)
    if best == -math.inf:
        return "no two rows are finite"
    needed = -round_down(-(j - i) / (len(neighbours.order) - 1))
    pair = f"the best pair, rows {first_row + i} and {first_row + j} with cosine {best:.4f}, needs"
    if best >= threshold:
        return f"the window of {window:g} stopped it: {pair} --window {needed:g}"
    lower = f"--threshold {round_down(best):g}"
    if j - i <= neighbours.reach:
        return f"the threshold of {threshold:g} stopped it: {pair} {lower}"
    within = (
        f"; within the window, --threshold {round_down(near):g} admits one"
        if near > -math.inf
        else ""
    )
    return f"both limits stopped it: {pair} {lower} --window {needed:g}{within}"


def coalesce(
    halves: Sequence[Floats],
    settings: Settings,
    *,
    target: int,
    threshold: float,
    window: float,
    first_row: int = 0,
) -> Coalesced:
    """Join rows until `target` remain or no pair qualifies. `halves` is used as working space.

    The reason for stopping counts rows from `first_row`.
    """
    neighbours, blender = Neighbours(halves, window), Blender(settings, np.ones(2))
    members, joins = [[row] for row in range(len(halves[0]))], []
    stopped = f"the target of {target:,} is reached" if target else "one row is left"
    while len(neighbours.order) > max(target, 1):
        i, j, cosine = neighbours.best()
        if cosine < threshold:
            stopped = _why_no_pair(neighbours, threshold, window, first_row)
            break
        kept, gone = neighbours.order[i], neighbours.order[j]
        weights = np.zeros((len(halves), 2))
        for half, rows in enumerate(halves):
            pair = [rows[kept : kept + 1].copy(), rows[gone : gone + 1]]
            blender.blend(
                CpuRows(pair, rows[kept : kept + 1]), weights_out=weights[half : half + 1]
            )
        neighbours.join(i, j, weights, np.array([rows[kept] @ rows[kept] for rows in halves]))
        members[kept] += members[gone]
        joins.append((i, j, cosine))
    order = neighbours.order
    del neighbours  # its table is the largest thing here
    return Coalesced(
        [rows[order] for rows in halves], [sorted(members[r]) for r in order], joins, stopped
    )
