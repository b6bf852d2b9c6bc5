"""Refusing LoRAs that do not belong together, and warning of what a merge cannot carry."""

from collections.abc import Mapping, Sequence

from engine.errors import StudioError
from engine.lora.adapter import LYCORIS, Adapter
from engine.lora.naming import PEFT_PREFIX, Naming
from engine.operations.inputs import Input, Opened
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.pieces import Providers, line_up
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.summary import Fate
from engine.units import count_of, format_shape, some_of

OTHER_FORM_KEPT = "an earlier input has the layer in another form"


def check_related(merge: Merge, union: Sequence[Providers], *, must_share: bool) -> None:
    """Refuse an input that mostly shares names alone with the others, or shares no layer."""
    if merge.force or len(merge.inputs) == 1:
        return
    shared = {source for providers in union if len(providers) > 1 for source in providers}
    for source in reversed(merge.inputs):
        if must_share and source not in shared:
            example = next(p[source][0].entry.root.text for p in union if source in p)
            raise StudioError(
                f"{source.model.path}: has nothing to blend: no other input has any of its layers, "
                f"such as {example}. Choose LoRAs that train the same layers of one model."
            )
    fits = dict.fromkeys(merge.inputs, 0)
    clashes: dict[Input, list[str]] = {}
    for found in (piece for providers in union for piece in line_up(providers, "pair").values()):
        (owner, (_, anchor)), *others = found.items()
        for source, (located, patch) in others:
            if patch.shape == anchor.shape:
                fits[source] += 1
            else:
                clashes.setdefault(source, []).append(
                    f"{located.entry.root.text} is {format_shape(patch.shape)}, but "
                    f"{owner.model.name} has it as {format_shape(anchor.shape)}"
                )
    for source, found_clashes in clashes.items():
        if len(found_clashes) > fits[source]:
            raise StudioError(
                f"{source.model.path}: is for another base model: {found_clashes[0]} (outputs x "
                "inputs; ranks may differ). Choose LoRAs trained on one model, or add --force."
            )


def refuse_all_whole(union: Sequence[Providers]) -> None:
    """Refuse inputs whose shared layers are all of a kind that can only be copied."""
    culprits = [
        next((s.entry for group in providers.values() for s in group if s.entry.whole), None)
        for providers in union
        if len(providers) > 1
    ]
    if culprits and all(culprits) and (entry := culprits[0]):
        needs = ", whose change depends on the base model" if entry.whole == "DoRA layer" else ""
        remedy = "Add it to one with `consensus bake`" if needs else "Choose plain LoRAs or LoCons"
        if str(entry.whole).partition(" ")[0] in LYCORIS:
            remedy = "Use --method delta or stack"
        raise StudioError(
            f"{entry.tensors[0].path}: there is nothing to blend: every shared layer can only be "
            f"copied whole ({entry.root.text}: {entry.whole}{needs}). {remedy}."
        )


def warn_of_scales(opened: Opened, adapter: Adapter) -> None:
    unscaled = not adapter.scales.sections and "cwb.merge" not in adapter.model.metadata
    if unscaled and all(name.startswith(PEFT_PREFIX) for name in adapter.model.tensors):
        opened.warnings.append(
            f"{adapter.model.name} has PEFT's names but no adapter_config.json beside it, so "
            "its scale is taken to be 1. If it came with one, put that beside it."
        )


def warn_of_losses(
    merge: Merge,
    adapters: Mapping[Input, Adapter],
    naming: Naming,
    copies: Sequence[Fate],
    layers: Sequence[LoraLayer],
) -> None:
    for adapter in adapters.values():
        warn_of_scales(merge.opened, adapter)
    copied: dict[str, list[str]] = {}
    for fate in copies:
        if fate.decision.action == "copied" and "pattern" not in fate.decision.reason:
            copied.setdefault(fate.decision.reason, []).append(fate.tensor.name)
    for reason, names in copied.items():
        merge.warnings.append(
            f"{count_of(len(names), 'tensor')} copied unblended ({reason}): {some_of(names)}. "
            "Some loaders skip a LoRA with keys that they do not know; --discard leaves them out."
        )
    if names := [
        *dict.fromkeys(f.tensor.name for f in copies if f.decision.reason == OTHER_FORM_KEPT)
    ]:
        merge.warnings.append(
            f"{count_of(len(names), 'tensor')} left out: {some_of(names)}. One input has the "
            "layer as a pair and another as a direct change. Loaders would apply both, so only "
            "the earlier input's form is written."
        )
    if naming.family is None and naming.style in {"kohya", "diffusers"}:
        merge.warnings.append(
            f"The family is not known, so only prefixes and suffixes were made {naming.style}'s."
        )
    roots = [output.root for layer in layers for output in layer.outputs]
    has_t5 = any(".encoder.block." in root for root in roots)
    if naming.family is None and naming.style == "diffusers" and has_t5:
        merge.warnings.append("diffusers does not load the T5 encoder's layers.")
