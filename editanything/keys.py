"""What an EditAnything checkpoint holds, and which build that makes it."""

import re
from collections.abc import Iterable
from typing import Literal

from engine.files.model import Model

Build = Literal["first", "continuation"]

PAIR_KEY, EXTRAS_KEY = "editanything.pair_id", "editanything.extras"
EXTRAS = ("ref_adaln_proj", "role_embedding", "ref_attn", "ref_visual_proj")  # as names list them
UNAPPLIED = "adaln_single.linear"
TRAINED_BLOCKS = (12, 35)

ROLES = {
    "attn1": "Self-attention: holds the scene together",
    "attn2": "Attention to the text: follows the prompt",
    "ff": "Feed-forward: capacity for the new behaviour",
    "other": "Not one of the trained layers",
    "ref_adaln_proj": "The reference's overall look, added to every block's modulation",
    "role_embedding": "Marks the reference's tokens",
    "ref_attn": "Attention to the reference's details, in blocks 12 to 35",
    "ref_visual_proj": "Makes the tokens that ref_attn reads",
    UNAPPLIED: "Kept in the module, and never applied",
}
_GROUP = re.compile(
    r"(?:^|[._])(ref_adaln_proj|role_embedding|ref_attn|ref_visual_proj)[._]"
    r"|(?:^|\.)(?:audio_)?(adaln_single\.linear)\.|\.(attn1|attn2|ff)\."
)
_ANY_EXTRA = f"(?:{'|'.join(EXTRAS)})"
_FILE_NAME = re.compile(
    rf"(.*?)(?:_({_ANY_EXTRA}(?:-{_ANY_EXTRA})*))?"
    r"(?:\.(all|standard|module|editanything_module))?(?:\.safetensors|\.sft)?",
    re.IGNORECASE | re.DOTALL,
)


def group_of(key: str) -> str:
    match = _GROUP.search(key)
    return match[match.lastindex or 0] if match else "other"


def in_module(key: str) -> bool:
    return group_of(key) in {*EXTRAS, UNAPPLIED}


def extras_among(keys: Iterable[str]) -> tuple[str, ...]:
    groups = set(map(group_of, keys))
    return tuple(extra for extra in EXTRAS if extra in groups)


def parse_file_name(name: str) -> tuple[str, str, str]:
    """A file's base name, the extras that it lists, and its half. The last two may be empty."""
    match = _FILE_NAME.fullmatch(name)
    base, extras, half = match.groups("") if match else (name, "", "")
    return base, extras, half.lower()


def stated_extras(model: Model) -> tuple[str, ...]:
    """The extras that a file was trained with. A standard half can only say so, not show it."""
    stated = model.metadata.get(EXTRAS_KEY) or parse_file_name(model.name)[1].lower()
    return extras_among(model.tensors) or tuple(e for e in EXTRAS if e in stated.split("-"))


def build_of(extras: Iterable[str]) -> Build | None:
    extras = set(extras)
    if extras & {"ref_attn", "ref_visual_proj"}:
        return "continuation"
    return "first" if extras else None
