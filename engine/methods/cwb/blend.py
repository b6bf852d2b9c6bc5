"""Blending aligned rows: measure, weigh, mix."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.methods.cwb.settings import Settings
from engine.methods.cwb.tally import Tally
from engine.numerics.arrays import Doubles, Integers, Mask, Stored, decode
from engine.numerics.formulas import Backend, Rows
from engine.numerics.rows import MAX_TILE_ROWS, check_range, keep_rows

_FIRST = np.zeros(1, np.int64)


def split_by_presence(present: Mask) -> Iterator[tuple[Integers, Integers]]:
    """Yield (rows, inputs) for each set of inputs that some rows of `present` share."""
    codes = present @ (1 << np.arange(present.shape[1]))
    for code in sorted(set(codes.tolist())):
        rows = (codes == code).nonzero()[0]
        yield rows, present[rows[0]].nonzero()[0]


def count_agreeing_rows(inputs: Sequence[Stored]) -> int:
    """Count the leading rows on which every input is as good as equal to the first."""
    anchor = decode(inputs[0])
    agree = np.ones(len(anchor), bool)
    for stored in inputs[1:]:
        values = decode(stored)
        with np.errstate(invalid="ignore", over="ignore"):
            agree &= (np.abs(values - anchor) <= 1e-6 + 1e-5 * np.abs(values)).all(axis=1)
    return len(agree) if agree.all() else int(agree.argmin())


def _all_finite(sums: Doubles) -> bool:
    return not np.count_nonzero(~np.isfinite(sums))  # quicker than all() on small arrays


@dataclass(frozen=True, slots=True)
class Blender:
    """The settings of a blend, with the prior of each input. The first input is the anchor."""

    settings: Settings
    priors: Doubles
    most_from_gram: int = 5  # for more inputs, all their dot products cost more than a second pass

    def blend(
        self, rows: Rows, *, weighed: bool = True, weights_out: Doubles | None = None
    ) -> Tally:
        """Blend every row. An input's row that is not finite is left out of its group.

        Without `weighed` the result is the consensus itself, as for scalars and 1-D tensors.
        `weights_out`, zeros at first, receives what each input's row was multiplied by.
        """
        sums, inputs = rows.run(self._first_pass()), len(self.priors)
        if _all_finite(sums) or (usable := np.isfinite(sums[:, :inputs])).all():
            tally, weights = (
                self._mix(rows, sums) if weighed and inputs > 1 else self._centre(rows, len(sums))
            )
            if weights_out is not None:
                weights_out[:] = weights
            return tally
        tally = self.blend_parts(
            rows, split_by_presence(usable), weighed=weighed, weights_out=weights_out
        )
        tally.unusable_rows[:] = (~usable).sum(axis=0)
        return tally

    def blend_parts(
        self,
        rows: Rows,
        parts: Iterable[tuple[Integers, Integers]],
        *,
        weighed: bool = True,
        weights_out: Doubles | None = None,
    ) -> Tally:
        """Blend each set of rows from its own inputs. Rows that have none are the anchor's."""
        tally = Tally(len(self.priors))
        for chosen, members in parts:
            if not len(members):
                keep_rows(rows.part(chosen, _FIRST), len(chosen))
                tally.anchor_rows += len(chosen)
                continue
            part, weights = rows.part(chosen, members), np.zeros((len(chosen), len(members)))
            among = Blender(self.settings, self.priors[members])
            tally.add(among.blend(part, weighed=weighed, weights_out=weights), members)
            if weights_out is not None:
                weights_out[chosen[:, None], members] = weights
        return tally

    def count_prefix(self, inputs: Sequence[Stored]) -> int:
        return count_agreeing_rows(inputs) if self.settings.preserve_common_prefix else 0

    def blend_after(self, rows: Rows, prefix: int, count: int) -> Tally:
        """Copy the first `prefix` of `count` rows from the anchor, and blend the rest."""
        if not prefix:
            return self.blend(rows)
        keep_rows(rows.part(np.arange(prefix), _FIRST), prefix)
        tally = Tally(len(self.priors), prefix_rows=prefix)
        if prefix < count:
            tally.add(self.blend(rows.part(np.arange(prefix, count), np.arange(tally.inputs))))
        return tally

    def blend_values(self, backend: Backend, inputs: Sequence[Stored], out: Stored) -> Tally:
        """Blend flat arrays element by element."""
        line = backend([array.reshape(1, -1) for array in inputs], out.reshape(1, -1))
        if _all_finite(line.run(self._first_pass())):
            return self._centre(line, 1)[0]
        tally = Tally(len(inputs))
        for start in range(0, out.size, MAX_TILE_ROWS):
            *columns, result = (a.reshape(-1, 1)[start:][:MAX_TILE_ROWS] for a in (*inputs, out))
            tally.add(self.blend(backend(columns, result), weighed=False))
        return tally

    def _first_pass(self) -> str:
        """The cheapest formula that can weigh. Each one's sums start with the squared lengths."""
        few = len(self.priors) <= self.most_from_gram
        return "gram" if self._consensus() == "mean" and few else self._measure()

    def _measure(self) -> str:
        return f"measure_{self._consensus()}"

    def _consensus(self) -> str:
        consensus = self.settings.consensus_type
        return "mean" if consensus == "median" and len(self.priors) <= 2 else consensus

    def _centre(self, rows: Rows, count: int) -> tuple[Tally, Doubles]:
        if self._consensus() == "mean":
            # The median of two is their midpoint, whatever their priors.
            shares = (
                self.priors if self.settings.consensus_type == "mean" else np.ones_like(self.priors)
            )
            formula, weights = "mix", shares / shares.sum()
        else:
            formula, weights = f"scaled_{self._consensus()}", np.ones_like(self.priors)
        weights = (weights * self.settings.global_scale)[None].repeat(count, axis=0)
        check_range(rows.run(formula, weights, store=True))
        return Tally(len(self.priors)), weights

    def _mix(self, rows: Rows, sums: Doubles) -> tuple[Tally, Doubles]:
        # Imported here, so that planning needs no Numba.
        from engine.methods.cwb.weights import ALL_REJECTED, ZERO_SUM, rule_of, weigh

        settings, from_gram = self.settings, self._first_pass() == "gram"
        weighing = weigh(sums, self.priors, rule_of(settings), from_gram=from_gram)
        if not weighing.exact:
            weighing, from_gram = (
                weigh(rows.run(self._measure()), self.priors, rule_of(settings)),
                False,
            )
        weights = weighing.weights * settings.global_scale
        if settings.rescale_norm:
            wanted, found = weighing.lengths, weighing.mixed_lengths
            if not from_gram:
                found = np.sqrt(rows.run("length", weighing.weights))
            # Where the inputs cancel, what is left is rounding, and has no direction to keep.
            found[found <= 1e-6 * wanted] = np.nan
            np.multiply(weights, wanted / found, out=weights, where=found > 0)
        check_range(rows.run("mix", weights, store=True))
        outcomes = weighing.outcomes.tolist()
        tally = Tally(len(self.priors), len(sums), outcomes[ALL_REJECTED], outcomes[ZERO_SUM])
        tally.table[:3] = weighing.totals
        return tally, weights
