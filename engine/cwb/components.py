"""The `components` method: pair up the rank-one components of LoRAs, and blend each factor.

A factor is held with one component in each row, so `up` is transposed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from engine.cwb.alignment import UNMATCHED, match_by_index, match_by_similarity, to_cosines
from engine.cwb.arrays import Doubles, Floats, Integers
from engine.cwb.blend import Blender, count_agreeing_rows, split_by_presence
from engine.cwb.findings import PairFindings, SweepTable
from engine.cwb.formulas import Backend
from engine.cwb.sweep import Sweep
from engine.cwb.tally import Tally

Pair = tuple[Floats, Floats]  # down, then up


@dataclass(frozen=True)
class Stack:
    """The components of all inputs, one input after another. An explicit zero has rank 0."""

    factors: Pair
    grams: Pair  # every row's dot product with every row
    ranks: Sequence[int]

    @classmethod
    def of(cls, factors: Pair, ranks: Sequence[int], gram: Callable[[Floats], Floats]) -> "Stack":
        with np.errstate(all="ignore"):
            grams = gram(factors[0]), gram(factors[1])
        for table in grams:
            # Such rows are left out when blending, and here count as resembling nothing.
            if not (finite := np.isfinite(table.diagonal())).all():
                table[~finite] = table[:, ~finite] = 0
        return cls(factors, grams, ranks)

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(a, b) for a, b in pairwise(accumulate(self.ranks, initial=0))]

    def products(self, mixes: Pair) -> tuple[Doubles, Doubles]:
        """Measure a result whose factors are `mixes` times ours, without touching the factors.

        Returns the inner products of all weight changes, the result's last, and the size of each
        of the result's components.
        """
        against = [mix @ gram for mix, gram in zip(mixes, self.grams, strict=True)]
        own = (against[0] @ mixes[0].T) * (against[1] @ mixes[1].T)
        owners = np.repeat(np.eye(len(self.ranks), dtype=np.float32), self.ranks, axis=0)
        table = np.empty((len(self.ranks) + 1,) * 2)
        table[:-1, :-1] = owners.T @ (self.grams[0] * self.grams[1]) @ owners
        table[-1, :-1] = table[:-1, -1] = (against[0] * against[1]).sum(axis=0) @ owners
        table[-1, -1] = own.sum()
        return table, np.sqrt(np.abs(own.diagonal()), dtype=np.float64)


@dataclass
class _Alignment:
    """For each output component and input: a row of the stack or UNMATCHED, and its sign."""

    rows: Integers
    signs: Floats
    findings: PairFindings = field(default_factory=PairFindings)


def _common_prefix(stack: Stack) -> int:
    shared = min(stack.ranks)
    return min(
        count_agreeing_rows([factor[span][:shared] for span in stack.spans])
        for factor in stack.factors
    )


def _align(stack: Stack, prefix: int, blender: Blender) -> _Alignment:
    reference = stack.ranks.index(max(stack.ranks))
    ours = slice(stack.spans[reference].start + prefix, stack.spans[reference].stop)
    shape = ours.stop - ours.start, len(stack.ranks)
    aligned = _Alignment(np.full(shape, UNMATCHED), np.ones(shape, np.float32))
    aligned.rows[:, reference] = np.arange(ours.start, ours.stop)
    for i, span in enumerate(stack.spans):
        theirs = slice(span.start + prefix, span.stop)
        if i == reference or theirs.start >= theirs.stop:
            continue
        down, up = (
            to_cosines(gram[ours, theirs], gram.diagonal()[ours], gram.diagonal()[theirs])
            for gram in stack.grams
        )
        cosines = down * up
        by_similarity = blender.settings.alignment_method == "similarity"
        partners = (
            match_by_similarity(cosines, blender.settings)
            if by_similarity
            else match_by_index(*cosines.shape)
        )
        matched = (partners != UNMATCHED).nonzero()[0]
        cells = matched, partners[matched]
        aligned.rows[matched, i] = theirs.start + cells[1]
        if by_similarity:
            # Negating both vectors leaves a component as it is.
            aligned.signs[matched[(down[cells] < 0) & (up[cells] < 0)], i] = -1
        aligned.findings.add_candidates(cosines, cosines[cells])
    return aligned


def _gather(factor: Floats, rows: Integers, signs: Floats, out: Floats) -> Floats:
    """Put one input's rows in the order of the output. Where it has none, any row will do."""
    if rows[0] != UNMATCHED and (rows - rows[0] == np.arange(len(rows))).all() and signs.min() > 0:
        return factor[rows[0] : rows[-1] + 1]
    factor.take(rows, axis=0, out=out, mode="clip")
    return np.multiply(out, signs[:, None], out=out)


