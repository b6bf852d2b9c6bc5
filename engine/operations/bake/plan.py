"""Planning a bake: adding LoRAs to the weights of a model, and copying the rest of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from engine.errors import StudioError
from engine.execution.plan import Copy, Plan, Step
from engine.families.kinds import DESCRIPTIONS
from engine.families.tables import Family, denoiser_families
from engine.files.header import TensorSpec
from engine.files.publish import Destination
from engine.lora.adapter import LYCORIS, Adapter, Entry, Role, read_adapter, require_layers
from engine.lora.identity import find_family
from engine.operations.bake.report import BakedLora, BakeReport
from engine.operations.bake.request import BakeRequest
from engine.operations.bake.step import BakeTensor, dora_is_by_output
from engine.operations.bake.targets import Addition, Targets
from engine.operations.inputs import Input, Opened, open_inputs
from engine.operations.merge.lora.checks import warn_of_scales
from engine.operations.merge.lora.layers import STRAY, names_of
from engine.operations.merge.lora.pieces import Providers, union_of
from engine.operations.model_files import model_files
from engine.operations.outputs import assemble_plan
from engine.operations.record import record_of
from engine.operations.strengths import Strengths
from engine.units import count_of, format_shape, some_of

_Acting = tuple[Entry, Mapping[Role, float]]  # the strength of each patch, where it is not 0


@dataclass
class _Fit:
    """What becomes of one LoRA's layers, under one table of names."""

    additions: list[tuple[Addition, float]] = field(default_factory=list)
    applied: list[Entry] = field(default_factory=list)
    absent: list[Entry] = field(default_factory=list)
    misfits: dict[str, str] = field(default_factory=dict)
    no_bias: list[Entry] = field(default_factory=list)

    def add(self, entry: Entry, strengths: Mapping[Role, float], targets: Targets) -> None:
        found = {role: targets.additions(entry, role) for role in strengths}
        additions = [(item, strengths[role]) for role, group in found.items() for item in group]
        if misfit := next(filter(None, (_misfit(item) for item, _ in additions)), None):
            self.misfits[entry.root.text] = misfit
            return
        self.additions += additions
        (self.applied if additions else self.absent).append(entry)
        if additions and found.get("diff_b") == []:
            self.no_bias.append(entry)
        elif additions and not all(found.values()):
            self.absent.append(entry)


def _misfit(addition: Addition) -> str | None:
    if not addition.fits:
        shapes = addition.patch.shape, (addition.rows, addition.columns)
        return f"is {format_shape(shapes[0])}, but the model has {format_shape(shapes[1])}"
    if addition.patch.magnitude and dora_is_by_output(addition) is None:
        return "has DoRA magnitudes that fit neither the rows nor the columns of the model's"
    return None


def _acting(source: Input, union: Sequence[Providers], strengths: Strengths) -> Iterator[_Acting]:
    for providers in union:
        spellings = [located for group in providers.values() for located in group]
        for located in providers.get(source, ()):
            entry, acting = located.entry, {}
            tensors = {role: patch.tensors for role, patch in entry.patches.items()}
            for role, group in (tensors or {"pair": entry.tensors}).items():
                names = names_of(spellings, located.part, group)
                if strength := strengths.of_layer(names)[source.letter]:
                    acting[role] = strength
            if acting and entry.whole:
                raise StudioError(
                    f"{source.model.path}: {entry.root.text} cannot be baked ({entry.whole}). "
                    "Choose another LoRA, or give this layer strength 0 with --strength-for."
                )
            if acting:
                yield entry, acting


def _best_fit(base: Input, shown: Family | None, acting: Sequence[_Acting]) -> _Fit:
    """Under the table that applies most layers. With none, names are compared as they are."""
    stated, fits = (base.identity.family or "").split(" or "), []
    families = [
        family for family in denoiser_families() if family is shown or family.name in stated
    ]
    for family in (None, *families):
        targets, fit = Targets(base.model, base.identity, family), _Fit()
        for entry, strengths in acting:
            fit.add(entry, strengths, targets)
        fits.append(fit)
        if not (fit.absent or fit.misfits):
            break
    return max(fits, key=lambda fit: (len(fit.applied), len(fit.misfits)))


