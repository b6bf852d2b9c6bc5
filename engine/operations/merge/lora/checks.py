"""Refusing LoRAs that do not belong together, and warning of what a merge cannot carry."""

from collections.abc import Sequence
from itertools import combinations, product

from engine.errors import StudioError
from engine.families.experts import refuse_mixed_experts
from engine.families.tables import Family, mask
from engine.lora.adapter import LYCORIS
from engine.lora.identity import Located, spellings_of
from engine.lora.naming import has_native_prefix
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.pieces import Providers, line_up
from engine.operations.merge.summary import TensorPlan
from engine.units import count_of, format_shape, some_of

OTHER_FORM_KEPT = "an earlier input has the layer in another form"


def _own_layers(union: Sequence[Providers], owner: Input, other: Input) -> list[Located]:
    """One for each kind of layer that `owner` has and `other` has in no block."""
    kinds: dict[Input, dict[tuple[str, str], Located]] = {owner: {}, other: {}}
    for providers in union:
        for source in kinds.keys() & providers.keys():
            located = providers[source][0]
            kinds[source].setdefault((located.component, mask(located.layer.native)[0]), located)
    return [located for kind, located in kinds[owner].items() if kind not in kinds[other]]


def _may_be_one_weight(first: Located, second: Located) -> bool:
    """Two names could share a weight's rows if they are in no table and take the same inputs."""
    if first.component != second.component or (first.known and second.known):
        return False
    widths = [{p.shape[1] for p in s.entry.patches.values() if p.down} for s in (first, second)]
    in_blocks = all(mask(located.layer.native)[1] for located in (first, second))
    other_naming = has_native_prefix(first) != has_native_prefix(second)
    return bool(widths[0] & widths[1]) and (in_blocks or other_naming)


def check_same_model(merge: Merge, union: Sequence[Providers], family: Family | None) -> None:
    """Refuse LoRAs for different experts, and those that may spell one weight in two ways."""
    if merge.force:
        return
    refuse_mixed_experts([source.model for source in merge.inputs], family)
    if family:
        return
    for first, second in combinations(merge.inputs, 2):
        pairs = product(_own_layers(union, first, second), _own_layers(union, second, first))
        for ours, theirs in pairs:
            roots = [ours.entry.root.text, theirs.entry.root.text]
            if _may_be_one_weight(ours, theirs) and merge.filters.verdict(roots) != "discard":
                raise StudioError(
                    f"{second.model.path}: is of no known family, and its {roots[1]} may be "
                    f"another name for {roots[0]} in {first.model.name}. Convert both to one "
                    "naming, or add --force if they are different weights."
                )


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
        next((s.entry for s in spellings_of(providers) if s.entry.whole), None)
        for providers in union
        if len(providers) > 1
    ]
    entry = culprits[0] if culprits and all(culprits) else None
    if entry is None:
        return
    kind, remedy = str(entry.whole), "Choose plain LoRAs or LoCons"
    if kind == "DoRA layer":
        kind += ", whose change depends on the base model"
        remedy = "Add it to one with `consensus bake`"
    elif kind.startswith(LYCORIS):
        remedy = "Use --method delta or stack"
    raise StudioError(
        f"{entry.tensors[0].path}: there is nothing to blend: every shared layer can only be "
        f"copied whole ({entry.root.text}: {kind}). {remedy}."
    )


def warn_of_losses(merge: Merge, copies: Sequence[TensorPlan]) -> None:
    copied: dict[str, list[str]] = {}
    for planned in copies:
        if planned.decision.action == "copied" and "pattern" not in planned.decision.reason:
            copied.setdefault(planned.decision.reason, []).append(planned.tensor.name)
    for reason, names in copied.items():
        merge.warnings.append(
            f"{count_of(len(names), 'tensor')} copied unblended ({reason}): {some_of(names)}. "
            "Some loaders skip a LoRA with keys that they do not know; --discard leaves them out."
        )
    names = list({p.tensor.name: p for p in copies if p.decision.reason == OTHER_FORM_KEPT})
    if names:
        merge.warnings.append(
            f"{count_of(len(names), 'tensor')} left out: {some_of(names)}. One input has the "
            "layer as a pair and another as a direct change. Loaders would apply both, so only "
            "the earlier input's form is written."
        )