@dataclass(frozen=True)
class ComponentBlender:
    """`scratch(slot, shape)` lends an array."""

    blender: Blender
    backend: Backend
    scratch: Callable[[int, tuple[int, int]], Floats]
    sweep: Sweep | None = None

    def blend(self, stack: Stack, out: Pair) -> PairFindings:
        """Fill `out`, whose rank is the largest of the inputs'."""
        settings = self.blender.settings
        prefix = _common_prefix(stack) if settings.preserve_common_prefix else 0
        aligned = _align(stack, prefix, self.blender)
        findings, real = aligned.findings, aligned.rows != UNMATCHED
        groups = list(split_by_presence(real | (np.array(stack.ranks) == 0)))
        # The scale is that of the change, so it goes into one factor.
        unscaled = replace(self.blender, settings=settings.model_copy(update={"global_scale": 1.0}))
        mixes, sweeps = [], []
        for factor, result, blender in zip(
            stack.factors, out, (unscaled, self.blender), strict=True
        ):
            result[:prefix] = factor[:prefix]
            tally = Tally(len(stack.ranks), prefix_rows=prefix)
            weights = np.zeros(real.shape)
            if groups:
                rows = self.backend(self._line_up(stack, factor, aligned), result[prefix:])
                for chosen, members in groups:
                    part, shares = rows.part(chosen, members), np.zeros((len(chosen), len(members)))
                    tally.add(blender.among(members).blend(part, weights_out=shares), members)
                    weights[chosen[:, None], members] = shares
                    if self.sweep and len(members) > 1:
                        sweeps.append(self.sweep.run(part, blender.priors[members]))
            mix = np.zeros((len(result), len(factor)), np.float32)
            np.fill_diagonal(mix[:prefix], 1)
            mix[prefix + real.nonzero()[0], aligned.rows[real]] = (weights * aligned.signs)[real]
            mixes.append(mix)
            findings.tallies.append(tally)
        findings.sweep = SweepTable.combine(sweeps) if sweeps else None
        findings.products, sizes = stack.products((mixes[0], mixes[1]))
        own_sizes = np.sqrt(stack.grams[0].diagonal() * stack.grams[1].diagonal())
        members = real.sum(axis=1)
        means = (own_sizes[aligned.rows] * real).sum(axis=1) / (members + stack.ranks.count(0))
        findings.norm_ratios = sizes[prefix:][means > 0] / means[means > 0]
        findings.reference_only = int((members == 1).sum())
        return findings

    def _line_up(self, stack: Stack, factor: Floats, aligned: _Alignment) -> list[Floats]:
        shape = len(aligned.rows), factor.shape[1]
        return [
            _gather(factor, aligned.rows[:, i], aligned.signs[:, i], self.scratch(i, shape))
            if rank
            else np.zeros(shape, np.float32)
            for i, rank in enumerate(stack.ranks)
        ]


def keep_first_input(stack: Stack, out: Pair) -> PairFindings:
    """Copy the first input's pair, and measure it against the others."""
    rank = stack.ranks[0]
    out[0][:], out[1][:] = stack.factors[0][:rank], stack.factors[1][:rank]
    mix = np.eye(rank, sum(stack.ranks), dtype=np.float32)
    return PairFindings(products=stack.products((mix, mix))[0])
