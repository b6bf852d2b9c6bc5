"""Which programs load a result, given the tensors that it has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine.families.tables import Takes
from engine.lora.naming import Naming
from engine.units import count_of, some_of

_FORGE_MOST_STRAYS = 12


@dataclass(frozen=True)
class Contents:
    """The names of a result's tensors."""

    patches: Sequence[str]  # pairs and direct changes
    whole: Sequence[str]
    strays: Sequence[str]


def _lost_in_diffusers(takes: Takes, contents: Contents) -> list[str]:
    taken = re.compile("|".join(takes.patches))
    return [
        *contents.whole,
        *(name for name in contents.patches if not taken.fullmatch(name)),
        *(name for name in contents.strays if re.match(takes.fatal_strays, name)),
    ]


def find_loaders(naming: Naming, contents: Contents) -> tuple[list[str], list[str]]:
    """The programs known to apply all of a result, and a warning for each that it loses."""
    if naming.style == "peft":
        return ["PEFT"], []
    if naming.family is None:
        return [], []
    programs, lost = naming.family.loads_in[naming.style], {}
    takes = naming.family.diffusers_takes.get(naming.style, Takes())
    if "diffusers" in programs and (names := _lost_in_diffusers(takes, contents)):
        lost["diffusers"] = (
            f"Under {naming.style} names, diffusers refuses this LoRA or passes over part of it, "
            f"because of {count_of(len(names), 'tensor')}: {some_of(names)}. To load it there, "
            "use --names diffusers, and --discard what those names cannot hold."
            if not naming.splits
            else f"diffusers passes over the T5 encoder's layers: {some_of(names)}."
        )
    if "Forge" in programs and len(contents.strays) > _FORGE_MOST_STRAYS:
        lost["Forge"] = (
            f"Forge skips a LoRA with more than {_FORGE_MOST_STRAYS} keys that it does not know, "
            f"and this one has {len(contents.strays):,}. To load it there, --discard them."
        )
    return [program for program in programs if program not in lost], list(lost.values())
