"""The tables in `data/`, one a family: how it is recognised, its names, and who loads them.

In a name `#` is a number and `{a,b}` a choice, and both sides of a line run in step. Within a
group, every block has every layer. A file whose name starts with `_` is not a family: it is a
text encoder, or a part that several families extend.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

_FOLDER = Path(__file__).with_name("data")
_CHOICE = re.compile(r"\{(.*?)\}")
_NUMBER = re.compile(r"(?<![^_])(?:\d+|#)(?![^_])")  # a whole part of a flattened name

RowRange = tuple[int, int]  # the first of some rows, and the row after the last
Shape = tuple[int, int]  # outputs and inputs


def flatten(name: str) -> str:
    """Names are compared in this form, because nothing but a table can put the dots back."""
    return name.replace(".", "_")


@dataclass(frozen=True, slots=True)
class Layer:
    """A native layer, and the diffusers layers that make up its rows, with their shares of them."""

    native: str
    parts: tuple[str, ...]
    shares: tuple[int, ...] = (1,)
    swapped: bool = False  # diffusers has the two halves of its rows the other way round

    @property
    def fused(self) -> bool:
        return len(self.parts) > 1

    def part_rows(self, outputs: int) -> list[RowRange]:
        """Where each part lies in a native weight of this many rows."""
        unit = outputs // sum(self.shares)
        return list(pairwise(accumulate((unit * share for share in self.shares), initial=0)))


@dataclass(frozen=True, slots=True)
class Match:
    """A name in a table: that of the whole native layer, or of its diffusers part number `part`."""

    layer: Layer
    part: int | None
    is_alias: bool = False
    span: int = 1  # how many parts it holds, from `part` on


def _expand(template: str) -> list[str]:
    pieces = _CHOICE.split(template)
    options = [piece.split(",") if i % 2 else [piece] for i, piece in enumerate(pieces)]
    return ["".join(choice) for choice in product(*options)]


def _in_step(lines: dict[str, str]) -> list[tuple[str, str]]:
    return [pair for a, b in lines.items() for pair in zip(_expand(a), _expand(b), strict=True)]


def _within(block: str, name: str) -> str:
    return f"{block}.{name}" if block else name


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Group(_Strict):
    """Keys are native names, which are ComfyUI's, and values are diffusers'."""

    blocks: dict[str, str] = {"": ""}
    layers: dict[str, str] = {}
    same: list[str] = []
    fused: dict[str, dict[str, int]] = {}  # each part's share of the rows; the first is square
    aliases: dict[str, str] = {}  # a further name, and the native or diffusers name that it means

    def lines(self) -> Iterator[tuple[str, dict[str, int]]]:
        plain = _in_step(self.layers | {name: name for name in self.same})
        inner = [*((native, {part: 1}) for native, part in plain), *self.fused.items()]
        for (block, other), (native, parts) in product(_in_step(self.blocks), inner):
            yield _within(block, native), {_within(other, p): share for p, share in parts.items()}

    def alias_lines(self) -> Iterator[tuple[str, list[str]]]:
        """Each alias, and what it may mean in either naming of its block."""
        for blocks, (alias, name) in product(_in_step(self.blocks), _in_step(self.aliases)):
            for block in blocks:
                yield _within(block, alias), [_within(other, name) for other in blocks]


class Takes(_Strict):
    """What diffusers makes of one style of names, as patterns over the names of tensors.

    It applies the `patches` that match in full, if some name has `needs` in it. `fatal_strays`
    matches the start of a stray tensor that stops the file from loading. By default it applies
    the denoiser's and CLIP's plain pairs under dotted names, and no stray loads.
    """

    patches: list[str] = [
        r"(?!lora_|text_encoder).+\.lora_([AB]\.weight|B\.bias)",
        r"text_encoder(_2)?\.(text_model|text_projection)\..*",
    ]
    needs: str = ""
    fatal_strays: str = ""


class Size(_Strict):
    """A published size. `blocks` counts the blocks under each native name."""

    name: str = ""
    width: int
    blocks: dict[str, int]


class Family(_Strict):
    """One table.

    A model is described by lines like `img_in.weight 3072x64`. It is of this family if they hold
    every fragment of one of the `signatures`, and none that starts with `!`. `variants` are
    patterns over the same lines.

    A LoRA is described by lines like `mid_block.x 640x768 5:6 native`: a layer's diffusers name,
    its outputs x inputs, their ratio, and `native`, `diffusers`, `either` or `alias` for the way
    that the file names it. `marks`, `hints` and `vetoes` are patterns over those. A mark shows this
    family, a hint does if the LoRA also has one of its sizes, and a veto rules it out.
    """

    name: str
    groups: list[_Group]
    signatures: list[list[str]] = []
    variants: dict[str, str] = {}
    sizes: list[Size] = []
    marks: list[str] = []
    hints: list[str] = []
    vetoes: list[str] = []

    blocks: list[str] = []  # the native names of its stacks of blocks, in the order that they run
    # Without lists of its own, a family's blocks are numbered through the stacks of its `sizes`.
    block_lists: list[str] = []  # the orders that people's block lists have
    lora_block_lists: list[str] = []
    block_names: dict[str, str] = {}  # for those: how the names of each stack's blocks start
    # The first block whose pattern matches a layer like `model img_in` or `te1 text_projection`.
    other_blocks: dict[str, str] = {
        "BASE": r"te\d|other (?!model_ema)",
        "OUT": r"model (final_layer|head|last|norm_out|(audio_)?(proj_out|scale_shift_table))",
        "IN": r"model (?!(single_)?transformer_blocks)",
    }
    spans: dict[str, int] = {}  # aliases that hold several equal parts of a fused layer
    swapped: list[str] = []
    swapped_if_double: list[str] = []  # only where the layer has twice as many outputs as inputs
    kernels: dict[str, int] = {}  # the size of a convolution, by a pattern for its diffusers name
    lacks: list[str] = []  # patterns for native layers that some or all of its models do not have
    delicate: list[str] = []  # patterns for native layers within blocks that FP8 would harm
    markers: list[str] = []  # tensors whose presence changes how a model is sampled
    extras: list[str] = []  # patterns for tensors that a LoRA may carry beside its layers
    has_experts: bool = False  # a high-noise and a low-noise model, with the same names and shapes

    diffusers_prefix: str = "transformer."
    own_components: list[str] = []  # what diffusers keeps beside the denoiser, and not in it
    kohya_uses_diffusers_names: bool = False
    one_alpha: bool = False  # diffusers misreads kohya layers whose alphas differ
    comfy_renames: dict[str, str] = {}  # patterns, and their replacements in `comfy` names
    encoders: dict[str, tuple[str, str]] = {}  # each text encoder's kohya and diffusers prefix
    loads_in: dict[str, list[str]] = {}  # by style, for a LoRA of plain pairs
    diffusers_takes: dict[str, Takes] = {}
    comfy_skips: dict[str, str] = {}  # by style, a pattern for the tensors that ComfyUI passes over

    @cached_property
    def _index(self) -> dict[str, list[tuple[list[str], Match]]]:
        """By flattened name with its numbers masked: the numbers it must have, and the line."""
        matches: dict[str, Match] = {}
        for native, parts in (line for group in self.groups for line in group.lines()):
            layer = Layer(native, tuple(parts), tuple(parts.values()), native in self.swapped)
            for part, name in [(None, native), *enumerate(parts)]:
                matches.setdefault(name, Match(layer, part))
        for alias, meanings in (line for group in self.groups for line in group.alias_lines()):
            meant = next(matches[name] for name in meanings if name in matches)
            span = self.spans.get(alias.rpartition(".")[2], 1)
            matches.setdefault(alias, replace(meant, is_alias=True, span=span))
        index: dict[str, list[tuple[list[str], Match]]] = {}
        for name, match in matches.items():
            masked, numbers = mask(flatten(name))
            index.setdefault(masked, []).append((numbers, match))
        return index

    @cached_property
    def _first_words(self) -> tuple[str, ...]:
        """What all of its names start with. Most tables are ruled out by these, unexpanded."""
        starts: list[str] = []
        for group in self.groups:
            names = [*group.blocks, *group.blocks.values()]
            if "" in names:
                names = [*group.layers, *group.layers.values(), *group.same, *group.aliases]
            starts += [flatten(name.partition(".")[0]) for text in names for name in _expand(text)]
        return tuple(set(starts))

    def find(self, flat: str, shape: Shape | None = None) -> Match | None:
        """Look a flattened name up. `shape` is the weight's, or (outputs, 1) for a lone bias."""
        if not flat.startswith(self._first_words):
            return None
        masked, numbers = mask(flat)
        for wanted, match in self._index.get(masked, ()):
            if all(w in {"#", n} for w, n in zip(wanted, numbers, strict=True)):
                if "#" not in wanted:
                    return match
                layer, number = match.layer, numbers[wanted.index("#")]
                parts = tuple(part.replace("#", number) for part in layer.parts)
                swapped = layer.native in self.swapped_if_double and self._is_double(shape)
                layer = Layer(layer.native.replace("#", number), parts, layer.shares, swapped)
                return Match(layer, match.part, match.is_alias, match.span)
        return None

    def _is_double(self, shape: Shape | None) -> bool:
        if shape is None:
            return True
        widths = [size.width for size in self.sizes] if shape[1] == 1 else [shape[1]]
        return shape[0] / 2 in widths

    def kernel_of(self, layer: Layer) -> int:
        return next((n for text, n in self.kernels.items() if re.search(text, layer.parts[0])), 0)

    def may_lack(self, native: str) -> bool:
        return any(re.match(pattern, native) for pattern in self.lacks)

    def is_delicate(self, native: str) -> bool:
        return any(re.search(pattern, native) for pattern in self.delicate)

    def block_of(self, native: str) -> tuple[str, int] | None:
        """The stack that a native layer is in, and its block's number. Others are in none."""
        for stack in self.blocks:
            if native.startswith(f"{stack}."):
                return stack, int(native[len(stack) + 1 :].partition(".")[0])
        return None

    def stack_number(self, block: str) -> int:
        """Where a block's stack comes in the model, in either naming. Unknown ones come last."""
        for group in self.groups:
            for names in _in_step(group.blocks):
                stacks = [re.split(r"\.[\d#]", name)[0] for name in names]
                pattern = rf"(^|[./])({'|'.join(stacks)})\."
                if stacks[0] in self.blocks and re.search(pattern, block):
                    return self.blocks.index(stacks[0])
        return len(self.blocks)


@lru_cache(maxsize=8192)
def mask(flat: str) -> tuple[str, list[str]]:
    """A flattened name with `#` for each number, and those numbers."""
    return _NUMBER.sub("#", flat), _NUMBER.findall(flat)


@cache
def _read(stem: str) -> dict[str, Any]:
    table = tomllib.loads((_FOLDER / f"{stem}.toml").read_text(encoding="utf-8"))
    base = _read(table.pop("extends")) if "extends" in table else {}
    return base | table | {"groups": base.get("groups", []) + table.get("groups", [])}


@cache
def load_table(stem: str) -> Family:
    return Family(**_read(stem))


@cache
def denoiser_families() -> list[Family]:
    return [load_table(stem) for stem in sorted(p.stem for p in _FOLDER.glob("[!_]*.toml"))]
