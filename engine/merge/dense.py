"""Planning a merge of checkpoints, diffusion models or text encoders."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from engine.cwb.arrays import STORAGE
from engine.cwb.blend import Blender
from engine.cwb.settings import Settings
from engine.errors import StudioError
from engine.files.header import StoredTensor, TensorSpec
from engine.files.quantisation import is_low_bit
from engine.merge.dense_checks import check_related
from engine.merge.dense_names import is_mode_marker, is_schedule, respell
from engine.merge.dense_step import BlendTensor
from engine.merge.inputs import Input, Merge
from engine.merge.outputs import assemble_plan, component_prefix
from engine.merge.plan import Copy, Plan
from engine.merge.summary import Fate, refuse_nothing_blended, summarise
from engine.units import format_shape

Providers = Mapping[Input, StoredTensor]  # in input order; the first is the anchor


def _reason_to_copy(name: str, providers: Providers) -> str | None:
    """Why a tensor is not something to do arithmetic on."""
    if is_mode_marker(name):
        return "sampling mode marker"
    if is_schedule(name):
        return "noise schedule"
    if any(is_low_bit(tensor) for tensor in providers.values()):
        return "low-bit tensor"
    # Old merges turned position_ids into floats, and blending would turn 77 into 76.99.
    if name.endswith("position_ids") or any(t.dtype not in STORAGE for t in providers.values()):
        return "integer or boolean tensor"
    return None if next(iter(providers.values())).size else "empty tensor"


@dataclass(frozen=True)
class _Planner:
    merge: Merge
    settings: Settings

    def decide(self, name: str, providers: Providers) -> tuple[Fate, Copy | BlendTensor | None]:
        merge = self.merge
        owner, anchor = next(iter(providers.items()))
        unchanged = TensorSpec(name, anchor.dtype, anchor.shape)
        verdict = merge.filters.verdict({name, *(tensor.name for tensor in providers.values())})
        if (
            reason := "matches a discard pattern"
            if verdict == "discard"
            else self._orphaned(name, owner)
        ):
            return Fate(unchanged, "dropped", reason), None

        # Model A's tensors are expected in every input, and the others only where they are.
        expected = merge.inputs if owner is merge.inputs[0] else list(providers)
        fitting = {source: t for source, t in providers.items() if t.shape == anchor.shape}
        reason = "matches an exclude pattern" if verdict else _reason_to_copy(name, providers)
        if not reason and len(expected) == 1 < len(merge.inputs):
            reason = f"only in {owner.letter}"
        mismatch = "" if reason else self._mismatch(name, providers, expected)
        if reason or (mismatch and merge.request.mismatch == "skip"):
            fate = Fate(unchanged, "copied", reason or mismatch, [owner], mismatched=not reason)
            return fate, Copy.of(name, anchor)

        out = TensorSpec(name, merge.saved_dtype(list(fitting.values())), anchor.shape)
        blender = Blender(self.settings, np.array([source.prior for source in expected]))
        sources = [fitting.get(source) for source in expected]
        step = BlendTensor(sources, out, blender, strict=merge.request.mismatch == "error")
        shared = "in every input" if owner is merge.inputs[0] else "in several inputs, but not in A"
        reason = f"with zeros: {mismatch}" if mismatch else shared
        alone = len(fitting) == 1 < len(merge.inputs)
        return Fate(out, "blended", reason, expected, step.tally, bool(mismatch), alone), step

    def _orphaned(self, name: str, owner: Input) -> str | None:
        """Why a tensor that Model A lacks must not be added to it."""
        first = self.merge.inputs[0]
        if owner is first:
            return None
        if is_mode_marker(name):
            return "sampling mode marker that A lacks"
        prefix = component_prefix(self.merge, name)
        known = any(component.prefix == prefix for component in first.model.components)
        return None if known else "of a component that A lacks"

    def _mismatch(self, name: str, providers: Providers, expected: list[Input]) -> str:
        owner, anchor = next(iter(providers.items()))
        missing = [source for source in expected if source not in providers]
        misshapen = [source for source, t in providers.items() if t.shape != anchor.shape]
        if self.merge.request.mismatch == "error" and (missing or misshapen):
            culprit = (missing + misshapen)[0]
            found = "missing" if missing else format_shape(providers[culprit].shape)
            raise StudioError(
                f"{culprit.model.path}: {name} is {found}, but {owner.model.name} has it as "
                f"{format_shape(anchor.shape)}. Exclude it, or use --mismatch skip to keep that."
            )
        groups = {"missing from": missing, "another shape in": misshapen}
        return "; ".join(
            f"{label} {', '.join(source.letter for source in group)}"
            for label, group in groups.items()
            if group
        )


def _marker_warnings(merge: Merge, union: Mapping[str, Providers]) -> list[str]:
    return [
        f"The sampling mode marker {name} is only in "
        f"{', '.join(source.model.name for source in providers)}. The inputs may predict different "
        "things; the result follows Model A."
        for name, providers in union.items()
        if is_mode_marker(name) and len(providers) < len(merge.inputs)
    ]


def plan_dense(merge: Merge) -> Plan:
    """Decide for each tensor of the inputs' union whether it is blended, copied or dropped."""
    preset, settings = merge.choose_settings("dense")
    tables = {source: respell(source, merge.inputs[0]) for source in merge.inputs}
    check_related(merge, tables)
    union: dict[str, dict[Input, StoredTensor]] = {}
    for source, tensors in tables.items():
        for name, tensor in tensors.items():
            union.setdefault(name, {})[source] = tensor
    planner = _Planner(merge, settings)
    decisions = [planner.decide(name, providers) for name, providers in union.items()]
    fates = [fate for fate, _ in decisions]
    refuse_nothing_blended(merge, fates)
    merge.warnings += _marker_warnings(merge, union)
    return assemble_plan(
        merge,
        [fate.tensor for fate in fates if fate.action != "dropped"],
        [step for _, step in decisions if step],
        merge.record("cwb_tensor_merge", settings),
        lambda destination: summarise(merge, destination, preset, settings, fates),
    )