def _check_fit(opened: Opened, source: Input, fit: _Fit) -> None:
    path, model = source.model.path, opened.inputs[0].model.name
    remedy = "Choose a LoRA trained for this model"
    if fit.misfits and not (opened.request.reading.force and fit.applied):
        layer, cause = next(iter(fit.misfits.items()))
        raise StudioError(
            f"{path}: {layer} {cause} ({model}). {remedy}"
            + (", or add --force to bake the layers that fit." if fit.applied else ".")
        )
    if fit.absent and not fit.applied:
        raise StudioError(
            f"{path}: has no layer that is in {model}, which lacks {fit.absent[0].root.text}. "
            f"{remedy}."
        )
    # A diffusion model lacks a LoRA's text encoders, and a text encoder all the rest.
    applied, absent = (
        [entry for entry in group if entry.root.component == "model"]
        for group in (fit.applied, fit.absent)
    )
    if (
        len(absent) > len(applied)
        and opened.inputs[0].identity.denoiser
        and not opened.request.reading.force
    ):
        raise StudioError(
            f"{path}: {len(absent):,} of its layers are not in {model}, such as "
            f"{absent[0].root.text}. {remedy}, or add --force to bake the others."
        )


def _check_kinds(opened: Opened) -> None:
    base, *loras = opened.inputs
    wrong = [base] if base.identity.kind in {"lora", "embedding"} else []
    for source in wrong or [lora for lora in loras if lora.identity.kind != "lora"]:
        raise StudioError(
            f"{source.model.path}: is {DESCRIPTIONS[source.identity.kind]}. "
            "Give the model first, and then its LoRAs."
        )


def _fit_loras(opened: Opened, strengths: Strengths) -> Iterator[tuple[_Fit, BakedLora]]:
    base, *loras = opened.inputs
    adapters = {source: read_adapter(source.model, (*LYCORIS, "DoRA")) for source in loras}
    family = find_family(list(adapters.values()), force=True)
    union = union_of(adapters, family)
    for source, adapter in adapters.items():
        require_layers(adapter)
        warn_of_scales(opened, adapter)
        acting = list(_acting(source, union, strengths))
        fit = _best_fit(base, family, acting)
        _check_fit(opened, source, fit)
        yield (
            fit,
            BakedLora(
                name=source.model.name,
                strength=strengths.usual[source.letter],
                applied=len(fit.applied),
                at_zero=len(adapter.entries) - len(acting),
                left_out=_warn_of_left_out(opened, adapter, fit),
            ),
        )


def _warn_of_left_out(opened: Opened, adapter: Adapter, fit: _Fit) -> dict[str, str]:
    left_out = {entry.root.text: "the model has no such layer" for entry in fit.absent}
    left_out |= {entry.root.text: "the model has no bias for it" for entry in fit.no_bias}
    left_out |= fit.misfits
    left_out |= {tensor.name: STRAY for tensor in adapter.strays}
    if left_out:
        opened.warnings.append(
            f"{adapter.model.name}: {count_of(len(left_out), 'layer')} not applied, or not wholly: "
            f"{some_of(list(left_out))}. The report says why."
        )
    return left_out


def plan_bake(request: BakeRequest) -> Plan[BakeReport]:
    opened = open_inputs(request)
    _check_kinds(opened)
    base, *loras = opened.inputs
    letters = [source.letter for source in loras]
    strengths = Strengths(request.strengths, letters, glob=request.layers.glob)
    fits, summaries = zip(*_fit_loras(opened, strengths), strict=True)
    changed: dict[str, list[tuple[Addition, float]]] = {}
    for item in (item for fit in fits for item in fit.additions):
        changed.setdefault(item[0].tensor, []).append(item)
    if not changed:
        raise StudioError(
            f"{base.model.path}: would not change, as every strength is 0. Raise one."
        )
    tensors: list[TensorSpec] = []
    steps: list[Step] = []
    for name, tensor in base.model.tensors.items():
        dtype = request.saving.dtype_for([tensor]) if name in changed else tensor.dtype
        tensors.append(out := TensorSpec(name, dtype, tensor.shape))
        steps.append(
            BakeTensor(tensor, out, changed[name], request.rounding)
            if name in changed
            else Copy.of(name, tensor)
        )
    opened.warnings += strengths.warnings()
    layout = model_files(opened, tensors, record_of(opened, "bake"))

    def report(destination: Destination) -> BakeReport:
        return BakeReport(
            model=base.model.name,
            output=destination.path.resolve().name,
            output_bytes=sum(destination.sizes.values()),
            loras=list(summaries),
            changed=list(changed),
            copied=len(tensors) - len(changed),
            warnings=opened.warnings,
        )

    return assemble_plan(opened, layout, steps, report)
