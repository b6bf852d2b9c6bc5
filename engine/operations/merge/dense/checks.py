"""Refusing dense inputs that do not belong together."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from engine.errors import StudioError
from engine.families.experts import refuse_mixed_experts
from engine.families.kinds import COMPANION_PREFIXES, DESCRIPTIONS
from engine.files.header import StoredTensor
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.dense.names import Aligned, is_weight
from engine.units import format_shape, format_share

Tensors = Mapping[str, StoredTensor]  # under the anchor's names

_BLOCK = re.compile(r"\.(\d+)\.")


def describe(source: Input) -> str:
    identity = source.identity
    return DESCRIPTIONS[identity.kind] + (f" ({identity.family})" if identity.family else "")


def _shared_parameters(first: Tensors, second: Tensors) -> int:
    return sum(
        t.size for name, t in first.items() if name in second and second[name].shape == t.shape
    )


def _body(merge: Merge, source: Input, tensors: Tensors) -> Tensors:
    """What must mostly match: a denoiser or, in a merge of nothing else, a text encoder."""
    if names := source.identity.denoiser:
        anchors = merge.inputs[0].identity.denoiser
        own = {source.model.tensors[name] for name in names - anchors}
        return {name: t for name, t in tensors.items() if name in anchors or t in own}
    if merge.stated_kind in {"checkpoint", "diffusion-model"} or all(
        s.identity.kind == "text-encoder" for s in merge.inputs
    ):
        return {name: t for name, t in tensors.items() if not name.startswith(COMPANION_PREFIXES)}
    return {}


def _why_apart(first: Input, second: Input, ours: Tensors, theirs: Tensors) -> str:
    if describe(first) != describe(second):
        return f"it is {describe(second)}, and {first.model.name} is {describe(first)}"
    for name, tensor in ours.items():
        if name in theirs and theirs[name].shape != tensor.shape:
            shapes = format_shape(theirs[name].shape), format_shape(tensor.shape)
            return f"it is another model family or size ({name} is {shapes[0]}, not {shapes[1]})"
    return "it is another model family, or has names that no family's table translates"


def _unmatched(merge: Merge, source: Input, names: Iterable[str]) -> Tensors:
    """Those of `names` that are matrices of the model proper, and that no pattern deals with."""
    identity, tensors = source.identity, source.model.tensors
    is_proper = identity.kind in {"text-encoder", "vae"}
    return {
        name: tensors[name]
        for name in names
        if (is_proper or name in identity.denoiser)
        and len(tensors[name].shape) > 1
        and not merge.filters.verdict([name])
    }


def _sizes_by_block(tensors: Tensors) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if number := _BLOCK.search(name):
            sizes[number[1]] += tensor.size
    return sizes


def _refuse_untranslated(merge: Merge, anchor: Aligned, other: Aligned) -> None:
    """Refuse tensors that only one side has, where the other seems to have them by other names."""
    spare = [name for name in other.own.values() if is_weight(name)]
    if not spare:
        return
    ours = _unmatched(merge, anchor.source, anchor.lacked_by(other).values())
    theirs = _unmatched(merge, other.source, spare)
    # Block after block holds as many values on both sides, or namings differ and a shape recurs.
    blocks = dict(_sizes_by_block(ours).items() & _sizes_by_block(theirs).items())
    shapes = {t.shape for t in ours.values()} & {t.shape for t in theirs.values()}
    if len(blocks) > 1:
        first, second = (min(side) for side in (ours, theirs))
    elif other.other_naming and shapes:
        shape = min(shapes)
        first, second = (min(n for n in side if side[n].shape == shape) for side in (ours, theirs))
    else:
        return
    raise StudioError(
        f"{other.source.model.path}: has tensors such as {second} where "
        f"{anchor.source.model.name} has {first}. They may be one weight under two names, which "
        "no family's table translates. Use files in one naming or, if they are different "
        "weights, add --force."
    )


def check_base(merge: Merge, base: Input) -> None:
    """Related families share many shapes, but a difference between them is not what was learnt."""
    families = [source.identity.table for source in merge.inputs]
    theirs = base.identity.table
    if theirs and all(families) and theirs not in families and not merge.force:
        first = merge.inputs[0]
        raise StudioError(
            f"{base.model.path}: is {describe(base)}, and {first.model.name} is {describe(first)}. "
            "Give --base the model that the inputs were trained from, or add --force."
        )


def check_related(merge: Merge, aligned: Sequence[Aligned]) -> None:
    """Refuse an input of another family or expert, or one that cannot be lined up with Model A."""
    if merge.force:
        return
    sources = [item.source for item in aligned]
    refuse_mixed_experts([source.model for source in sources], merge.inputs[0].identity.table)
    tables = {item.source: item.left_out | item.tensors for item in aligned}
    bodies = {source: _body(merge, source, tables[source]) for source in sources}
    for first, second in combinations(sources, 2):
        ours, theirs = bodies[first], bodies[second]
        smaller = min(sum(tensor.size for tensor in side.values()) for side in (ours, theirs))
        if 2 * (shared := _shared_parameters(ours, theirs)) < smaller:
            body = "denoiser" if second.identity.denoiser else "parameters"
            raise StudioError(
                f"{second.model.path}: only {format_share(shared / smaller)} of its {body} "
                f"can be matched with {first.model.name}: "
                f"{_why_apart(first, second, ours, theirs)}. "
                "Choose models of one family, or add --force to blend what does match."
            )
    anchor, *others = sources
    for other in others:
        if not _shared_parameters(tables[anchor], tables[other]):
            raise StudioError(
                f"{other.model.path}: has nothing to blend with {anchor.model.name}: "
                f"{_why_apart(anchor, other, tables[anchor], tables[other])}. "
                "Choose models of one kind and family."
            )
    for item in aligned[1:]:
        _refuse_untranslated(merge, aligned[0], item)
