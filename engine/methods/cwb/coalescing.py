"""Shortening a sequence by joining its most similar nearby rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.methods.cwb.blend import Blender
from engine.methods.cwb.limits import Coalescing
from engine.methods.cwb.neighbours import Neighbours
from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import Doubles, Floats
from engine.numerics.cpu import CpuRows
from engine.units import round_down

THRESHOLD, WINDOW = 0.95, 0.1


@dataclass(frozen=True)
class Coalesced:
    """`members` lists, for each remaining row, the rows that went into it."""

    halves: list[Floats]
    members: list[list[int]]
    factors: Doubles  # (halves, rows before): what each row was multiplied by, in all its joins
    joins: list[tuple[int, int, float]]  # places at the time, and the cosine
    stopped: str

    @property
    def lowest_cosine(self) -> float:
        return min((cosine for _, _, cosine in self.joins), default=1)


def _why_no_pair(neighbours: Neighbours, threshold: float, first_row: int) -> str:
    window = neighbours.window
    _, _, near = neighbours.best()
    i, j, best = neighbours.best(anywhere=True)
    if best == -math.inf:
        return "no two rows are finite"
    needed = -round_down(-(j - i) / (len(neighbours.order) - 1))
    pair = f"the best pair, rows {first_row + i} and {first_row + j} with cosine {best:.4f}, needs"
    if best >= threshold:
        return f"the window of {window:g} stopped it: {pair} --window {needed:g}"
    lower = f"--threshold {round_down(best):g}"
    if j - i <= neighbours.reach:
        return f"the threshold of {threshold:g} stopped it: {pair} {lower}"
    reason = f"both limits stopped it: {pair} {lower} --window {needed:g}"
    if near > -math.inf:
        reason += f"; within the window, --threshold {round_down(near):g} admits one"
    return reason


def _join_rows(halves: Sequence[Floats], settings: Settings, limits: Coalescing) -> Coalesced:
    halves = [half.copy() for half in halves]  # joins are made in place
    target, count = limits.target, len(halves[0])
    threshold = THRESHOLD if limits.threshold is None else limits.threshold
    neighbours = Neighbours(halves, WINDOW if limits.window is None else limits.window)
    blender, factors = Blender(settings, np.ones(2)), np.ones((len(halves), count))
    members, joins = [[row] for row in range(count)], []
    stopped = f"the target of {target:,} is reached" if target else "one row is left"
    while len(neighbours.order) > max(target, 1):
        i, j, cosine = neighbours.best()
        if cosine < threshold and target and limits.window is None and neighbours.window < 1:
            neighbours.open_window()
            continue
        if cosine < threshold and target and limits.threshold is None:
            threshold = -math.inf
        if cosine < threshold or cosine == -math.inf:
            stopped = _why_no_pair(neighbours, threshold, first_row=int(limits.has_boundaries))
            break
        kept, gone = neighbours.order[i], neighbours.order[j]
        weights = np.zeros((len(halves), 2))
        for half, rows in enumerate(halves):
            pair = [rows[kept : kept + 1].copy(), rows[gone : gone + 1]]
            blender.blend(
                CpuRows(pair, rows[kept : kept + 1]), weights_out=weights[half : half + 1]
            )
        neighbours.join(i, j, weights, np.array([rows[kept] @ rows[kept] for rows in halves]))
        factors[:, members[kept]] *= weights[:, :1]
        factors[:, members[gone]] *= weights[:, 1:]
        members[kept] += members[gone]
        joins.append((i, j, cosine))
    order = neighbours.order
    del neighbours  # its table is the largest thing here
    groups = [sorted(members[row]) for row in order]
    return Coalesced([rows[order] for rows in halves], groups, factors, joins, stopped)


def _how_to_reach(halves: Sequence[Floats], settings: Settings, limits: Coalescing) -> str | None:
    """Why the target was missed, with limits that were tried and reach it."""
    windows = [1.0]
    if limits.window is not None:
        # With one row too many, this window is the narrowest that admits neighbours.
        narrowest = -round_down(-1 / limits.target)
        windows = sorted({max(limits.window, narrowest), 1.0})
    reaching = []
    for window in windows:
        tried = _join_rows(halves, settings, limits.with_options(threshold=None, window=window))
        if len(tried.members) > limits.target:
            return None
        changes = {"window": window} if window != limits.window else {}
        if limits.threshold is not None and tried.lowest_cosine < limits.threshold:
            changes = {"threshold": max(round_down(tried.lowest_cosine), -1), **changes}
        reaching.append(changes)
    changes = min(reaching, key=lambda found: "threshold" in found)
    given = {name: getattr(limits, name) for name in changes}
    causes = [f"the {name} of {value:g}" for name, value in given.items() if value is not None]
    cause = " and ".join(causes) or "the order of the joins"
    options = " ".join(f"--{name} {value:g}" for name, value in changes.items())
    return f"{cause} stopped it: the target needs {options}"


def coalesce(halves: Sequence[Floats], settings: Settings, limits: Coalescing) -> Coalesced:
    """Join rows until the target is reached or no pair qualifies.

    A limit that is None has its usual value, until that stands in the way of the target."""
    result = _join_rows(halves, settings, limits)
    if 0 < limits.target < len(result.members):
        return replace(result, stopped=_how_to_reach(halves, settings, limits) or result.stopped)
    return result
