"""From a planner's decisions, and what its steps saw, to a report."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from engine.errors import StudioError
from engine.files.header import TensorSpec
from engine.files.publish import Destination
from engine.methods.statistics import RowStatistics
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import EXCLUDED, TAKEN, Decision
from engine.operations.merge.report import InputSummary, Report, RowCounts, TensorSummary
from engine.units import count_of, format_share, some_of


@dataclass(frozen=True, slots=True)
class TensorPlan:
    """What becomes of one tensor. `row_stats` is for the decision's sources."""

    tensor: TensorSpec
    decision: Decision
    row_stats: RowStatistics | None = None
    rows: int | None = None  # if not the length of its first axis
    blended_share: float = 1


def refuse_nothing_blended(merge: Merge, tensor_plans: Sequence[TensorPlan]) -> None:
    """Refuse a result that would be Model A under another name."""
    decisions = [planned.decision for planned in tensor_plans]
    if any(decision.action == "blended" and not decision.alone for decision in decisions):
        return
    reasons = Counter(decision.reason for decision in decisions).most_common(3)
    causes = "; ".join(f"{count_of(count, 'tensor')}: {reason}" for reason, count in reasons)
    filtered = any("pattern" in reason for reason, _ in reasons)
    raise StudioError(
        f"{merge.inputs[0].model.path}: there is nothing to blend ({causes}). "
        + ("Narrow the patterns." if filtered else "Choose models of one kind and family.")
    )


def _blended_parameters(planned: TensorPlan) -> int:
    if planned.decision.action != "blended":
        return 0
    row_stats = planned.row_stats
    kept_rows = row_stats.prefix_rows + row_stats.anchor_rows if row_stats else 0
    rows = planned.rows or (planned.tensor.shape or (1,))[0]
    return round(planned.tensor.size * (planned.blended_share - kept_rows / rows))


def _warnings(merge: Merge, tensor_plans: Sequence[TensorPlan], total: RowStatistics) -> list[str]:
    warnings = [*merge.warnings, *merge.filters.warnings(), *merge.weight_rules.warnings()]
    mismatched: dict[tuple[str, str], list[str]] = {}
    for planned in tensor_plans:
        if planned.decision.mismatched:
            key = planned.decision.action, planned.decision.reason
            mismatched.setdefault(key, []).append(planned.tensor.name)
    for (action, reason), names in mismatched.items():
        outcome = f"kept unblended, as {reason}" if action == "copied" else f"blended {reason}"
        warnings.append(f"{count_of(len(names), 'tensor')} {outcome}: {some_of(names)}.")
    for source, rows in zip(merge.inputs, total.unusable_rows.tolist(), strict=True):
        if rows:
            names = [f.tensor.name for f in tensor_plans if _has_unusable_rows(f, source)]
            or_base = " or the base" if merge.method.options().get("base") else ""
            warnings.append(
                f"{source.model.name}{or_base} has NaN, infinity or values beyond 1e19 in "
                f"{count_of(int(rows), 'row')} ({some_of(names)}). Those rows come from the "
                "other inputs, or from the first where none has a usable one."
            )
    if merge.saving.save_dtype in {"fp16", "bf16"} and merge.saving.keeps_fp32:
        wide = sum(
            planned.decision.action == "blended" and planned.tensor.dtype == "F32"
            for planned in tensor_plans
        )
        if wide:
            warnings.append(
                f"{count_of(wide, 'tensor')} with an FP32 input kept in FP32. "
                f"Add --override-dtype for {merge.saving.save_dtype} throughout."
            )
    return warnings


def _has_unusable_rows(planned: TensorPlan, source: Input) -> bool:
    if planned.row_stats is None or source not in planned.decision.sources:
        return False
    return bool(planned.row_stats.unusable_rows[planned.decision.sources.index(source)])


def _add_up(merge: Merge, tensor_plans: Sequence[TensorPlan]) -> RowStatistics:
    total = RowStatistics(len(merge.inputs))
    for planned in tensor_plans:
        if planned.row_stats:
            sources = planned.decision.sources
            places = [*map(merge.inputs.index, sources)] if len(sources) < total.inputs else None
            total.add(planned.row_stats, places)
    return total


