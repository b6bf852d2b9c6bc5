"""Merging sequences of rows of different lengths, as embeddings are.

A sequence may have several halves, as SDXL's has one for each encoder. Row i of all halves is one
token, so they share one mapping, found from the mean of their cosines.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.methods.cwb.alignment import UNMATCHED, match_by_index, match_rows, unit_rows
from engine.methods.cwb.blend import Blender, count_agreeing_rows
from engine.methods.cwb.neighbours import IDENTICAL
from engine.methods.cwb.priors import presence
from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Floats, Integers, Mask
from engine.numerics.cpu import CpuRows
from engine.numerics.rows import split_by_presence

Halves = Mapping[str, Floats]


@dataclass(frozen=True)
class Mapped:
    """Which row of each input goes into each output row."""

    rows: Integers  # (output rows, inputs), UNMATCHED where an input has none
    prefixes: Integers  # the common prefix of each level
    best_cosine: float | None  # of any row with the reference's, under similarity alignment

    @property
    def prefix(self) -> int:
        """The rows that all inputs share."""
        return int(self.prefixes[-1])


def count_rows(halves: Halves) -> int:
    return len(next(iter(halves.values()), ()))


def finite_rows(values: Floats) -> Mask:
    """The rows that can be blended: those whose squared length is finite."""
    with np.errstate(all="ignore"):
        finite: Mask = np.isfinite(np.einsum("ij,ij->i", values, values))
    return finite


def _count_finite_halves(halves: Halves) -> Integers:
    counts = np.zeros(count_rows(halves), np.int64)
    for values in halves.values():
        counts += finite_rows(values)
    return counts


def _common_prefix(everyone: Sequence[Halves], members: Integers) -> int:
    inputs = [everyone[i] for i in members]
    if len(inputs) < 2:
        return 0
    shared = min(map(count_rows, inputs))
    return min(
        count_agreeing_rows([halves[key][:shared] for halves in inputs if key in halves])
        for key in {key for halves in inputs for key in halves}
    )


def _cosines(ours: Halves, theirs: Halves, start: int) -> Floats:
    keys = [key for key in ours if key in theirs]
    if not keys:
        shape = count_rows(ours) - start, count_rows(theirs) - start
        return np.full(shape, -np.inf, np.float32)
    left, right = (
        np.hstack([unit_rows(side[key][start:]) for key in keys]) for side in (ours, theirs)
    )
    left /= len(keys)
    cosines = left @ right.T
    cosines[cosines >= IDENTICAL] = 1
    return cosines


def _fill_damaged(partners: Integers, damaged: Mask, usable: Mask) -> None:
    """A row that is not finite resembles nothing, so it takes the nearest row that is left over."""
    free, places = usable.copy(), np.linspace(0, len(partners) - 1, len(usable))
    free[partners[partners != UNMATCHED]] = False
    for row in np.flatnonzero(damaged & (partners == UNMATCHED))[: free.sum()]:
        partners[row] = np.where(free, np.abs(places - row), np.inf).argmin()
        free[partners[row]] = False


def _drop_unusable(rows: Integers, finite: Sequence[Integers]) -> None:
    """Take rows with no finite half out of their groups. Of a group of such, the first stays."""
    kept = np.column_stack(
        [np.isin(used, np.flatnonzero(counts)) for used, counts in zip(rows.T, finite, strict=True)]
    )
    lost = np.flatnonzero(~kept.any(axis=1))
    kept[lost, (rows[lost] != UNMATCHED).argmax(axis=1)] = True
    rows[~kept] = UNMATCHED


def map_rows(inputs: Sequence[Halves], blender: Blender) -> Mapped:
    """Match every input to the first of the longest. An input with no halves matches nothing.

    A token has an effect however short its row is, so a faint input adds no rows.
    """
    counts, present = [count_rows(halves) for halves in inputs], presence(blender.priors)
    reference = max(range(len(inputs)), key=lambda i: (counts[i] > 0, present[i], counts[i]))
    prefixes = blender.find_prefixes(partial(_common_prefix, inputs))
    rows, best = np.full((counts[reference], len(inputs)), UNMATCHED), []
    finite = [_count_finite_halves(halves) for halves in inputs]
    for i, halves in enumerate(inputs):
        levels = zip(blender.levels, prefixes.tolist(), strict=True)
        prefix = next(length for level, length in levels if i in level.members)
        rows[:prefix, i] = np.arange(prefix)
        if i == reference or blender.settings.alignment_method == "index":
            partners = match_by_index(len(rows) - prefix, counts[i] - prefix)
        else:
            cosines = _cosines(inputs[reference], halves, prefix)
            ours, usable = finite[reference][prefix:], finite[i][prefix:] > 0
            cosines[ours == 0] = cosines[:, ~usable] = -np.inf
            partners = match_rows(cosines, blender.settings)
            _fill_damaged(partners, ours < len(inputs[reference]), usable)
            best.append(float(cosines.max(initial=-np.inf)))
        rows[prefix:, i] = np.where(partners == UNMATCHED, UNMATCHED, prefix + partners)
    _drop_unusable(rows[prefixes[-1] :], finite)
    return Mapped(rows, prefixes, max(filter(np.isfinite, best), default=None))


def blend_half(
    inputs: Sequence[Floats | None], zeros: Sequence[bool], mapped: Mapped, blender: Blender
) -> tuple[Floats, RowStatistics, Doubles]:
    """Return the rows, statistics, and the length of what each input adds to each row.

    An input that is None is left out or, if marked in `zeros`, joins every group as zeros.
    """
    first, prefix = next(values for values in inputs if values is not None), mapped.prefix
    out = np.zeros((len(mapped.rows), first.shape[1]), np.float32)
    out[:prefix] = first[:prefix]
    lined = [
        np.zeros(out.shape, np.float32)
        if values is None
        else values.take(rows, axis=0, mode="clip")
        for values, rows in zip(inputs, mapped.rows.T, strict=True)
    ]
    present = (mapped.rows != UNMATCHED) & [values is not None for values in inputs] | zeros
    parts = [(prefix + rows, members) for rows, members in split_by_presence(present[prefix:])]
    weights = np.zeros(mapped.rows.shape)
    weights[:prefix] = blender.priors / blender.priors.sum()
    row_stats = blender.blend_parts(CpuRows(lined, out), parts, weights_out=weights)
    row_stats.prefix_rows = prefix
    with np.errstate(all="ignore"):
        lengths = np.sqrt([np.einsum("ij,ij->i", rows, rows) for rows in lined]).T
    return out, row_stats, weights * np.nan_to_num(lengths, posinf=0)
