"""Which family some LoRAs are for, and which of their layers are the same one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.errors import StudioError
from engine.families.tables import Family, Layer, Match, denoiser_families, load_table
from engine.lora.adapter import Adapter, Entry
from engine.lora.keys import Component
from engine.units import format_shape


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


@dataclass(frozen=True, slots=True)
class _Evidence:
    """The lines that a family's marks are searched in, or the layer that rules the family out."""

    text: str = ""
    misfit: Entry | None = None


def _line(entry: Entry, match: Match) -> str:
    name = match.layer.parts[match.part or 0]
    style = (
        "either" if name == match.layer.native else "native" if match.part is None else "diffusers"
    )
    outputs, inputs = entry.patches["pair"].shape if "pair" in entry.patches else (0, 0)
    return f"{name} {outputs}x{inputs} {style}"


def _evidence(adapter: Adapter, family: Family) -> _Evidence:
    layers = [entry for entry in adapter.entries if entry.root.component == "model"]
    lines, spare = [], max(2, len(layers) // 20)
    for entry in layers:
        if match := family.find(entry.root.flat):
            if not _fits(entry, match):
                return _Evidence(misfit=entry)
            lines.append((_line(entry, match), entry))
        # Extracted LoRAs have a direct change for every norm and table, named in many ways.
        elif (entry.whole or "pair" in entry.patches) and (spare := spare - 1) < 0:
            return _Evidence(misfit=entry)
    if layers and not lines:
        return _Evidence(misfit=layers[0])
    second = (e for e in adapter.entries if e.root.component == "te2" == _find_in_encoder(e)[0])
    if lines and (encoder := next(second, None)):
        lines.append(("te2 ", encoder))
    text = "\n".join(line for line, _ in lines)
    if _shows(family.vetoes, text):
        return _Evidence(misfit=next(e for line, e in lines if _shows(family.vetoes, line)))
    return _Evidence(text)


def _shows(patterns: Sequence[str], text: str) -> bool:
    return any(re.search(pattern, text, re.MULTILINE) for pattern in patterns)


def _choose(candidates: Sequence[tuple[Family, str]], *, hints: bool) -> Family | None:
    marked = [family for family, text in candidates if _shows(family.marks, text)]
    hinted = [family for family, text in candidates if hints and _shows(family.hints, text)]
    return marked[0] if marked else hinted[-1] if hinted else None


def _refuse_mixture(adapters: Sequence[Adapter], table: Mapping[str, Sequence[_Evidence]]) -> None:
    """Refuse a LoRA that cannot be for the family that another one shows."""
    shown = [
        _choose([(f, table[f.name][i].text) for f in denoiser_families()], hints=False)
        for i in range(len(adapters))
    ]
    for witness, family in zip(adapters, shown, strict=True):
        if family is None:
            continue
        for adapter, own, evidence in zip(adapters, shown, table[family.name], strict=True):
            if (entry := evidence.misfit) is None:
                continue
            pair = entry.patches.get("pair")
            layer = entry.root.text + (f" ({format_shape(pair.shape)})" if pair else "")
            cause = f"is a LoRA for {own.name}" if own else f"{layer} is no layer of {family.name}"
            raise StudioError(
                f"{adapter.model.path}: {cause}, and {witness.model.name} is a LoRA for "
                f"{family.name}. Choose LoRAs trained on one model family, or add --force to "
                "match their layers by name."
            )


def find_family(adapters: Sequence[Adapter], *, force: bool = False) -> Family | None:
    """The family that all of the LoRAs fit. It is enough for one of them to show it."""
    families = denoiser_families()
    table = {f.name: [_evidence(adapter, f) for adapter in adapters] for f in families}
    fitting = [
        (family, "\n".join(evidence.text for evidence in table[family.name]))
        for family in families
        if not any(evidence.misfit for evidence in table[family.name])
    ]
    family = _choose(fitting, hints=True)
    if family is None and not force:
        _refuse_mixture(adapters, table)
    return family
