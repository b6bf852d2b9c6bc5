"""Planning a merge or a coalescing of embeddings.

How many rows the result has depends on their values, so here the planner does the arithmetic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Constant, Copy, Plan, Step
from engine.execution.workspace import overflow_error
from engine.files.header import StoredTensor, TensorSpec
from engine.files.model import has_rows
from engine.files.publish import Destination
from engine.methods.cwb.coalescing import THRESHOLD
from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import STORAGE, Stored, decode
from engine.numerics.conversion import narrow
from engine.numerics.rows import SavedDtypeOverflowError
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import DISCARDED, EXCLUDED, TOO_FAINT, Decision
from engine.operations.merge.dense.step import refuse_unusable
from engine.operations.merge.embedding.frames import Frame
from engine.operations.merge.embedding.inputs import (
    SDXL_HALVES,
    Tensors,
    check_width,
    group_keys,
    list_tensors,
    read_stored,
)
from engine.operations.merge.embedding.limits import Coalescing
from engine.operations.merge.embedding.rows import Group, Made, make_rows, no_partner_error
from engine.operations.merge.report import Report
from engine.operations.merge.summary import TensorPlan, refuse_nothing_blended, summarise
from engine.operations.merge.usage import Usage
from engine.operations.outputs import (
    Layout,
    assemble_plan,
    check_destination,
    file_path,
    weights_file,
)
from engine.units import count_of, some_of

Union = Mapping[str, Mapping[Input, StoredTensor]]


@dataclass
class _Planner:
    merge: Merge
    settings: Settings
    coalescing: Coalescing | None
    union: Union
    tensor_plans: list[TensorPlan] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    made: list[Made] = field(default_factory=list)

    def add(self, keys: Sequence[str], *, excluded: bool) -> None:
        merge = self.merge
        providers = [s for s in merge.inputs if any(s in self.union[key] for key in keys)]
        if excluded or (len(providers) == 1 < len(merge.inputs) and not self._makes_alone(keys)):
            for key in keys:
                owner, tensor = next(iter(self.union[key].items()))
                decision = Decision(
                    "copied", EXCLUDED if excluded else f"only in {owner.letter}", [owner]
                )
                self._keep(
                    TensorPlan(TensorSpec(key, tensor.dtype, tensor.shape), decision),
                    read_stored(owner.model, tensor),
                )
            return
        lacking = {key: self._lacking(key) for key in keys}
        zeros = {
            key: inputs if merge.mismatch == "zeros" else [] for key, inputs in lacking.items()
        }
        sources = [s for s in merge.inputs if s in providers or any(s in z for z in zeros.values())]
        tensors: dict[Input, Tensors] = {
            s: {k: self.union[k][s] for k in keys if s in self.union[k]} for s in sources
        }
        self.made.append(
            made := make_rows(Group(keys, tensors, zeros), self.settings, self.coalescing)
        )
        for key in keys:
            missing = ", ".join(source.letter for source in lacking[key])
            reason = (
                "in every input" if len(self.union[key]) == len(merge.inputs) else "in some inputs"
            )
            reason = (
                f"{'with zeros for' if zeros[key] else 'without'} {missing}" if missing else reason
            )
            self._add_blend(
                key, made, Decision("blended", reason, sources, mismatched=bool(missing))
            )

    def add_strays(self) -> None:
        """Copy Model A's tensors that have no rows. Another input's would stop some loaders."""
        seen = set(self.union)
        for source in self.merge.inputs:
            for key, tensor in source.model.tensors.items():
                if key in seen or has_rows(tensor):
                    continue
                seen.add(key)
                if self.merge.filters.verdict({key}) == "discard":
                    self.tensor_plans.append(TensorPlan(tensor, Decision("dropped", DISCARDED)))
                elif source is not self.merge.lead:
                    self.tensor_plans.append(
                        TensorPlan(tensor, Decision("dropped", "no rows, and not in A"))
                    )
                else:
                    self.tensor_plans.append(
                        TensorPlan(tensor, Decision("copied", "no rows to blend", [source]))
                    )
                    self.steps.append(Copy.of(key, tensor))

    def _makes_alone(self, keys: Sequence[str]) -> bool:
        """Whether a tensor that one input has is still coalesced, or blended with zeros."""
        diluted = any(map(self._lacking, keys)) and self.merge.mismatch == "zeros"
        return diluted or self.coalescing is not None

    def _lacking(self, key: str) -> list[Input]:
        """The inputs that lack one of Model A's tensors."""
        first, providers = self.merge.lead, self.union[key]
        lacking = [
            source for source in self.merge.inputs if source not in providers and first in providers
        ]
        if lacking and self.merge.mismatch == "error":
            raise StudioError(
                f"{lacking[0].model.path}: {key} is missing, but {first.model.name} has it. "
                "Exclude it, or use --mismatch skip to blend it from the other inputs."
            )
        return lacking

    def _add_blend(self, key: str, made: Made, decision: Decision) -> None:
        tensors, values, row_stats = (
            list(self.union[key].values()),
            made.values[key],
            made.factor_stats[key],
        )
        if self.merge.mismatch == "error":
            refuse_unusable(row_stats, [self.union[key].get(source) for source in decision.sources])
        # A lone vector stays one, and a batch of one stays a batch.
        dimensions = max(len(tensors[0].shape), 1 if len(values) == 1 else 2)
        spec = TensorSpec(
            key, self._saved_dtype(tensors, made.frame), (1, *values.shape)[-dimensions:]
        )
        stored = np.empty(values.shape, STORAGE[spec.dtype])
        try:
            narrow(values, stored)
        except SavedDtypeOverflowError:
            raise overflow_error(spec) from None
        if frame := made.frame:
            if frame.source.dtype == spec.dtype:
                stored[[0, -1]] = frame.stored
            elif not np.array_equal(decode(stored[[0, -1]]), frame.rows):
                self.merge.warnings.append(
                    f"The boundary rows of {key} are rounded to {spec.dtype}."
                )
        # The summary takes the copied rows off this share.
        copied = row_stats.prefix_rows + row_stats.anchor_rows
        share = (sum(row.kind == "blended" for row in made.rows.rows) + copied) / len(values)
        self._keep(TensorPlan(spec, decision, row_stats, len(values), share), stored)

    def _saved_dtype(self, tensors: Sequence[StoredTensor], frame: Frame | None) -> str:
        """Unless a dtype is asked for, one that holds the boundary rows as they are."""
        saving = self.merge.saving
        dtype = self.merge.saving.dtype_for([*tensors, frame.source] if frame else tensors)
        is_free = saving.save_dtype == "auto" and saving.keeps_fp32
        return (
            "F32" if frame and is_free and {dtype, frame.source.dtype} == {"F16", "BF16"} else dtype
        )

    def _keep(self, planned: TensorPlan, stored: Stored) -> None:
        self.tensor_plans.append(planned)
        self.steps.append(Constant(planned.tensor.name, stored.data.cast("B")))


