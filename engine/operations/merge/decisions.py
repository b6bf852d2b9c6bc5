"""The rules of the key union, the filters and the mismatch modes, for any kind of layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from engine.errors import StudioError
from engine.operations.filters import Verdict
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.report import Action
from engine.units import format_shape

EXCLUDED, DISCARDED = "matches an exclude pattern", "matches a discard pattern"
TAKEN = "taken from"
AT_ZERO = "at strength 0"
WEIGHTLESS = "only in inputs of weight 0"
VECTOR = "1-D change"
TOO_FAINT = "cannot be scaled down to its input's small weight"

Shapes = Mapping[Input, tuple[int, ...]]  # of the inputs that have a layer, in order


@dataclass(frozen=True, slots=True)
class Decision:
    """What becomes of a layer. A source that is not among `fitting` stands for zeros."""

    action: Action
    reason: str
    sources: Sequence[Input] = ()
    fitting: Sequence[Input] = ()  # the inputs that have it in the anchor's shape
    mismatched: bool = False
    alone: bool = False  # blended with nothing but zeros
    weightless: Sequence[Input] = ()  # left out on request, by a weight of 0 in this layer


def least_faint(sources: Collection[Input]) -> Input:
    """The first input that is not faint, or else the least faint."""
    return max(sources, key=lambda source: source.presence)


def _is_companion(owner: Input, spellings: Collection[str]) -> bool:
    """Whether a tensor is of a VAE or an encoder beside a denoiser, which works without it."""
    denoiser = owner.identity.denoiser
    return bool(denoiser) and not any(name in denoiser for name in spellings)


def _letters(sources: Collection[Input]) -> str:
    return ", ".join(source.letter for source in sources)


def decide_drop(
    verdict: Verdict | None, holders: Collection[Input], *, keeps_faint: bool = False
) -> Decision | None:
    """Drop a layer that is discarded, or that only faint inputs hold and no pattern keeps."""
    if verdict == "discard":
        return Decision("dropped", DISCARDED)
    if not (verdict or keeps_faint) and least_faint(holders).is_faint:
        return Decision("dropped", TOO_FAINT)
    return None


def expected_inputs(merge: Merge, holders: Collection[Input]) -> list[Input]:
    """The leading input's layers are expected in every input, and others only where they are."""
    return merge.inputs if merge.lead in holders else list(holders)


def check_mismatch(
    merge: Merge, name: str, shapes: Shapes, expected: Sequence[Input], skip_does: str = "keep that"
) -> str:
    """Say which `expected` inputs lack a layer or have another shape. Mode `error` refuses any."""
    owner = least_faint(shapes)
    shape = shapes[owner]
    missing = [source for source in expected if source not in shapes]
    misshapen = [source for source in expected if shapes.get(source, shape) != shape]
    if merge.mismatch == "error" and (missing or misshapen):
        culprit = (missing + misshapen)[0]
        found = "missing" if missing else format_shape(shapes[culprit])
        raise StudioError(
            f"{culprit.model.path}: {name} is {found}, but {owner.model.name} has it as "
            f"{format_shape(shape)}. Exclude it, or use --mismatch skip to {skip_does}."
        )
    groups = {"missing from": missing, "another shape in": misshapen}
    return "; ".join(f"{label} {_letters(group)}" for label, group in groups.items() if group)


def decide_among(
    merge: Merge, name: str, shapes: Shapes, acting: Sequence[Input], spellings: Collection[str]
) -> Decision:
    """Decide on a layer that is made from whichever of the `acting` inputs have it."""
    if merge.filters.verdict(spellings):
        return decide(merge, name, shapes, spellings, None)
    shapes = {source: shapes[source] for source in acting if source in shapes}
    if not shapes:
        return Decision("dropped", AT_ZERO)
    check_mismatch(merge, name, shapes, acting)
    shape = shapes[least_faint(shapes)]
    fitting = [source for source in shapes if shapes[source] == shape]
    odd = [source for source in shapes if shapes[source] != shape]
    if odd and not merge.force:
        raise StudioError(
            f"{odd[0].model.path}: {name} is {format_shape(shapes[odd[0]])}, but "
            f"{fitting[0].model.name} has it as {format_shape(shape)}, so they are for "
            "different variants of a model. Use --exclude or --discard for it, or add --force."
        )
    if odd:
        reason = f"without {_letters(odd)}, where it has another shape"
        return Decision("blended", reason, fitting, fitting, mismatched=True)
    letters = _letters(fitting)
    reason = "in every input" if len(fitting) == len(merge.inputs) else f"from {letters} alone"
    return Decision("blended", reason, fitting, fitting)


def decide(
    merge: Merge,
    name: str,
    shapes: Shapes,
    spellings: Collection[str],
    reason_to_copy: str | None,
    *,
    can_fade: bool = False,
) -> Decision:
    """Decide on a layer, as if faint inputs were not there, and let those join in that fit.

    Patterns are tried on all of its `spellings`. A layer that only faint inputs have is dropped,
    unless it `can_fade` with their weights, as a LoRA's can.
    """
    verdict = merge.filters.verdict(spellings)
    owner = next(iter(shapes)) if verdict else least_faint(shapes)
    keeps_faint = not owner.is_faint or can_fade or _is_companion(owner, spellings)
    dropped = decide_drop(verdict, shapes, keeps_faint=keeps_faint)
    if dropped:
        return dropped
    fitting = [owner, *(s for s in shapes if s is not owner and shapes[s] == shapes[owner])]
    expected = expected_inputs(merge, shapes)
    if merge.mismatch == "skip":
        expected = [source for source in expected if source in fitting or not source.is_faint]
    reason = EXCLUDED if verdict else reason_to_copy
    if reason or len(expected) == 1 < len(merge.inputs):
        return Decision("copied", reason or f"only in {owner.letter}", [owner], fitting)
    if len(fitting) == len(expected):
        absent = _letters([source for source in merge.inputs if source not in fitting])
        reason = f"in several inputs, but not in {absent}" if absent else "in every input"
        return Decision("blended", reason, expected, fitting)
    mismatch = check_mismatch(merge, name, shapes, expected)
    if merge.mismatch == "skip":
        return Decision("copied", mismatch, [owner], fitting, mismatched=True)
    reason = f"with zeros: {mismatch}"
    return Decision("blended", reason, expected, fitting, mismatched=True, alone=len(fitting) == 1)
