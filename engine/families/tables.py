"""The name tables in `data/`: each layer's native name, and its name in diffusers.

In a table `#` is a number and `{a,b}` a choice, and both sides of a line run in step. Within a
group, every block has every layer. A file whose name starts with `_` is not a family.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

_FOLDER = Path(__file__).with_name("data")
_CHOICE = re.compile(r"\{(.*?)\}")
_NUMBER = re.compile(r"(?<![^_])(?:\d+|#)(?![^_])")  # a whole part of a flattened name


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


@dataclass(frozen=True, slots=True)
class Match:
    """A name in a table: the layer's native name, or that of its diffusers part number `part`."""

    layer: Layer
    part: int | None


def _expand(template: str) -> list[str]:
    pieces = _CHOICE.split(template)
    options = [piece.split(",") if i % 2 else [piece] for i, piece in enumerate(pieces)]
    return ["".join(choice) for choice in product(*options)]


def _in_step(lines: dict[str, str]) -> list[tuple[str, str]]:
    return [pair for a, b in lines.items() for pair in zip(_expand(a), _expand(b), strict=True)]


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid")

    blocks: dict[str, str] = {"": ""}
    layers: dict[str, str] = {}
    same: list[str] = []
    fused: dict[str, dict[str, int]] = {}  # each part's rows, in multiples of the layer's width

    def lines(self) -> Iterator[tuple[str, dict[str, int]]]:
        plain = _in_step(self.layers | {name: name for name in self.same})
        inner = [*((native, {part: 1}) for native, part in plain), *self.fused.items()]
        for (block, other), (native, parts) in product(_in_step(self.blocks), inner):
            named = {f"{other}.{part}".lstrip("."): share for part, share in parts.items()}
            yield f"{block}.{native}".lstrip("."), named


class Takes(BaseModel):
    """What diffusers makes of one style of names, as patterns over the names of tensors.

    It applies the `patches` that match in full. `fatal_strays` matches the start of a stray tensor
    that stops the file from loading. By default it applies all but T5's layers, and no stray loads.
    """

    model_config = ConfigDict(extra="forbid")

    patches: list[str] = [r"(?!.*\.encoder\.block\.).*"]
    fatal_strays: str = ""


class Family(BaseModel):
    """`marks`, `hints` and `vetoes` are searched for in lines like `mid_block.x 640x768 native`.

    A line has a layer's diffusers name, its outputs x inputs, and `native`, `diffusers` or `either`
    for the way that the file names it. A mark shows this family, a hint suggests it where nothing
    has a mark, and a veto rules it out.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    groups: list[_Group]
    diffusers_prefix: str = "transformer."
    kohya_uses_diffusers_names: bool = False
    has_t5: bool = False
    swapped: list[str] = []
    kernels: dict[str, int] = {}  # the size of a convolution, by a pattern for its diffusers name
    marks: list[str] = []
    hints: list[str] = []
    vetoes: list[str] = []
    loads_in: dict[str, list[str]] = {}  # by style, for a LoRA of plain pairs
    diffusers_takes: dict[str, Takes] = {}

    @cached_property
    def _index(self) -> dict[str, list[tuple[list[str], Match]]]:
        """By flattened name with its numbers masked: the numbers it must have, and the line."""
        index: dict[str, list[tuple[list[str], Match]]] = {}
        for native, parts in (line for group in self.groups for line in group.lines()):
            layer = Layer(native, tuple(parts), tuple(parts.values()), native in self.swapped)
            for part, name in [(None, native), *enumerate(parts)]:
                flat = flatten(name)
                entry = _NUMBER.findall(flat), Match(layer, part)
                index.setdefault(_NUMBER.sub("#", flat), []).append(entry)
        return index

    def kernel_of(self, layer: Layer) -> int:
        return next((n for text, n in self.kernels.items() if re.search(text, layer.parts[0])), 0)

    def find(self, flat: str) -> Match | None:
        masked, numbers = _mask(flat)
        for wanted, match in self._index.get(masked, ()):
            if all(w in {"#", n} for w, n in zip(wanted, numbers, strict=True)):
                layer = match.layer
                if "#" in wanted:
                    number = numbers[wanted.index("#")]
                    parts = tuple(part.replace("#", number) for part in layer.parts)
                    layer = Layer(layer.native.replace("#", number), parts, layer.shares)
                return Match(layer, match.part)
        return None


@lru_cache(maxsize=8192)
def _mask(flat: str) -> tuple[str, list[str]]:
    return _NUMBER.sub("#", flat), _NUMBER.findall(flat)


def _read(stem: str) -> dict[str, Any]:
    table = tomllib.loads((_FOLDER / f"{stem}.toml").read_text(encoding="utf-8"))
    base = _read(table.pop("extends")) if "extends" in table else {}
    return base | table | {"groups": base.get("groups", []) + table.get("groups", [])}


@cache
def load_table(stem: str) -> Family:
    return Family(**_read(stem))


def denoiser_families() -> list[Family]:
    return [load_table(path.stem) for path in sorted(_FOLDER.glob("[!_]*.toml"))]
