"""The names of a model's blocks, and the orders in which block lists give them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from engine.families.kinds import Identity
from engine.families.layout import SECOND_EXPERT, locate_tensors
from engine.families.tables import Family, flatten
from engine.files.model import Model

# Its component ("model" for the denoiser, "te1" to "te3", or "other") and its native name.
LayerName = tuple[str, str]

_ANY_STACK = re.compile(r"(\w*?(?:blocks?|layers?))_\d+(_|$)")
_RANGE = re.compile(r"([A-Z]+)(\d\d)-\1(\d\d)")


def names_in(text: str) -> list[str]:
    """The blocks in a text like "BASE IN00-IN02": BASE, IN00, IN01 and IN02."""
    names = []
    for word in text.split():
        match = _RANGE.fullmatch(word)
        if match and match[2] <= match[3]:
            names += [f"{match[1]}{n:02}" for n in range(int(match[2]), int(match[3]) + 1)]
        else:
            names.append(word)
    return names


@dataclass(frozen=True)
class BlockMap:
    """`orders` are the block lists that fit, each written as `names_in` reads it."""

    orders: Sequence[str]
    stacks: Mapping[str, str]  # by flattened name, what the names of its blocks start with
    others: Mapping[str, str]  # as `Family.other_blocks`

    @property
    def longest(self) -> str:
        return max(self.orders, key=lambda order: len(names_in(order)))

    def block_of(self, layer: LayerName) -> str | None:
        text = f"{layer[0]} {flatten(layer[1])}"
        for stack, start in self.stacks.items():
            match = re.match(rf"model {stack}_(\d+)", text)
            if match:
                return f"{start}{int(match[1]):02}"
        return next((name for name, mark in self.others.items() if re.match(mark, text)), None)


def _depths(stacks: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    depths = {}
    for stack in stacks:
        matches = (re.match(rf"{stack}_(\d+)", name) for name in names)
        depths[stack] = max((int(match[1]) + 1 for match in matches if match), default=0)
    return depths


def _order(stacks: Mapping[str, str], depths: Mapping[str, int]) -> str:
    runs = ((start, depths[stack]) for stack, start in stacks.items())
    return " ".join(f"{start}00-{start}{depth - 1:02}" for start, depth in runs if depth)


def map_blocks(
    family: Family | None, layers: Iterable[LayerName], *, lora: bool, whole: bool
) -> BlockMap | None:
    """The blocks of a model, or of the models that a LoRA is for. None if they are not known.

    `layers` show the depth if they are those of a `whole` model. Else any published size that has
    room for them fits. Without a family, only one plain stack of blocks can be put in order."""
    if family and family.block_lists:
        orders = family.block_lists + (family.lora_block_lists if lora else [])
        return BlockMap(orders, family.block_names, family.other_blocks)
    names = [flatten(native) for component, native in layers if component == "model"]
    if family:
        found = [flatten(stack) for stack in family.blocks if stack in family.sizes[0].blocks]
    else:
        found = list({match[1] for match in map(_ANY_STACK.match, names) if match})
        if len(found) != 1:
            return None
    stacks = {stack: stack[0].upper() if len(found) > 1 else "B" for stack in found}
    seen = _depths(stacks, names)
    sizes = [size.blocks for size in family.sizes] if family and not whole else []
    roomy = [size for size in sizes if all(size[stack] >= seen[stack] for stack in stacks)]
    orders = list(dict.fromkeys(_order(stacks, depths) for depths in roomy or [seen]))
    if family is None:
        return BlockMap(orders, stacks, {})
    framed = [f"BASE IN {order} OUT" for order in orders]
    return BlockMap(framed + orders, stacks, family.other_blocks)


def name_layers(model: Model, identity: Identity) -> dict[str, LayerName]:
    """The layer of each tensor. In a model without a denoiser, everything counts as one."""
    layers = {}
    for key, place in locate_tensors(model, identity, identity.table).items():
        if place.tensor in identity.denoiser or not identity.denoiser:
            component = "model"
        else:
            component = "other" if key.component in {"model", "", SECOND_EXPERT} else key.component
        layers[place.tensor] = component, key.layer
    return layers
