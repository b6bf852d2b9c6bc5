"""Wan 2.2's high-noise and low-noise experts, which only the names of their files tell apart."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from engine.errors import StudioError
from engine.families.layout import SECOND_EXPERT
from engine.families.tables import Family
from engine.files.model import Model

Expert = Literal["high", "low"]

_FOLDERS: dict[str, Expert] = {"transformer": "high", "transformer_2": "low"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# Before other words, as in high_heels, "high" and "low" say nothing of noise.
_TECHNICAL = re.compile(r"\d+|[a-z]|lora|rank|model|fp|bf|epochs?|ep|steps?|wan|lightning|only|")
_INITIALS = {"HN": "high", "LN": "low"}
_GENERIC_FILE = re.compile(r"(diffusion_pytorch_|adapter_)?model\b|pytorch_lora_weights")


def _named_in(text: str, *, any_word: bool) -> Expert | None:
    named = set(re.findall(r"(high|low)[\W_]?noise", text.lower()))
    if not named:
        words = _WORD.findall(text)
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if any_word or word.isupper() or _TECHNICAL.fullmatch(following.lower()):
                named.add(_INITIALS.get(word, word.lower()))
    if ("high" in named) == ("low" in named):
        return None
    return "high" if "high" in named else "low"


def expert_of(model: Model, *, any_word: bool = False) -> Expert | None:
    """The expert that a file's name says it is for or, if that is a stock name, its folder's.

    With `any_word`, "high" and "low" count whatever follows them."""
    if model.is_pipeline:
        return None
    path = model.path.absolute() if isinstance(model.path, Path) else model.path
    if not path.is_dir() and _GENERIC_FILE.match(path.name):
        path = path.parent
    if path.name in _FOLDERS and path.with_name("transformer_2").is_dir():
        return _FOLDERS[path.name]
    return _named_in(path.name if path.is_dir() else path.stem, any_word=any_word)


def has_both_experts(model: Model) -> bool:
    return any(component.prefix == SECOND_EXPERT for component in model.components)


def refuse_mixed_experts(models: Sequence[Model], family: Family | None) -> None:
    """Refuse files whose names say that they are for different experts."""
    if not (family and family.has_experts):
        return
    # A doubtful word counts here, as it takes one of each to refuse.
    named = {expert_of(model) or expert_of(model, any_word=True): model for model in models}
    if "high" in named and "low" in named:
        raise StudioError(
            f"{named['low'].path}: by its name is for {family.name}'s low-noise expert, and "
            f"{named['high'].name} for the high-noise one. Choose files for one expert, or add "
            "--force."
        )
