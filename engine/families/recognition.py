"""Which family some sets of layers are from, judged by their names, proportions and sizes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.families.roots import Root, find_layer
from engine.families.tables import Family, Match, Shape, Size, denoiser_families


class Sighting(NamedTuple):
    """One layer of a file."""

    root: Root
    shape: Shape | None  # of its weight, if the file shows it
    telling: bool  # extracted LoRAs have direct changes under many names, which rule nothing out


@dataclass
class Evidence:
    """What a file's layers say for one family. With a `misfit`, they rule it out."""

    lines: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    blocks: dict[str, set[int]] = field(default_factory=dict)
    unknown: int = 0
    aliases: int = 0
    misfit: Sighting | None = None

    def add(self, match: Match, shape: Shape | None, block: tuple[str, int] | None) -> None:
        self.lines.append(_line(match, shape))
        self.aliases += match.is_alias
        if shape:
            self.shapes.append(shape)
        if block:
            self.blocks.setdefault(block[0], set()).add(block[1])

    def has_width(self, size: Size) -> bool:
        within = all(max(self.blocks.get(stack, {0})) < n for stack, n in size.blocks.items())
        return within and 2 * sum(size.width in shape for shape in self.shapes) > len(self.shapes)

    def has_depth(self, size: Size) -> bool:
        """Whether each stack that the layers are in is covered from its first block to its last."""
        stacks = size.blocks.keys() & self.blocks.keys()
        return bool(stacks) and all(self.blocks[s] == set(range(size.blocks[s])) for s in stacks)


def _fits(match: Match, shape: Shape | None) -> bool:
    """Whether the rows of a fused layer divide as its table says."""
    if not (shape and match.layer.fused):
        return True
    shares = match.layer.shares
    share = sum(shares) if match.part is None else shares[match.part] * match.span
    return shape[0] * shares[0] == share * shape[1]


def _line(match: Match, shape: Shape | None) -> str:
    name, style = match.layer.parts[match.part or 0], "diffusers"
    if match.is_alias:
        style = "alias"
    elif name == match.layer.native:
        style = "either"
    elif match.part is None:
        style = "native"
    outputs, inputs = shape or (0, 0)
    unit = math.gcd(outputs, inputs) or 1
    return f"{name} {outputs}x{inputs} {outputs // unit}:{inputs // unit} {style}"


def _encoder_line(root: Root) -> str | None:
    component = find_layer(root, None).component
    if component == "te3":
        return f"T5 as {root.prefix}"
    return "te2 " if component == "te2" else None


def _shows(patterns: Sequence[str], lines: Sequence[str]) -> bool:
    text = "\n".join(lines)
    return bool(text) and any(re.search(pattern, text, re.MULTILINE) for pattern in patterns)


def weigh(sightings: Sequence[Sighting], family: Family) -> Evidence:
    """Look a file's layers up in a family's table. A few may be missing from it."""
    layers = [sighting for sighting in sightings if sighting.root.component == "model"]
    evidence, seen = Evidence(), []
    for sighting in layers:
        match = family.find(sighting.root.flat, sighting.shape)
        if match is None:
            evidence.unknown += sighting.telling
            if evidence.unknown > max(2, len(layers) // 20):
                return Evidence(misfit=sighting)
            continue
        if not _fits(match, sighting.shape):
            return Evidence(misfit=sighting)
        seen.append(sighting)
        evidence.add(match, sighting.shape, family.block_of(match.layer.native))
    if not seen:
        return Evidence(misfit=layers[0] if layers else None)
    for sighting in sightings:
        line = sighting.root.component != "model" and _encoder_line(sighting.root)
        if line:
            seen.append(sighting)
            evidence.lines.append(line)
    if _shows(family.vetoes, evidence.lines):
        culprits = zip(evidence.lines, seen, strict=True)
        return Evidence(misfit=next(s for line, s in culprits if _shows(family.vetoes, [line])))
    return evidence


class _Rank(NamedTuple):
    """How well a family fits. The fields are compared in this order."""

    marked: bool
    known: int  # less one for each layer that the table lacks
    has_width: bool
    has_depth: bool
    plain: int  # less one for each alias


def _rank(family: Family, files: Sequence[Evidence]) -> _Rank | None:
    if any(evidence.misfit for evidence in files):
        return None
    lines = [line for evidence in files for line in evidence.lines]
    sizes = [
        (all(e.has_width(size) for e in files if e.shapes), any(e.has_depth(size) for e in files))
        for size in family.sizes
    ]
    has_width, has_depth = max(sizes, default=(False, False))
    has_width = has_width and any(evidence.shapes for evidence in files)
    marked = _shows(family.marks, lines)
    if not (marked or ((has_width or has_depth or not sizes) and _shows(family.hints, lines))):
        return None
    unknown, aliases = sum(e.unknown for e in files), sum(e.aliases for e in files)
    return _Rank(marked, -unknown, has_width, has_depth, -aliases)


def choose_family(files: Sequence[dict[str, Evidence]]) -> Family | None:
    """The family that all files fit, given each one's evidence by family. One may show it."""
    ranks = [(_rank(f, [evidence[f.name] for evidence in files]), f) for f in denoiser_families()]
    best = max((rank for rank, _ in ranks if rank), default=None)
    if best is None:
        return None
    winners = [family for rank, family in ranks if rank == best]
    # Families that share a mark have the same native names for these layers, so the first will do.
    return winners[0] if best.marked or len(winners) == 1 else None
