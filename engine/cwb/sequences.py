"""Merging sequences of rows of different lengths, as embeddings are.

A sequence may have several halves, as SDXL's has one for each encoder. Row i of all halves is one
token, so they share one mapping, found from the mean of their cosines.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.cwb.alignment import UNMATCHED, match_by_index, match_rows, unit_rows
from engine.cwb.arrays import Floats, Integers
from engine.cwb.blend import Blender, count_agreeing_rows, split_by_presence
from engine.cwb.cpu import CpuRows
from engine.cwb.tally import Tally

Halves = Mapping[str, Floats]


@dataclass(frozen=True)
class Mapped:
    """Which row of each input goes into each output row."""

    rows: Integers  # (output rows, inputs), UNMATCHED where an input has none
    prefix: int
    best_cosine: float | None  # of any row with the reference's, under similarity alignment


def count_rows(halves: Halves) -> int:
    return len(next(iter(halves.values()), ()))


def _common_prefix(inputs: Sequence[Halves], blender: Blender) -> int:
    if not blender.settings.preserve_common_prefix:
        return 0
    shared = min(map(count_rows, inputs))
    return min(
        count_agreeing_rows([halves[key][:shared] for halves in inputs if key in halves])
        for key in inputs[0]
    )


def _cosines(ours: Halves, theirs: Halves, start: int) -> Floats:
    keys = [key for key in ours if key in theirs]
    if not keys:
        return np.zeros((count_rows(ours) - start, 0), np.float32)
    left, right = (
        np.hstack([unit_rows(side[key][start:]) for key in keys]) for side in (ours, theirs)
    )
    left /= len(keys)
    return left @ right.T


def map_rows(inputs: Sequence[Halves], blender: Blender) -> Mapped:
    """Match every input to the first of the longest. An input with no halves matches nothing."""
    counts = [count_rows(halves) for halves in inputs]
    reference, prefix = counts.index(max(counts)), _common_prefix(inputs, blender)
    rows, best = np.full((max(counts), len(inputs)), UNMATCHED), []
    rows[:prefix] = np.arange(prefix)[:, None]
    for i, halves in enumerate(inputs):
        if i == reference or blender.settings.alignment_method == "index":
            partners = match_by_index(len(rows) - prefix, counts[i] - prefix)
        else:
            cosines = _cosines(inputs[reference], halves, prefix)
            partners = match_rows(cosines, blender.settings)
            best += [float(cosines.max())] if cosines.size else []
        rows[prefix:, i] = np.where(partners == UNMATCHED, UNMATCHED, prefix + partners)
    return Mapped(rows, prefix, max(best, default=None))


def blend_half(
    inputs: Sequence[Floats | None], zeros: Sequence[bool], mapped: Mapped, blender: Blender
) -> tuple[Floats, Tally]:
    """An input that is None is left out or, if marked in `zeros`, joins every group as zeros."""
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
    tally = blender.blend_parts(CpuRows(lined, out), parts)
    tally.prefix_rows = prefix
    return out, tally