def _shares(planned: TensorPlan) -> tuple[float, ...] | None:
    """Each source's share in a tensor. A blend has none until it has run."""
    if planned.decision.action == "copied":
        return (1.0,)
    if planned.row_stats and (total := float(planned.row_stats.shares.sum())):
        return tuple(round(share / total, 6) for share in planned.row_stats.shares.tolist())
    return None


def shares_of(tensors: Iterable[TensorSummary], letters: Sequence[str]) -> list[float | None]:
    """Each input's share in these tensors, every parameter counting alike."""
    sums = dict.fromkeys(letters, 0.0)
    for tensor in tensors:
        for letter, share in zip(tensor.sources, tensor.shares or (), strict=False):
            sums[letter] += share * math.prod(tensor.shape)
    total = sum(sums.values())
    return [part / total if total else None for part in sums.values()]


@cache
def _letters(joined: str) -> list[str]:
    """One list serves all the tensors that have these sources."""
    return list(joined)


def _describe(planned: TensorPlan) -> TensorSummary:
    tensor, decision, row_stats = planned.tensor, planned.decision, planned.row_stats
    weights = similarities = None
    if row_stats and row_stats.rows:
        weights, similarities = zip(*row_stats.means(), strict=True)
    return TensorSummary(
        name=tensor.name,
        dtype=tensor.dtype,
        shape=tensor.shape,
        action=decision.action,
        reason=decision.reason,
        sources=_letters("".join(source.letter for source in decision.sources)),
        mean_weights=weights,
        mean_similarities=similarities,
        shares=_shares(planned),
    )


def summarise(
    merge: Merge,
    destination: Destination,
    tensor_plans: Sequence[TensorPlan],
    *,
    expects_most: bool = True,
) -> Report:
    """Report on the plan and on what has run. With `expects_most`, blending little is warned of."""
    total = _add_up(merge, tensor_plans)
    parameters = sum(p.tensor.size for p in tensor_plans if p.decision.action != "dropped")
    excluded = sum(
        p.tensor.size for p in tensor_plans if p.decision.reason.startswith((EXCLUDED, TAKEN))
    )
    blended = sum(map(_blended_parameters, tensor_plans))
    share = blended / parameters
    warnings = _warnings(merge, tensor_plans, total)
    if expects_most and 2 * blended < parameters - excluded:
        warnings.append(f"Only {format_share(share)} of the result's parameters are blended.")
    tensors = [_describe(planned) for planned in tensor_plans]
    has_run, means = total.shares.any(), total.means()
    shares = shares_of(tensors if has_run else [], [source.letter for source in merge.inputs])
    inputs = [
        InputSummary(
            letter=source.letter,
            name=source.model.name,
            kind=source.identity.kind,
            family=source.identity.family,
            parameters=source.model.parameters,
            prior=source.prior,
            mean_weight=weight,
            mean_similarity=similarity,
            share=own_share,
        )
        for source, (weight, similarity), own_share in zip(merge.inputs, means, shares, strict=True)
    ]
    return Report(
        kind=merge.inputs[0].identity.kind if merge.stated_kind == "auto" else merge.stated_kind,
        output=destination.path.resolve().name,
        output_bytes=sum(destination.sizes.values()),
        parameters=parameters,
        blended_share=share,
        inputs=inputs,
        method=merge.method.name,
        method_options=merge.method_options(),
        preset=merge.preset,
        settings=merge.settings,
        device=merge.options.device,
        rows=RowCounts(
            weighed=total.rows,
            all_rejected=total.all_rejected,
            zero_weight=total.zero_sum,
            common_prefix=total.prefix_rows,
            not_finite=int(total.unusable_rows.sum()),
            no_usable_input=total.anchor_rows,
        ),
        warnings=warnings,
        rules=merge.weight_rules.reach(),
        tensors=tensors,
    )
