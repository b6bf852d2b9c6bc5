"""Blending aligned rows: measure, weigh, mix."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from engine.methods.cwb.consensus import MEASURE, NESTED, SCALED, cheapest_consensus
from engine.methods.cwb.priors import Level, split_into_levels
from engine.methods.cwb.settings import Settings
from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Integers, Stored, decode
from engine.numerics.formulas import GRAM, LENGTH, MIX, Backend, Formula, Rows
from engine.numerics.rows import check_range, keep_rows, split_by_presence, vector_as_rows

_FIRST = np.zeros(1, np.int64)


def count_agreeing_rows(inputs: Sequence[Stored]) -> int:
    """Count the leading rows on which every input is as good as equal to the first."""
    anchor = decode(inputs[0])
    agree = np.ones(len(anchor), bool)
    for stored in inputs[1:]:
        values = decode(stored)
        with np.errstate(invalid="ignore", over="ignore"):
            agree &= (np.abs(values - anchor) <= 1e-6 + 1e-5 * np.abs(values)).all(axis=1)
    return len(agree) if agree.all() else int(agree.argmin())


@lru_cache(maxsize=256)
def _levels_of(priors: tuple[float, ...]) -> list[Level]:
    """A blender is made for each layer, and each set of its inputs."""
    return split_into_levels(np.array(priors))


def _all_finite(sums: Doubles) -> bool:
    return not np.count_nonzero(~np.isfinite(sums))  # quicker than all() on small arrays


@dataclass(frozen=True, slots=True)
class Blender:
    """The settings of a blend, with the prior of each input. The first input is the anchor."""

    settings: Settings
    priors: Doubles
    most_from_gram: int = 5  # for more inputs, all their dot products cost more than a second pass
    levels: list[Level] = field(init=False)  # only one, unless an input is faint

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", _levels_of(tuple(self.priors.tolist())))

    def blend(
        self,
        rows: Rows,
        *,
        weighed: bool = True,
        scales: Doubles | None = None,
        weights_out: Doubles | None = None,
    ) -> RowStatistics:
        """Blend every row. An input's row that is not finite is left out of its group.

        Without `weighed` the result is the consensus itself, as for scalars and 1-D tensors.
        `scales` has a factor for each row, in place of the global scale.
        `weights_out`, zeros at first, receives what each input's row was multiplied by.
        """
        # Imported here, so that planning needs no Numba.
        from engine.methods.shares import add_shares

        sums, inputs = rows.run(self._first_pass()), len(self.priors)
        if _all_finite(sums) or (usable := np.isfinite(sums[:, :inputs])).all():
            scale = self.settings.global_scale if scales is None else scales[:, None]
            if weighed and inputs > 1:
                row_stats, weights = self._weigh_levels(rows, sums, scale)
                check_range(rows.run(MIX, weights, store=True))
            else:
                row_stats, weights = RowStatistics(inputs), self._centre(rows, len(sums), scale)
            add_shares(sums, weights, row_stats.shares)
            if weights_out is not None:
                weights_out[:] = weights
            return row_stats
        row_stats = self.blend_parts(
            rows, split_by_presence(usable), weighed=weighed, scales=scales, weights_out=weights_out
        )
        row_stats.unusable_rows[:] = (~usable).sum(axis=0)
        return row_stats

    def blend_parts(
        self,
        rows: Rows,
        parts: Iterable[tuple[Integers, Integers]],
        *,
        weighed: bool = True,
        scales: Doubles | None = None,
        weights_out: Doubles | None = None,
    ) -> RowStatistics:
        """Blend each set of rows from its own inputs. Rows that have none are the anchor's."""
        row_stats = RowStatistics(len(self.priors))
        for chosen, members in parts:
            if not len(members):
                keep_rows(rows.part(chosen, _FIRST), len(chosen))
                row_stats.anchor_rows += len(chosen)
                continue
            weights = np.zeros((len(chosen), len(members)))
            found = Blender(self.settings, self.priors[members]).blend(
                rows.part(chosen, members),
                weighed=weighed,
                scales=None if scales is None else scales[chosen],
                weights_out=weights,
            )
            row_stats.add(found, members)
            if weights_out is not None:
                weights_out[chosen[:, None], members] = weights
        return row_stats

    def find_prefixes(self, count_among: Callable[[Integers], int]) -> Integers:
        """Each level's common prefix. The last is that of all inputs, and so the shortest."""
        if not self.settings.preserve_common_prefix:
            return np.zeros(len(self.levels), np.int64)
        return np.minimum.accumulate([count_among(level.members) for level in self.levels])

    def count_prefix(self, inputs: Sequence[Stored]) -> Integers:
        return self.find_prefixes(lambda members: count_agreeing_rows([inputs[i] for i in members]))

    def row_scales(self, prefixes: Integers, count: int) -> Doubles:
        """The global scale for each of `count` rows. No level scales its common prefix."""
        scale = self.settings.global_scale
        scales = np.full(count, scale, np.float64)
        for level, prefix in zip(self.levels, prefixes.clip(0), strict=True):
            scales[:prefix] += level.fraction * (1 - scale)
        scales[: max(prefixes[-1], 0)] = 1
        return scales

    def blend_after(
        self, rows: Rows, prefixes: Integers, count: int, weights_out: Doubles | None = None
    ) -> RowStatistics:
        """Copy from the anchor those of `count` rows that all inputs share, and blend the rest."""
        if prefixes[0] <= 0:
            return self.blend(rows, weights_out=weights_out)
        kept = min(max(int(prefixes[-1]), 0), count)
        row_stats = RowStatistics(len(self.priors), prefix_rows=kept)
        row_stats.shares[:] = kept * self.priors / self.priors.sum()  # they belong to all inputs
        if kept:
            keep_rows(rows.part(np.arange(kept), _FIRST), kept)
        if weights_out is not None:
            weights_out[:kept, 0] = 1
            weights_out = weights_out[kept:]
        if kept < count:
            rest = rows.part(np.arange(kept, count), np.arange(row_stats.inputs))
            scales = self.row_scales(prefixes, count)[kept:]
            row_stats.add(self.blend(rest, scales=scales, weights_out=weights_out))
        return row_stats

    def blend_values(
        self, backend: Backend, inputs: Sequence[Stored], out: Stored
    ) -> RowStatistics:
        """Blend flat arrays element by element."""
        row_stats = RowStatistics(len(inputs))
        for rows, _ in vector_as_rows(backend, inputs, out):
            row_stats.add(self.blend(rows, weighed=False))
        return row_stats

    def _first_pass(self) -> Formula:
        """The cheapest formula that can weigh. Each one's sums start with the squared lengths."""
        few = len(self.priors) <= self.most_from_gram
        return GRAM if self._consensus() == "mean" and few else MEASURE[self._consensus()]

    def _consensus(self) -> str:
        return cheapest_consensus(self.settings.consensus_type, len(self.priors))

    def _centre(self, rows: Rows, count: int, scale: float | Doubles) -> Doubles:
        """Store the consensus by the priors, and return the weights that they stand for."""
        consensus, scales = self._consensus(), np.ones((count, 1)) * scale
        weights: Doubles = self.priors / self.priors.sum() * scales
        if consensus == "mean":
            stored = rows.run(MIX, weights, store=True)
        elif self.priors.min() == self.priors.max():
            stored = rows.run(SCALED[consensus], np.ones_like(weights) * scale, store=True)
        else:
            # A median knows only equal priors, so these are taken apart into equal ones.
            fractions = np.zeros(len(self.priors))
            for level in split_into_levels(self.priors, floor=1):
                fractions[len(level.members) - 1] = level.fraction
            heaviest_first = rows.part(np.arange(count), np.argsort(-self.priors))
            stored = heaviest_first.run(NESTED[consensus], fractions * scales, store=True)
        check_range(stored)
        return weights

    def _weigh_levels(
        self, rows: Rows, sums: Doubles, scale: float | Doubles
    ) -> tuple[RowStatistics, Doubles]:
        """Mix the weights of the levels. Similarities and fallbacks are those among all inputs."""
        if len(self.levels) == 1:
            return self._weigh(rows, sums, scale)
        *partial, everyone = self.levels
        row_stats, weights = replace(self, priors=everyone.priors)._weigh(rows, sums, scale)
        weights *= everyone.fraction
        row_stats.table[1] *= everyone.fraction
        for members, priors, fraction in partial:
            if len(members) == 1:
                weights[:, members[0], None] += fraction * scale
                row_stats.table[1, members[0]] += fraction * len(sums)
                continue
            among, part = replace(self, priors=priors), rows.part(np.arange(len(sums)), members)
            found, level_weights = among._weigh(part, part.run(among._first_pass()), scale)
            weights[:, members] += fraction * level_weights
            row_stats.table[1, members] += fraction * found.table[1]
        return row_stats, weights

    def _weigh(
        self, rows: Rows, sums: Doubles, scale: float | Doubles
    ) -> tuple[RowStatistics, Doubles]:
        from engine.methods.cwb.weights import ALL_REJECTED, ZERO_SUM, rule_of, weigh

        settings, from_gram = self.settings, self._first_pass() is GRAM
        weighing = weigh(sums, self.priors, rule_of(settings), from_gram=from_gram)
        if not weighing.exact:
            weighing = weigh(rows.run(MEASURE[self._consensus()]), self.priors, rule_of(settings))
            from_gram = False
        weights = weighing.weights * scale
        if settings.rescale_norm:
            wanted, found = weighing.lengths, weighing.mixed_lengths
            if not from_gram:
                found = np.sqrt(rows.run(LENGTH, weighing.weights))
            # Where the inputs cancel, what is left is rounding, and has no direction to keep.
            found[found <= 1e-6 * wanted] = np.nan
            np.multiply(weights, wanted / found, out=weights, where=found > 0)
        outcomes = weighing.outcomes.tolist()
        row_stats = RowStatistics(
            len(self.priors), len(sums), outcomes[ALL_REJECTED], outcomes[ZERO_SUM]
        )
        row_stats.table[:3] = weighing.totals
        return row_stats, weights
