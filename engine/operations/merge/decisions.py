"""The rules of the key union, the filters and the mismatch modes, for any kind of layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from engine.errors import StudioError
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.report import Action
from engine.units import format_shape

EXCLUDED, DISCARDED = "matches an exclude pattern", "matches a discard pattern"
AT_ZERO = "at strength 0"

Shapes = Mapping[Input, tuple[int, ...]]  # of the inputs that have a layer; the first is its anchor


@dataclass(frozen=True, slots=True)
class Decision:
    """What becomes of a layer. A source that is not among `fitting` stands for zeros."""

    action: Action
    reason: str
    sources: Sequence[Input] = ()
    fitting: Sequence[Input] = ()  # the inputs that have it in the anchor's shape
    mismatched: bool = False
    alone: bool = False  # blended with nothing but zeros


def _mismatch(merge: Merge, name: str, shapes: Shapes, expected: Sequence[Input]) -> str:
    owner, shape = next(iter(shapes.items()))
    missing = [source for source in expected if source not in shapes]
    misshapen = [source for source in shapes if shapes[source] != shape]
    if merge.mismatch == "error" and (missing or misshapen):
        culprit = (missing + misshapen)[0]
        found = "missing" if missing else format_shape(shapes[culprit])
        raise StudioError(
            f"{culprit.model.path}: {name} is {found}, but {owner.model.name} has it as "
            f"{format_shape(shape)}. Exclude it, or use --mismatch skip to keep that."
        )
    groups = {"missing from": missing, "another shape in": misshapen}
    return "; ".join(
        f"{label} {', '.join(source.letter for source in group)}"
        for label, group in groups.items()
        if group
    )


def decide_among(
    merge: Merge, name: str, shapes: Shapes, acting: Sequence[Input], spellings: Collection[str]
) -> Decision:
    """Decide on a layer that is made from whichever of the `acting` inputs have it."""
    if merge.filters.verdict(spellings):
        return decide(merge, name, shapes, spellings, None)
    if not (shapes := {source: shapes[source] for source in acting if source in shapes}):
        return Decision("dropped", AT_ZERO)
    if merge.mismatch == "error":
        _mismatch(merge, name, shapes, acting)
    shape = next(iter(shapes.values()))
    fitting = [source for source in shapes if shapes[source] == shape]
    if len(fitting) < len(shapes):
        others = ", ".join(source.letter for source in shapes if source not in fitting)
        reason = f"without {others}, where it has another shape"
        return Decision("blended", reason, fitting, fitting, mismatched=True)
    letters = ", ".join(source.letter for source in fitting)
    reason = "in every input" if len(fitting) == len(merge.inputs) else f"from {letters} alone"
    return Decision("blended", reason, fitting, fitting)


def decide(
    merge: Merge, name: str, shapes: Shapes, spellings: Collection[str], reason_to_copy: str | None
) -> Decision:
    """Decide on a layer. Patterns are tried on all of its `spellings`."""
    verdict = merge.filters.verdict(spellings)
    if verdict == "discard":
        return Decision("dropped", DISCARDED)
    owner, shape = next(iter(shapes.items()))
    fitting = [source for source in shapes if shapes[source] == shape]
    # Model A's layers are expected in every input, and the others only where they are.
    in_first = owner is merge.inputs[0]
    expected = merge.inputs if in_first else list(shapes)
    reason = EXCLUDED if verdict else reason_to_copy
    if reason or len(expected) == 1 < len(merge.inputs):
        return Decision("copied", reason or f"only in {owner.letter}", [owner], fitting)
    if len(fitting) == len(expected):
        reason = "in every input" if in_first else "in several inputs, but not in A"
        return Decision("blended", reason, expected, fitting)
    mismatch = _mismatch(merge, name, shapes, expected)
    if merge.mismatch == "skip":
        return Decision("copied", mismatch, [owner], fitting, mismatched=True)
    reason, alone = f"with zeros: {mismatch}", len(fitting) == 1
    return Decision("blended", reason, expected, fitting, mismatched=True, alone=alone)
