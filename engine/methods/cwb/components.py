"""The `components` method: pair up the rank-one components of LoRAs, and blend each factor.

A factor is held with one component in each row, so `up` is transposed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from engine.methods.cwb.alignment import UNMATCHED, cosines_between, match_rows
from engine.methods.cwb.blend import Blender, count_agreeing_rows
from engine.methods.cwb.priors import presence
from engine.methods.cwb.products import measure_result
from engine.methods.cwb.sweep import Sweep
from engine.methods.statistics import LayerStatistics, SweepTable
from engine.numerics.arrays import Floats, Integers
from engine.numerics.deltas import rank_spans
from engine.numerics.formulas import Backend
from engine.numerics.rows import split_by_presence

Pair = tuple[Floats, Floats]  # down, then up


@dataclass(frozen=True)
class Stack:
    """The components of all inputs, one input after another. An explicit zero has rank 0."""

    factors: Pair
    grams: Pair  # every row's dot product with every row
    ranks: list[int]

    @classmethod
    def of(cls, factors: Pair, ranks: list[int], gram: Callable[[Floats], Floats]) -> "Stack":
        with np.errstate(all="ignore"):
            grams = gram(factors[0]), gram(factors[1])
        for table in grams:
            # Such rows are left out when blending, and here count as resembling nothing.
            if not math.isfinite(table.diagonal().max()):
                finite = np.isfinite(table.diagonal())
                table[~finite] = table[:, ~finite] = 0
        return cls(factors, grams, ranks)

    @property
    def owners(self) -> Integers:
        """The input that each row is from."""
        return np.arange(len(self.ranks)).repeat(self.ranks)

    @cached_property
    def spans(self) -> list[slice]:
        return rank_spans(self.ranks)


@dataclass(slots=True)
class _Alignment:
    """For each output component and input: a row of the stack or UNMATCHED, and its sign."""

    rows: Integers
    signs: Floats
    layer_stats: LayerStatistics
    in_order: int | None  # the input whose components are the output's, one for one


def _common_prefix(stack: Stack, members: Integers) -> int:
    shared = min(stack.ranks[i] for i in members)
    return min(
        count_agreeing_rows([factor[stack.spans[i]][:shared] for i in members])
        for factor in stack.factors
    )


def _align(stack: Stack, blender: Blender, prefixes: Integers) -> _Alignment:
    """Match each input to the components so far, starting with the largest that is not faint.

    Faint inputs come last, so that they change nothing for the others. One of a larger rank adds
    as many of its unmatched components as that makes room for.
    """
    settings, layer_stats = blender.settings, LayerStatistics()
    shape = max(stack.ranks), len(stack.ranks)
    rows, signs = np.full(shape, UNMATCHED), np.ones(shape, np.float32)
    leaders, seen = np.empty(0, np.int64), set[int]()  # the first row that each component was given
    for level, prefix in zip(blender.levels, prefixes.tolist(), strict=True):
        newcomers = [i for i in level.members.tolist() if i not in seen]
        seen.update(newcomers)
        for i in sorted(newcomers, key=lambda i: -stack.ranks[i]):
            span = stack.spans[i]
            shared = min(prefix, len(leaders))
            rows[:shared, i] = span.start + np.arange(shared)
            ours, theirs = leaders[shared:], slice(span.start + shared, span.stop)
            if len(ours) and theirs.start < theirs.stop:
                down, up = (cosines_between(gram, ours, theirs) for gram in stack.grams)
                cosines = np.ascontiguousarray(down * up)
                partners = match_rows(cosines, settings)
                matched = (partners != UNMATCHED).nonzero()[0]
                cells = matched, partners[matched]
                rows[shared + matched, i] = theirs.start + cells[1]
                if settings.alignment_method == "similarity":
                    # Negating both vectors leaves a component as it is.
                    signs[shared + matched[np.maximum(down, up)[cells] < 0], i] = -1
                layer_stats.add_candidates(cosines, cosines[cells])
            if stack.ranks[i] > len(leaders):
                free = np.ones(stack.ranks[i], bool)
                free[rows[rows[:, i] != UNMATCHED, i] - span.start] = False
                added = span.start + free.nonzero()[0][: stack.ranks[i] - len(leaders)]
                rows[len(leaders) : stack.ranks[i], i] = added
                leaders = np.concatenate([leaders, added])
    # What all inputs share is the first one's.
    rows[: prefixes[-1], 1:] = UNMATCHED
    in_order = stack.ranks.index(shape[0]) if len(blender.levels) == 1 else None
    return _Alignment(rows, signs, layer_stats, in_order)


@dataclass(frozen=True, slots=True)
class ComponentBlender:
    """Aligns and blends the components of one layer. `scratch(slot, shape)` lends an array."""

    blender: Blender
    backend: Backend
    scratch: Callable[[int, tuple[int, int]], Floats]
    sweep: Sweep | None = None

    def blend(self, stack: Stack, out: Pair) -> LayerStatistics:
        """Fill `out`, whose rank is the largest of the inputs'."""
        blender = self.blender
        prefixes = blender.find_prefixes(partial(_common_prefix, stack))
        prefix = int(prefixes[-1])
        aligned = _align(stack, blender, prefixes)
        layer_stats = aligned.layer_stats
        present = aligned.rows[prefix:] != UNMATCHED
        layer_stats.reference_only = int(np.count_nonzero(present.sum(axis=1) == 1))
        present[:, [i for i, rank in enumerate(stack.ranks) if not rank]] = True
        groups = [(prefix + chosen, members) for chosen, members in split_by_presence(present)]
        weights, sweeps = np.zeros((2, *aligned.rows.shape)), []
        weights[:, :prefix, 0] = 1
        # The scale is that of the delta, so it goes into one factor.
        scales = np.ones((2, len(aligned.rows)))
        scales[1] = blender.row_scales(prefixes, len(aligned.rows))
        if len(blender.levels) > 1:  # a component that only faint inputs have fades with them
            scales[1, prefix:] *= (present * presence(blender.priors)).max(axis=1)
        for factor, result, scale, used in zip(stack.factors, out, scales, weights, strict=True):
            result[:prefix] = factor[:prefix]
            rows = self.backend(self._line_up(stack, factor, aligned), result)
            row_stats = blender.blend_parts(rows, groups, scales=scale, weights_out=used)
            row_stats.prefix_rows = prefix
            layer_stats.factor_stats.append(row_stats)
            for chosen, members in groups:
                if self.sweep and len(members) > 1:
                    part = rows.part(chosen, members)
                    sweeps.append(self.sweep.run(part, blender.priors[members]))
        layer_stats.sweep = SweepTable.combine(sweeps) if sweeps else None
        weights *= aligned.signs * (aligned.rows != UNMATCHED)
        layer_stats.products, ratios = measure_result(
            *stack.grams, stack.owners, aligned.rows, weights
        )
        ratios = ratios[prefix:] * present.sum(axis=1)
        layer_stats.norm_ratios = ratios[np.isfinite(ratios)]
        return layer_stats

    def _line_up(self, stack: Stack, factor: Floats, aligned: _Alignment) -> list[Floats]:
        """Put each input's rows in the order of the output. Where it has none, any row will do."""
        shape, lined = (len(aligned.rows), factor.shape[1]), []
        for i, rank in enumerate(stack.ranks):
            if i == aligned.in_order:
                lined.append(factor[stack.spans[i]])
            elif rank:
                rows = factor.take(aligned.rows[:, i], 0, self.scratch(i, shape), mode="clip")
                for flipped in np.flatnonzero(aligned.signs[:, i] < 0):
                    rows[flipped] *= -1
                lined.append(rows)
            else:
                lined.append(np.zeros(shape, np.float32))
        return lined


def keep_first_input(stack: Stack, out: Pair) -> LayerStatistics:
    """Copy the first input's pair, and measure it against the others."""
    rank = stack.ranks[0]
    out[0][:], out[1][:] = stack.factors[0][:rank], stack.factors[1][:rank]
    rows = np.full((rank, len(stack.ranks)), UNMATCHED)
    weights = np.zeros((2, *rows.shape))
    rows[:, 0], weights[:, :, 0] = np.arange(rank), 1
    return LayerStatistics(products=measure_result(*stack.grams, stack.owners, rows, weights)[0])
