"""Refusing dense inputs that do not belong together."""

from collections.abc import Mapping
from itertools import combinations

from engine.errors import StudioError
from engine.families.kinds import COMPANION_PREFIXES, DESCRIPTIONS
from engine.files.header import StoredTensor
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.units import format_shape, format_share

Tensors = Mapping[str, StoredTensor]  # under the anchor's names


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
        own = {source.model.tensors[name] for name in names}
        return {name: tensor for name, tensor in tensors.items() if tensor in own}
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
    return (
        "it is another model family, or its tensors are named another way (diffusers or original)"
    )


def check_related(merge: Merge, tables: Mapping[Input, Tensors]) -> None:
    """Refuse an input from another family, or one that shares nothing with the anchor."""
    if merge.force:
        return
    bodies = {source: _body(merge, source, tables[source]) for source in merge.inputs}
    for first, second in combinations(merge.inputs, 2):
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
    anchor, *others = merge.inputs
    for other in others:
        if not _shared_parameters(tables[anchor], tables[other]):
            raise StudioError(
                f"{other.model.path}: has nothing to blend with {anchor.model.name}: "
                f"{_why_apart(anchor, other, tables[anchor], tables[other])}. "
                "Choose models of one kind and family."
            )
