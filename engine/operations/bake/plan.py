"""Planning a bake: adding LoRAs to the weights of a model, and copying the rest of it."""

from collections.abc import Iterator, Mapping, Sequence

from engine.errors import StudioError
from engine.execution.plan import Copy, Plan, Step
from engine.families.blocks import name_layers
from engine.families.experts import refuse_mixed_experts
from engine.families.kinds import DESCRIPTIONS
from engine.files.header import TensorSpec
from engine.files.publish import Destination
from engine.lora.adapter import LYCORIS, STRAY, Adapter, read_adapter, refuse_stray, require_layers
from engine.lora.identity import Located, find_family, match_layers, pattern_names, spellings_of
from engine.operations.bake.fit import Acting, Fit, best_fit, check_fit, choose_expert
from engine.operations.bake.report import BakedLora, BakeReport
from engine.operations.bake.request import BakeRequest
from engine.operations.bake.step import BakeTensor
from engine.operations.bake.targets import Addition
from engine.operations.fp8 import as_saved
from engine.operations.inputs import Input, Opened, open_inputs
from engine.operations.model_files import model_files
from engine.operations.outputs import assemble_plan
from engine.operations.record import record_of
from engine.operations.strengths import Strengths
from engine.units import count_of, some_of


def _acting(
    source: Input, union: Sequence[Mapping[Input, Sequence[Located]]], strengths: Strengths
) -> Iterator[Acting]:
    for providers in union:
        spellings = spellings_of(providers)
        for located in providers.get(source, ()):
            entry, acting = located.entry, {}
            tensors = {role: patch.tensors for role, patch in entry.patches.items()}
            for role, group in (tensors or {"pair": entry.tensors}).items():
                names = pattern_names(spellings, located.part, group)
                by_letter = strengths.of_layer(names, located.layer_name, entry.root.text)
                if by_letter[source.letter]:
                    acting[role] = by_letter[source.letter]
            if acting and entry.whole:
                raise StudioError(
                    f"{source.model.path}: {entry.root.text} cannot be baked ({entry.whole}). "
                    "Choose another LoRA, or give this layer strength 0 with --strength-for."
                )
            if acting:
                yield entry, acting


def _check_kinds(opened: Opened) -> None:
    base, *loras = opened.inputs
    wrong = [base] if base.identity.kind in {"lora", "embedding"} else []
    wrong += [lora for lora in loras if lora.identity.kind != "lora"]
    if wrong:
        source = wrong[0]
        raise StudioError(
            f"{source.model.path}: is {DESCRIPTIONS[source.identity.kind]}. "
            "Give the model first, and then its LoRAs."
        )


def _strays(
    opened: Opened, source: Input, adapter: Adapter, strengths: Strengths
) -> dict[str, str]:
    """The tensors that are in no layer, and so are left out. Most are refused."""
    for tensor in adapter.strays:
        if strengths.of_layer({tensor.name})[source.letter] and not opened.request.reading.force:
            remedy = "Leave it out with strength 0 (--strength-for), or with --force"
            refuse_stray(tensor, None, remedy)
    return {tensor.name: STRAY for tensor in adapter.strays}


def _fit_loras(
    request: BakeRequest, opened: Opened, strengths: Strengths
) -> Iterator[tuple[Fit, BakedLora]]:
    base, *loras = opened.inputs
    adapters = {source: read_adapter(source.model, (*LYCORIS, "DoRA")) for source in loras}
    family = base.identity.table or find_family(list(adapters.values()), force=True)
    union = match_layers(adapters, family)
    if request.rules.blocks:
        layers = name_layers(base.model, base.identity).values()
        strengths.factors.find_blocks(base, family, layers, lora=True)
    force = request.reading.force
    for source, adapter in adapters.items():
        require_layers(adapter)
        strays = _strays(opened, source, adapter, strengths)
        expert = choose_expert(request, base, source)
        acting = list(_acting(source, union, strengths))
        fit = best_fit(base, adapter, acting, expert)
        check_fit(base, adapter, fit, force=force)
        left_out = fit.lacking | fit.absent | fit.misfits | strays
        if left_out:
            opened.warnings.append(
                f"{adapter.model.name}: {count_of(len(left_out), 'layer')} not applied, or not "
                f"wholly: {some_of(list(left_out))}. The report says why."
            )
        summary = BakedLora(
            name=source.model.name,
            strength=strengths.usual[source.letter],
            applied=fit.applied,
            at_zero=len(adapter.entries) - len({entry.root.text for entry, _ in acting}),
            left_out=left_out,
            expert=expert,
        )
        yield fit, summary
    if not (force or expert):
        refuse_mixed_experts([source.model for source in opened.inputs], family)


def plan_bake(request: BakeRequest) -> Plan[BakeReport]:
    opened = open_inputs(request)
    _check_kinds(opened)
    base, *loras = opened.inputs
    letters = [source.letter for source in loras]
    strengths = Strengths(
        request.strengths, letters, glob=request.layers.glob, blocks=request.rules.blocks
    )
    fits, summaries = zip(*_fit_loras(request, opened, strengths), strict=True)
    changed: dict[str, list[Addition]] = {}
    for fit in fits:
        for addition in fit.additions:
            changed.setdefault(addition.tensor, []).append(addition)
    if not changed:
        raise StudioError(
            f"{base.model.path}: would not change, as every strength is 0. Raise one."
        )
    tensors: list[TensorSpec] = []
    steps: list[Step] = []
    for name, tensor in base.model.tensors.items():
        if name in changed:
            tensors.append(TensorSpec(name, request.saving.dtype_for([tensor]), tensor.shape))
            steps.append(BakeTensor(tensor, tensors[-1], changed[name], request.rounding))
        else:
            tensors.append(TensorSpec(name, tensor.dtype, tensor.shape))
            steps.append(Copy.of(name, tensor))
    opened.warnings += strengths.warnings()
    saved, writing, options = as_saved(
        opened, tensors, steps, unbiased=request.rounding == "unbiased"
    )
    layout = model_files(opened, saved, record_of(opened, "bake"))

    def report(destination: Destination) -> BakeReport:
        return BakeReport(
            model=base.model.name,
            output=destination.path.resolve().name,
            output_bytes=sum(destination.sizes.values()),
            loras=list(summaries),
            changed=list(changed),
            copied=len(tensors) - len(changed),
            rules=strengths.reach(),
            warnings=opened.warnings,
        )

    return assemble_plan(opened, layout, writing, report, options)
