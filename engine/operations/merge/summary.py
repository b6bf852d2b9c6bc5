"""From a planner's decisions, and what its steps saw, to a report."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from engine.errors import StudioError
from engine.files.header import TensorSpec
from engine.files.publish import Destination
from engine.methods.cwb.tally import Tally
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import EXCLUDED, Decision
from engine.operations.merge.report import InputSummary, Report, RowCounts, TensorSummary
from engine.units import count_of, format_share, some_of


@dataclass(frozen=True, slots=True)
class Fate:
    """What becomes of one tensor. `tally` is for the decision's sources, and counts its rows."""

    tensor: TensorSpec
    decision: Decision
    tally: Tally | None = None
    rows: int | None = None  # if not the length of its first axis
    blended_share: float = 1


def refuse_nothing_blended(merge: Merge, fates: Sequence[Fate]) -> None:
    """Refuse a result that would be Model A under another name."""
    if any(fate.decision.action == "blended" and not fate.decision.alone for fate in fates):
        return
    reasons = Counter(fate.decision.reason for fate in fates).most_common(3)
    causes = "; ".join(f"{count_of(count, 'tensor')}: {reason}" for reason, count in reasons)
    filtered = any("pattern" in reason for reason, _ in reasons)
    raise StudioError(
        f"{merge.inputs[0].model.path}: there is nothing to blend ({causes}). "
        + ("Narrow the patterns." if filtered else "Choose models of one kind and family.")
    )


def _blended_parameters(fate: Fate) -> int:
    if fate.decision.action != "blended":
        return 0
    kept_rows = fate.tally.prefix_rows + fate.tally.anchor_rows if fate.tally else 0
    rows = fate.rows or (fate.tensor.shape or (1,))[0]
    return round(fate.tensor.size * (fate.blended_share - kept_rows / rows))


def _parameters(fates: Sequence[Fate]) -> int:
    return sum(fate.tensor.size for fate in fates if fate.decision.action != "dropped")


def _warnings(merge: Merge, fates: Sequence[Fate], total: Tally) -> list[str]:
    warnings = [*merge.warnings, *merge.filters.warnings()]
    mismatched: dict[tuple[str, str], list[str]] = {}
    for fate in fates:
        if fate.decision.mismatched:
            mismatched.setdefault((fate.decision.action, fate.decision.reason), []).append(
                fate.tensor.name
            )
    for (action, reason), names in mismatched.items():
        outcome = f"kept unblended, as {reason}" if action == "copied" else f"blended {reason}"
        warnings.append(f"{count_of(len(names), 'tensor')} {outcome}: {some_of(names)}.")
    if total.unusable_rows.any():
        for source, rows in zip(merge.inputs, total.unusable_rows.tolist(), strict=True):
            if rows:
                names = [f.tensor.name for f in fates if _has_unusable_rows(f, source)]
                warnings.append(
                    f"{source.model.name} has NaN, infinity or values beyond 1e19 in "
                    f"{count_of(int(rows), 'row')} ({some_of(names)}). Those rows come from the "
                    "other inputs, or from the first where none has a usable one."
                )
    if merge.saving.save_dtype in {"fp16", "bf16"} and merge.saving.keeps_fp32:
        wide = sum(
            fate.decision.action == "blended" and fate.tensor.dtype == "F32" for fate in fates
        )
        if wide:
            warnings.append(
                f"{count_of(wide, 'tensor')} with an FP32 input kept in FP32. "
                f"Add --override-dtype for {merge.saving.save_dtype} throughout."
            )
    return warnings


def _little_blended(fates: Sequence[Fate], share: float) -> list[str]:
    excluded = sum(fate.tensor.size for fate in fates if fate.decision.reason == EXCLUDED)
    if 2 * sum(map(_blended_parameters, fates)) < _parameters(fates) - excluded:
        return [f"Only {format_share(share)} of the result's parameters are blended."]
    return []


def _has_unusable_rows(fate: Fate, source: Input) -> bool:
    if fate.tally is None or source not in fate.decision.sources:
        return False
    return bool(fate.tally.unusable_rows[fate.decision.sources.index(source)])


def _add_up(merge: Merge, fates: Sequence[Fate]) -> Tally:
    total = Tally(len(merge.inputs))
    for fate in fates:
        if fate.tally:
            everyone = len(fate.decision.sources) == total.inputs
            total.add(
                fate.tally,
                None if everyone else [merge.inputs.index(s) for s in fate.decision.sources],
            )
    return total


def _shares(fate: Fate) -> list[float] | None:
    """Each source's share in a tensor. A blend has none until it has run."""
    if fate.decision.action == "copied":
        return [1.0]
    if fate.tally and (total := fate.tally.shares.sum()):
        return [round(share / total, 6) for share in fate.tally.shares.tolist()]
    return None


def shares_of(tensors: Iterable[TensorSummary], letters: Sequence[str]) -> list[float | None]:
    """Each input's share in these tensors, every parameter counting alike."""
    sums = dict.fromkeys(letters, 0.0)
    for tensor in tensors:
        for letter, share in zip(tensor.sources, tensor.shares or (), strict=False):
            sums[letter] += share * math.prod(tensor.shape)
    total = sum(sums.values())
    return [part / total if total else None for part in sums.values()]


def _describe(fate: Fate) -> TensorSummary:
    weighed = fate.tally.means() if fate.tally and fate.tally.rows else None
    return TensorSummary(
        name=fate.tensor.name,
        dtype=fate.tensor.dtype,
        shape=fate.tensor.shape,
        action=fate.decision.action,
        reason=fate.decision.reason,
        sources=[source.letter for source in fate.decision.sources],
        mean_weights=[means[0] if means else None for means in weighed] if weighed else None,
        mean_similarities=[means[1] if means else None for means in weighed] if weighed else None,
        shares=_shares(fate),
    )


def summarise(
    merge: Merge,
    destination: Destination,
    fates: Sequence[Fate],
    *,
    expects_most: bool = True,
) -> Report:
    """Report on the plan and on what has run. With `expects_most`, blending little is warned of."""
    total = _add_up(merge, fates)
    parameters = _parameters(fates)
    share = sum(map(_blended_parameters, fates)) / parameters
    tensors = [_describe(fate) for fate in fates]
    has_run = total.shares.any()
    shares = shares_of(tensors if has_run else [], [source.letter for source in merge.inputs])
    inputs = [
        InputSummary(
            letter=source.letter,
            name=source.model.name,
            kind=source.identity.kind,
            family=source.identity.family,
            parameters=source.model.parameters,
            prior=source.prior,
            mean_weight=means[0] if means else None,
            mean_similarity=means[1] if means else None,
            share=own_share,
        )
        for source, means, own_share in zip(merge.inputs, total.means(), shares, strict=True)
    ]
    return Report(
        kind=merge.inputs[0].identity.kind if merge.stated_kind == "auto" else merge.stated_kind,
        output=destination.path.resolve().name,
        output_bytes=sum(destination.sizes.values()),
        parameters=parameters,
        blended_share=share,
        inputs=inputs,
        method=merge.method.name,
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
        warnings=_warnings(merge, fates, total)
        + (_little_blended(fates, share) if expects_most else []),
        tensors=tensors,
    )
