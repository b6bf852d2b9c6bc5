"""Finding one model's weights in another that names, fuses or shapes them differently."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from engine.errors import StudioError
from engine.families.experts import expert_of, has_both_experts
from engine.families.layout import SECOND_EXPERT, Key, Place, locate_tensors
from engine.families.vae import locate_vae
from engine.files.header import JoinedTensor, StoredTensor
from engine.files.model import has_rows
from engine.operations.inputs import Input

_OTHER_EXPERT = {"model": SECOND_EXPERT, SECOND_EXPERT: "model"}


def _locate(source: Input, names: Collection[str], other: Input) -> dict[Key, Place]:
    """The keys of some tensors. Of two experts, the one that `other` is counts as the model."""
    wanted = {source.model.tensors[name] for name in names}
    model = source.model.only(wanted.__contains__)
    places = locate_vae(model, source.identity)
    wanted -= {model.tensors[place.tensor] for place in places.values()}
    family = source.identity.table or other.identity.table
    places |= locate_tensors(model.only(wanted.__contains__), source.identity, family)
    if not has_both_experts(source.model) or has_both_experts(other.model):
        return places
    expert = expert_of(other.model)
    if expert is None:
        raise StudioError(
            f"{source.model.path}: holds a high-noise and a low-noise expert, and the name of "
            f"{other.model.name} does not say which of them it is. Give the subfolder transformer "
            "(high) or transformer_2 (low), or put high_noise or low_noise in that name."
        )
    if expert == "high":
        return places
    return {
        key._replace(component=_OTHER_EXPERT.get(key.component, key.component)): place
        for key, place in places.items()
    }


def _is_reshaped(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes hold the same values in order: a 1x1 convolution, or a flat table."""
    axes = [[length for length in shape if length != 1] for shape in (first, second)]
    same_order = first[:1] == second[:1] or axes[0] == axes[1] or 1 in map(len, axes)
    return same_order and math.prod(first) == math.prod(second)


def _assemble(
    like: StoredTensor, pieces: Sequence[tuple[StoredTensor, Place]], *, transposed: bool
) -> StoredTensor | None:
    """The tensor that some runs of rows make up, in the shape of `like` if it has that one too."""
    first, place = pieces[0]
    if len(pieces) == 1 and place.rows == (0, (*first.shape, 1)[0]) and not transposed:
        reshaped = _is_reshaped(first.shape, like.shape)
        return replace(first, shape=like.shape) if reshaped else first
    if not all(has_rows(tensor) and tensor.shape[1:] == first.shape[1:] for tensor, _ in pieces):
        return None
    columns = math.prod(first.shape[1:])
    runs = tuple((tensor, at.rows[0] * columns, at.rows[1] * columns) for tensor, at in pieces)
    shape = (sum(at.rows[1] - at.rows[0] for _, at in pieces), *first.shape[1:])
    if transposed:
        shape = shape[::-1]
    elif _is_reshaped(shape, like.shape):
        shape = like.shape
    dtype = first.dtype if all(tensor.dtype == first.dtype for tensor, _ in pieces) else "F32"
    return JoinedTensor(first.name, dtype, shape, first.path, first.offset, runs, transposed)


def find_weights(
    owner: Input, wanted: Collection[str], source: Input, spare: Collection[str]
) -> tuple[dict[str, StoredTensor], set[str]]:
    """Make the `wanted` tensors of `owner` from the `spare` ones of `source`, by the tables.

    Returns those that can be made, by the owner's names, and the spare tensors that they use.
    """
    theirs = _locate(source, spare, owner)
    keys: dict[str, list[Key]] = {}
    ours = _locate(owner, wanted, source)
    for key in sorted(ours, key=lambda key: ours[key].rows):
        keys.setdefault(ours[key].tensor, []).append(key)
    found: dict[str, StoredTensor] = {}
    used: set[str] = set()
    for name, own in keys.items():
        if not all(key in theirs for key in own):
            continue
        places = [theirs[key] for key in own]
        pieces = [(source.model.tensors[place.tensor], place) for place in places]
        transposed = ours[own[0]].transposed != places[0].transposed
        if tensor := _assemble(owner.model.tensors[name], pieces, transposed=transposed):
            found[name] = tensor
            used.update(place.tensor for place in places)
    return found, used
