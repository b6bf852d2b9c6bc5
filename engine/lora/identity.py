"""Which family some LoRAs are for, and which of their layers are the same one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine.errors import StudioError
from engine.lora.adapter import Adapter, Entry
from engine.lora.keys import Component
from engine.lora.tables import Family, Layer, Match, denoiser_families, load_table


@dataclass(frozen=True, slots=True)
class Located:
    """An entry, as the native form of `layer` or as its diffusers part number `part`."""

    entry: Entry
    component: Component
    layer: Layer
    part: int | None
    known: bool  # the layer is in a table; otherwise its names are just the flattened root


def _find_in_encoder(entry: Entry) -> tuple[Component, Match | None]:
    # Trainers number T5 as the second or the third encoder.
    if match := load_table("_t5").find(entry.root.flat):
        return "te3", match
    return entry.root.component, load_table("_clip").find(entry.root.flat)


def locate(entry: Entry, family: Family | None) -> Located:
    component, flat = entry.root.component, entry.root.flat
    if component == "model":
        match = family.find(flat) if family else None
    else:
        component, match = _find_in_encoder(entry)
    if match is None:
        return Located(entry, component, Layer(flat, (flat,)), None, known=False)
    return Located(entry, component, match.layer, match.part, known=True)


def _fits(entry: Entry, match: Match) -> bool:
    """Whether the rows of a fused layer divide as its table says."""
    shares = match.layer.shares
    for role, patch in entry.patches.items():
        outputs, inputs = patch.shape
        share = sum(shares) if match.part is None else shares[match.part]
        if match.layer.fused and (
            outputs % share if role == "diff_b" else outputs != share * inputs
        ):
            return False
    return True


def _evidence(adapter: Adapter, family: Family) -> str | None:
    """The lines that a family's marks are searched in, or None if the LoRA cannot be for it."""
    layers = [entry for entry in adapter.entries if entry.root.component == "model"]
    lines, spare = [], max(2, len(layers) // 20)
    for entry in layers:
        if (match := family.find(entry.root.flat)) is None:
            if (spare := spare - 1) < 0:
                return None
            continue
        if not _fits(entry, match):
            return None
        name = match.layer.parts[match.part or 0]
        style = (
            "either"
            if name == match.layer.native
            else "native"
            if match.part is None
            else "diffusers"
        )
        outputs, inputs = entry.patches["pair"].shape if "pair" in entry.patches else (0, 0)
        lines.append(f"{name} {outputs}x{inputs} {style}")
    if layers and not lines:
        return None
    if lines and any(e.root.component == "te2" == _find_in_encoder(e)[0] for e in adapter.entries):
        lines.append("te2 ")
    text = "\n".join(lines)
    return None if _shows(family.vetoes, text) else text


def _shows(patterns: Sequence[str], text: str) -> bool:
    return any(re.search(pattern, text, re.MULTILINE) for pattern in patterns)


def _choose(candidates: Sequence[tuple[Family, str]], *, hints: bool) -> Family | None:
    marked = [family for family, text in candidates if _shows(family.marks, text)]
    hinted = [family for family, text in candidates if hints and _shows(family.hints, text)]
    return marked[0] if marked else hinted[-1] if hinted else None


def find_family(adapters: Sequence[Adapter], *, force: bool = False) -> Family | None:
    """The family that all of the LoRAs fit. It is enough for one of them to show it."""
    table = [(f, [_evidence(adapter, f) for adapter in adapters]) for f in denoiser_families()]
    fitting = [(f, "\n".join(filter(None, texts))) for f, texts in table if None not in texts]
    if family := _choose(fitting, hints=True):
        return family
    shown = []
    for i, adapter in enumerate(adapters):
        if own := _choose([(f, text) for f, texts in table if (text := texts[i])], hints=False):
            shown.append((adapter.model, own))
    for model, own in shown[1:]:
        if own is not shown[0][1] and not force:
            raise StudioError(
                f"{model.path}: is a LoRA for {own.name}, and {shown[0][0].name} is one for "
                f"{shown[0][1].name}. Choose LoRAs trained on one model family."
            )
    return None
