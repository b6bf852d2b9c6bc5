"""Planning a merge or a coalescing of embeddings.

How many rows the result has depends on their values, so here the planner does the arithmetic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from engine.execution.plan import Constant, Copy, Plan, Step
from engine.execution.workspace import overflow_error
from engine.files.header import StoredTensor, TensorSpec
from engine.files.model import has_rows
from engine.files.publish import Destination
from engine.methods.cwb.coalescing import THRESHOLD
from engine.methods.cwb.limits import Coalescing
from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import STORAGE, Stored, decode
from engine.numerics.conversion import narrow
from engine.numerics.rows import SavedDtypeOverflowError
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import (
    DISCARDED,
    EXCLUDED,
    Decision,
    check_mismatch,
    decide_drop,
    expected_inputs,
)
from engine.operations.merge.dense.step import refuse_unusable
from engine.operations.merge.embedding.frames import Frame
from engine.operations.merge.embedding.inputs import (
    SDXL_HALVES,
    check_width,
    group_keys,
    list_tensors,
    read_stored,
)
from engine.operations.merge.embedding.rows import Group, MergedRows, make_rows, no_partner_error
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

Holders = Mapping[str, Mapping[Input, StoredTensor]]  # by key, the inputs that have it


@dataclass
class _Planner:
    merge: Merge
    settings: Settings
    coalescing: Coalescing | None
    union: Holders
    tensor_plans: list[TensorPlan] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    made: list[MergedRows] = field(default_factory=list)

    def add(self, keys: Sequence[str], *, excluded: bool) -> None:
        """Copy or blend tensors that share their rows."""
        merge = self.merge
        if excluded:
            self._copy(keys, EXCLUDED)
            return
        lacking = {key: self._lacking(key) for key in keys}
        zeros = lacking if merge.mismatch == "zeros" else {key: [] for key in keys}
        tensors = {
            source: {key: self.union[key][source] for key in keys if source in self.union[key]}
            for source in merge.inputs
            if any(source in self.union[key] or source in zeros[key] for key in keys)
        }
        sources = list(tensors)
        if len(sources) == 1 < len(merge.inputs) and not self.coalescing:
            self._copy(keys, f"only in {sources[0].letter}")
            return
        made = make_rows(Group(keys, tensors, zeros), self.settings, self.coalescing)
        self.made.append(made)
        for key in keys:
            missing = ", ".join(source.letter for source in lacking[key])
            if zeros[key]:
                reason = f"with zeros for {missing}"
            elif missing:
                reason = f"without {missing}"
            elif len(self.union[key]) == len(merge.inputs):
                reason = "in every input"
            else:
                reason = "in some inputs"
            decision = Decision("blended", reason, sources, mismatched=bool(missing))
            self._add_blend(key, made, decision)

    def add_strays(self) -> None:
        """Copy Model A's tensors that have no rows. Another input's would stop some loaders."""
        seen = set(self.union)
        for source in self.merge.inputs:
            for key, tensor in source.model.tensors.items():
                if key in seen or has_rows(tensor):
                    continue
                seen.add(key)
                if self.merge.filters.verdict({key}) == "discard":
                    decision = Decision("dropped", DISCARDED)
                elif source is not self.merge.lead:
                    decision = Decision("dropped", "no rows, and not in A")
                else:
                    decision = Decision("copied", "no rows to blend", [source])
                    self.steps.append(Copy.of(key, tensor))
                self.tensor_plans.append(TensorPlan(tensor, decision))

    def _copy(self, keys: Sequence[str], reason: str) -> None:
        for key in keys:
            owner, tensor = next(iter(self.union[key].items()))
            spec = TensorSpec(key, tensor.dtype, tensor.shape)
            planned = TensorPlan(spec, Decision("copied", reason, [owner]))
            self._keep(planned, read_stored(owner.model, tensor))

    def _lacking(self, key: str) -> list[Input]:
        """The inputs that are expected to have a tensor, and do not."""
        shapes = {source: tensor.shape for source, tensor in self.union[key].items()}
        lacking = [source for source in expected_inputs(self.merge, shapes) if source not in shapes]
        check_mismatch(self.merge, key, shapes, lacking, "blend it from the other inputs")
        return lacking

    def _add_blend(self, key: str, made: MergedRows, decision: Decision) -> None:
        tensors = list(self.union[key].values())
        values, row_stats, frame = made.values[key], made.row_stats[key], made.frame
        if self.merge.mismatch == "error":
            refuse_unusable(row_stats, [self.union[key].get(source) for source in decision.sources])
        # A lone vector stays one, and a batch of one stays a batch.
        dimensions = max(len(tensors[0].shape), 1 if len(values) == 1 else 2)
        spec = TensorSpec(key, self._saved_dtype(tensors, frame), (1, *values.shape)[-dimensions:])
        stored = np.empty(values.shape, STORAGE[spec.dtype])
        try:
            narrow(values, stored)
        except SavedDtypeOverflowError:
            raise overflow_error(spec) from None
        if frame and frame.source.dtype == spec.dtype:
            stored[[0, -1]] = frame.stored
        elif frame and not np.array_equal(decode(stored[[0, -1]]), frame.rows):
            self.merge.warnings.append(f"The boundary rows of {key} are rounded to {spec.dtype}.")
        # The summary takes the copied rows off this share.
        copied = row_stats.prefix_rows + row_stats.anchor_rows
        share = (sum(row.kind == "blended" for row in made.rows.rows) + copied) / len(values)
        self._keep(TensorPlan(spec, decision, row_stats, len(values), share), stored)

    def _saved_dtype(self, tensors: Sequence[StoredTensor], frame: Frame | None) -> str:
        """Unless a dtype is asked for, one that holds the boundary rows as they are."""
        saving = self.merge.saving
        if frame is None:
            return saving.dtype_for(tensors)
        dtype = saving.dtype_for([*tensors, frame.source])
        is_free = saving.save_dtype == "auto" and saving.keeps_fp32
        return "F32" if is_free and {dtype, frame.source.dtype} == {"F16", "BF16"} else dtype

    def _keep(self, planned: TensorPlan, stored: Stored) -> None:
        self.tensor_plans.append(planned)
        self.steps.append(Constant(planned.tensor.name, stored.data.cast("B")))


def _union(merge: Merge) -> Holders:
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
    sources = {source.letter: source for source in merge.inputs}
    usage = Usage("rows")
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
        left = sum(row.kind != "boundary" for row in found.rows)
        if found.stopped and not found.joins:
            merge.warnings.append(f"No rows were joined: {found.stopped}.")
        elif 0 < target < left:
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
    if coalescing and coalescing.boundary_reference:
        merge.opened.protected.append(coalescing.boundary_reference)
    check_destination(merge.opened, path, {path: 0})
    planner = _Planner(merge, settings, coalescing, union)
    kept = {}  # each key's verdict
    for key, holders in union.items():
        verdict = merge.filters.verdict({key, *(tensor.name for tensor in holders.values())})
        dropped = decide_drop(verdict, holders)
        if dropped:
            planner.tensor_plans.append(TensorPlan(next(iter(holders.values())), dropped))
        else:
            kept[key] = verdict
    for keys in group_keys(list(kept)):
        planner.add(keys, excluded=any(kept[key] for key in keys))
    planner.add_strays()
    _check_outcome(planner)

    def report(destination: Destination) -> Report:
        summary = summarise(merge, destination, planner.tensor_plans, expects_most=not coalescing)
        summary.kind, summary.embeddings = "embedding", [made.rows for made in planner.made]
        for item in summary.inputs:
            item.kind = "embedding"
        return summary

    record = merge.record("coalesce" if coalescing else "merge")
    tensors = [p.tensor for p in planner.tensor_plans if p.decision.action != "dropped"]
    _warn_of_layout(merge, [tensor.name for tensor in tensors])
    layout = Layout(path, [weights_file(merge.opened, path, tensors, record)])
    return assemble_plan(merge.opened, layout, planner.steps, report, merge.options)
