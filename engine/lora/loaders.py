"""Which programs load a result, given the tensors that it has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.errors import StudioError
from engine.families.tables import Takes, mask
from engine.lora.identity import Located
from engine.lora.naming import Naming, Style
from engine.units import count_of, some_of

_FORGE_MOST_STRAYS = 12
_COMFY_UNREAD = re.compile(r"\.(lora_B\.bias|diff_m|magnitude|lora_magnitude_vector[\w.]*)$")
_WHOLE_WEIGHT = re.compile(r"norm\w*\.(scale|weight)$")  # as in Flux's control LoRAs


@dataclass(frozen=True)
class Contents:
    """The names of a result's tensors."""

    patches: Sequence[str]  # pairs and direct changes
    whole: Sequence[str]
    strays: Sequence[str]


def _lost_in_diffusers(takes: Takes, contents: Contents) -> list[str]:
    if not any(re.search(takes.needs, name) for name in contents.patches):
        return list(contents.patches)
    taken = re.compile("|".join(takes.patches))
    return [
        *contents.whole,
        *(name for name in contents.patches if not taken.fullmatch(name)),
        *(name for name in contents.strays if re.match(takes.fatal_strays, name)),
    ]


def _lost_in_comfy(skips: str | None, contents: Contents) -> list[str]:
    unread = [
        name
        for name in (*contents.patches, *contents.whole)
        if _COMFY_UNREAD.search(name) or (skips and re.match(skips, name))
    ]
    return unread + [name for name in contents.strays if _WHOLE_WEIGHT.search(name)]


def find_loaders(naming: Naming, contents: Contents) -> tuple[list[str], list[str]]:
    """The programs known to apply all of a result, and a warning for each that it loses."""
    style, family = naming.style, naming.family
    if style == "peft":
        return ["PEFT"], []
    if family is None:
        return [], []
    programs, lost = family.loads_in[style], {}
    names = _lost_in_diffusers(family.diffusers_takes.get(style, Takes()), contents)
    if names:
        lost["diffusers"] = (
            f"Under {style} names, diffusers refuses this LoRA or passes over part of it, "
            f"because of {count_of(len(names), 'tensor')}: {some_of(names)}. To load it there, "
            "use --names diffusers, and --discard what those names cannot hold."
        )
    names = _lost_in_comfy(family.comfy_skips.get(style), contents)
    if names:
        lost["ComfyUI"] = lost["Forge"] = (
            f"Under {style} names, ComfyUI passes over {count_of(len(names), 'tensor')}: "
            f"{some_of(names)}."
        )
    elif len(contents.strays) > _FORGE_MOST_STRAYS:
        lost["Forge"] = (
            f"Forge skips a LoRA with more than {_FORGE_MOST_STRAYS} keys that it does not know, "
            f"and this one has {len(contents.strays):,}. To load it there, --discard them."
        )
    warnings = dict.fromkeys(lost[program] for program in programs if program in lost)
    return [program for program in programs if program not in lost], list(warnings)


def _count_loaders(
    naming: Naming, layers: Sequence[Sequence[Located]], strays: Sequence[str]
) -> int:
    """How many programs would load these layers under a naming, or -1 if it cannot hold them."""
    patches: list[str] = []
    whole: list[str] = []
    for spellings in layers:
        try:
            root = naming.root(spellings)
        except StudioError:
            return -1
        for entry in (located.entry for located in spellings):
            if naming.splits and ("pair" not in entry.patches or "diff" in entry.patches):
                return -1
            if entry.whole:
                whole += [tensor.name for tensor in entry.tensors]
            patches += [naming.keys(role, root, p.up.name)[1] for role, p in entry.patches.items()]
    if naming.splits and strays:
        return -1
    return len(find_loaders(naming, Contents(patches, whole, strays))[0])


def _kind_of(located: Located) -> tuple[object, ...]:
    entry = located.entry
    return entry.root.prefix, mask(entry.root.flat)[0], entry.whole, *entry.patches


def most_loaded(
    naming: Naming, layers: Sequence[Sequence[Located]], strays: Sequence[str]
) -> Style:
    """The style in which these layers, each in its inputs' spellings, load in most programs.

    A tie goes to `comfy`, and after it to the style that does not have to fuse q, k and v."""
    # One block's layer speaks for the same layer in the others.
    kinds = {tuple(map(_kind_of, group)): group for group in layers}
    styles: list[Style] = ["comfy", "kohya", "diffusers"]
    if any(located.is_part for group in layers for located in group):
        styles = ["comfy", "diffusers", "kohya"]
    examples = list(kinds.values())
    return max(styles, key=lambda s: _count_loaders(replace(naming, style=s), examples, strays))
