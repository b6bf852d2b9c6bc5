"""Planning a merge of checkpoints, diffusion models or text encoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Copy, Plan, Step
from engine.files.header import StoredTensor, TensorSpec
from engine.files.quantisation import is_low_bit
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.settings import Settings
from engine.numerics.arrays import STORAGE
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import Decision, decide
from engine.operations.merge.dense.checks import check_related
from engine.operations.merge.dense.names import is_mode_marker, is_schedule, respell
from engine.operations.merge.dense.step import BlendTensor
from engine.operations.merge.report import Report
from engine.operations.merge.summary import Fate, refuse_nothing_blended, summarise
from engine.operations.model_files import component_prefix, model_files
from engine.operations.outputs import assemble_plan
from engine.units import count_of, some_of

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

    def decide(self, name: str, providers: Providers) -> tuple[Fate, Step | None]:
        merge, (owner, anchor) = self.merge, next(iter(providers.items()))
        shapes = {source: tensor.shape for source, tensor in providers.items()}
        spellings = {name, *(tensor.name for tensor in providers.values())}
        decision = decide(merge, name, shapes, spellings, _reason_to_copy(name, providers))
        if decision.action != "dropped" and (reason := self._orphaned(name, owner)):
            decision = Decision("dropped", reason)
        if decision.action != "blended":
            fate = Fate(TensorSpec(name, anchor.dtype, anchor.shape), decision)
            return fate, Copy.of(name, anchor) if decision.action == "copied" else None
        fitting = {source: providers[source] for source in decision.fitting}
        out = TensorSpec(name, merge.saving.dtype_for(list(fitting.values())), anchor.shape)
        blender = Blender(self.settings, np.array([source.prior for source in decision.sources]))
        sources = [fitting.get(source) for source in decision.sources]
        step = BlendTensor(sources, out, blender, strict=merge.mismatch == "error")
        return Fate(out, decision, step.tally), step

    def _orphaned(self, name: str, owner: Input) -> str | None:
        """Why a tensor that Model A lacks must not be added to it."""
        first = self.merge.inputs[0]
        if owner is first:
            return None
        if is_mode_marker(name):
            return "sampling mode marker that A lacks"
        # Transformers would untie the head, and so use another input's unblended.
        if (
            name == "lm_head.weight"
            and first.model.folder
            and first.identity.kind == "text-encoder"
        ):
            return "an output head, which A ties to its embedding or lacks"
        prefix = component_prefix(self.merge.opened, name)
        if any(component.prefix == prefix for component in first.model.components):
            return None
        if first.model.folder and (first.model.folder / prefix / "config.json").exists():
            raise StudioError(
                f"{first.model.folder / prefix}: has a configuration but no weights. "
                f"Finish the download, or leave it out with --discard {prefix}"
            )
        return "of a component that A lacks"


def _marker_warnings(merge: Merge, union: Mapping[str, Providers]) -> list[str]:
    return [
        f"The sampling mode marker {name} is only in "
        f"{', '.join(source.model.name for source in providers)}. The inputs may predict different "
        "things; the result follows Model A."
        for name, providers in union.items()
        if is_mode_marker(name) and len(providers) < len(merge.inputs)
    ]


def _addition_warnings(merge: Merge, fates: Sequence[Fate]) -> list[str]:
    known = merge.inputs[0].model.tensors
    added = [
        f.tensor.name
        for f in fates
        if f.decision.action != "dropped" and f.tensor.name not in known
    ]
    warning = (
        f"The result has {count_of(len(added), 'tensor')} that Model A lacks: {some_of(added)}."
    )
    return [warning] if added else []


def plan_dense(merge: Merge, settings: Settings) -> Plan[Report]:
    """Decide for each tensor of the inputs' union whether it is blended, copied or dropped."""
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
    merge.warnings += _marker_warnings(merge, union) + _addition_warnings(merge, fates)
    kept = [fate.tensor for fate in fates if fate.decision.action != "dropped"]
    return assemble_plan(
        merge.opened,
        model_files(merge.opened, kept, merge.record()),
        [step for _, step in decisions if step],
        lambda destination: summarise(merge, destination, fates),
        merge.options,
    )