def _union(merge: Merge) -> Union:
    union: dict[str, dict[Input, StoredTensor]] = {}
    for source, tensors in list_tensors(merge).items():
        for key, tensor in tensors.items():
            providers = union.setdefault(key, {})
            check_width(tensor, next(iter(providers.values()), tensor))
            providers[source] = tensor
    return union


def _check_outcome(planner: _Planner) -> None:
    merge, made = planner.merge, planner.made
    refuse_nothing_blended(merge, planner.tensor_plans)
    if len(merge.inputs) > 1 and not any(item.has_partners for item in made):
        raise no_partner_error(merge.inputs, made, planner.settings)
    target = planner.coalescing.target if planner.coalescing else 0
    sources, usage = {source.letter: source for source in merge.inputs}, Usage("rows")
    for found in (item.rows for item in made):
        for item in found.inputs:
            source = sources[item.letter]
            usage.add(source, item.rows - len(item.trimmed) - len(item.unmatched))
            usage.add(source, len(item.unmatched), "they resemble no row of the longest input")
            if item.unmatched:
                merge.warnings.append(
                    f"{count_of(len(item.unmatched), 'row')} of {source.model.name} found no "
                    "partner, and the result leaves them out."
                )
        lowest = min((join.cosine for join in found.joins), default=1)
        if lowest < THRESHOLD and planner.coalescing and planner.coalescing.threshold is None:
            merge.warnings.append(
                f"To reach the target, rows were joined whose cosine is as low as {lowest:.2f}. "
                f"--threshold {THRESHOLD} joins only rows that are alike."
            )
        if found.stopped and not found.joins:
            merge.warnings.append(f"No rows were joined: {found.stopped}.")
        elif 0 < target < (left := sum(row.kind != "boundary" for row in found.rows)):
            merge.warnings.append(f"{left:,} rows are left, not {target:,}: {found.stopped}.")
    usage.require_most(merge, "Pair the rows by position with --preset balanced_idx_mean")


def _warn_of_layout(merge: Merge, keys: Sequence[str]) -> None:
    added = [key for key in keys if key not in merge.inputs[0].model.tensors]
    if added and len(keys) > 1 and set(keys) != set(SDXL_HALVES):
        merge.warnings.append(
            f"The result also holds {some_of(added)}, which Model A lacks. Forge and "
            "diffusers load only one tensor, or SDXL's two: use --discard to leave others out."
        )


def plan_embedding(
    merge: Merge, settings: Settings, coalescing: Coalescing | None = None
) -> Plan[Report]:
    """Compute the result, and plan to write it."""
    if merge.options.device != "cpu":
        merge.options = replace(merge.options, device="cpu")
        merge.warnings.append("Embeddings are small, and are blended on the CPU.")
    path, union = file_path(merge.opened.request.output), _union(merge)
    reference = coalescing.boundary_reference if coalescing else None
    merge.opened.protected += [reference] if reference else []
    check_destination(merge.opened, path, {path: 0})
    planner = _Planner(merge, settings, coalescing, union)
    verdicts = {
        key: merge.filters.verdict({key, *(t.name for t in union[key].values())}) for key in union
    }
    kept = []
    for key, providers in union.items():
        only_faint = all(source.is_faint for source in providers)
        if verdicts[key] == "discard" or (only_faint and not verdicts[key]):
            decision = Decision("dropped", DISCARDED if verdicts[key] else TOO_FAINT)
            planner.tensor_plans.append(TensorPlan(next(iter(providers.values())), decision))
        else:
            kept.append(key)
    for keys in group_keys(kept):
        planner.add(keys, excluded=any(verdicts[key] for key in keys))
    planner.add_strays()
    _check_outcome(planner)

    def report(destination: Destination) -> Report:
        summary = summarise(merge, destination, planner.tensor_plans, expects_most=not coalescing)
        summary.kind, summary.embeddings = "embedding", [made.rows for made in planner.made]
        for item in summary.inputs:
            item.kind = "embedding"
        return summary

    record = merge.record("coalesce" if coalescing else "merge")
    tensors = [
        planned.tensor for planned in planner.tensor_plans if planned.decision.action != "dropped"
    ]
    _warn_of_layout(merge, [tensor.name for tensor in tensors])
    return assemble_plan(
        merge.opened,
        Layout(path, [weights_file(merge.opened, path, tensors, record)]),
        planner.steps,
        report,
        merge.options,
    )
