"""Fitting a LoRA's layers to a model, and refusing one that does not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.errors import StudioError
from engine.families.experts import Expert, expert_of, has_both_experts
from engine.families.layout import SECOND_EXPERT, size_of
from engine.families.tables import Family
from engine.lora.adapter import Adapter, Entry, Role
from engine.lora.identity import find_family, is_for_another
from engine.operations.bake.request import BakeRequest
from engine.operations.bake.targets import Addition, Targets
from engine.operations.inputs import Input
from engine.units import count_of, format_shape

Acting = tuple[Entry, Mapping[Role, float]]  # the strength of each patch, where it is not 0


@dataclass
class Fit:
    """What becomes of one LoRA's layers, under one table of names. Causes are by root."""

    additions: list[Addition] = field(default_factory=list)
    applied: int = 0
    lacking: dict[str, str] = field(default_factory=dict)  # known not to be in this model
    absent: dict[str, str] = field(default_factory=dict)  # not found, for no known reason
    misfits: dict[str, str] = field(default_factory=dict)

    def add(self, entry: Entry, strengths: Mapping[Role, float], targets: Targets) -> None:
        found = {role: targets.additions(entry, role, strengths[role]) for role in strengths}
        additions = [item for group in found.values() for item in group]
        root = entry.root.text
        misfit = next(filter(None, map(_misfit, additions)), None)
        if misfit:
            self.misfits[root] = misfit
            return
        self.additions += additions
        self.applied += bool(additions)
        missing = [role for role, group in found.items() if not group]
        if not missing:
            return
        cause = targets.why_lacking(entry)
        if cause:
            self.lacking[root] = cause
        else:
            self.absent[root] = "finds no bias" if missing == ["diff_b"] else "finds no weight"


def _misfit(addition: Addition) -> str | None:
    own, wanted = addition.patch.shape, (addition.rows, addition.columns)
    if own != wanted:
        return f"is {format_shape(own)}, but the model has {format_shape(wanted)}"
    if addition.patch.magnitude and addition.dora_axis is None:
        return "has DoRA magnitudes that fit neither the rows nor the columns of the model's"
    return None


def choose_expert(request: BakeRequest, base: Input, source: Input) -> Expert | None:
    """Which of a folder's two transformers a LoRA is for. None if the model has only one."""
    asked, named = request.expert, expert_of(source.model)
    if not has_both_experts(base.model):
        if asked != "auto":
            raise StudioError(f"{base.model.path}: has no two experts. Leave out --expert.")
        return None
    if asked == "auto":
        if named is None:
            raise StudioError(
                f"{source.model.path}: its name does not say which of the two experts in "
                f"{base.model.name} it is for. Add --expert high or --expert low."
            )
        return named
    if named not in {None, asked} and not request.reading.force:
        raise StudioError(
            f"{source.model.path}: by its name is for the {named}-noise expert, but --expert says "
            f"{asked}. Leave that option out, or add --force."
        )
    return asked


def best_fit(base: Input, adapter: Adapter, acting: Sequence[Acting], expert: Expert | None) -> Fit:
    """Fit by the model's table or, where a partial model hides its family, by the LoRA's."""

    def fit_under(family: Family | None) -> Fit:
        denoiser = SECOND_EXPERT if expert == "low" else "model"
        targets, fit = Targets(base.model, base.identity, family, denoiser), Fit()
        for entry, strengths in acting:
            fit.add(entry, strengths, targets)
        return fit

    fit = fit_under(base.identity.table)
    if not (fit.absent or fit.misfits):
        return fit
    other = fit_under(find_family([adapter]))
    return max(fit, other, key=lambda found: (found.applied, len(found.misfits)))


def check_fit(base: Input, adapter: Adapter, fit: Fit, *, force: bool) -> None:
    """Refuse a LoRA of which anything would be lost. With `force`, only if all would be."""
    path, model = adapter.model.path, base.model.name
    remedy = "Choose a LoRA trained for this model"
    missing, faults = fit.absent | fit.lacking, fit.misfits | fit.absent
    if missing and not (fit.applied or fit.misfits):
        raise StudioError(
            f"{path}: has no layer that is in {model}, which lacks {next(iter(missing))}. {remedy}."
        )
    if force and fit.applied:
        return
    if faults:
        layer, cause = next(iter(faults.items()))
        fault = f"{layer} {cause} ({model})"
        if len(faults) > 1:
            fault += f", and {count_of(len(faults) - 1, 'other layer')} cannot be baked either"
        if fit.applied:
            remedy += ", or add --force to bake the layers that fit"
        raise StudioError(f"{path}: {fault}. {remedy}.")
    # Some families have all of another's names and shapes, and differ only in depth.
    family = base.identity.table
    other = is_for_another(adapter, family) if family else None
    if other and size_of(base.model, base.identity):
        raise StudioError(
            f"{path}: is a LoRA for {other.name}, and {model} is {base.identity.family}. "
            f"{remedy}, or add --force."
        )
