"""The names that a result is written under."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from engine.errors import StudioError
from engine.families.roots import NATIVE_PREFIXES, Component
from engine.families.tables import Family, flatten, load_table
from engine.lora.adapter import Adapter, Role
from engine.lora.identity import Located
from engine.lora.keys import MODULATION, MODULATION_SUFFIX

Style = Literal["comfy", "kohya", "diffusers", "peft"]

PEFT_PREFIX = "base_model.model."
KOHYA_DOWN = ".lora_down.weight"

# For a family that is not known: each encoder's kohya and diffusers prefix.
_USUAL_ENCODERS = {
    "te1": ("lora_te1_", "text_encoder."),
    "te2": ("lora_te2_", "text_encoder_2."),
    "te3": ("lora_te3_", "text_encoder_3."),
}


def has_native_prefix(located: Located) -> bool:
    return located.entry.root.prefix in NATIVE_PREFIXES


@dataclass(frozen=True)
class Naming:
    """A style, applied to a family. Without a family, `comfy` keeps the roots of `anchor`.

    A name that the style's program would skip, or that only a guess could give, is refused.
    With `force` the guess is written."""

    style: Style
    family: Family | None
    anchor: Adapter | None = None
    force: bool = False

    @property
    def splits(self) -> bool:
        """Whether layers take their diffusers form, with q, k and v apart."""
        return self.style in {"diffusers", "peft"}

    def root(self, spellings: Sequence[Located], part: int = 0) -> str:
        """The root for a layer that the inputs spell in these ways, or for one part of it."""
        first, family = spellings[0], self.family
        dotted = next((s.entry.root.name for s in spellings if s.entry.root.is_dotted), None)
        if first.component != "model":
            return self._encoder_root(first, dotted)
        if not (family and first.known):
            return self._unknown_root(spellings, dotted)
        name = first.layer.native
        if self.splits or (self.style == "kohya" and family.kohya_uses_diffusers_names):
            name = first.layer.parts[part]
        elif self.style == "comfy":
            for pattern, replacement in family.comfy_renames.items():
                name = re.sub(pattern, replacement, name)
        if self.splits and name.partition(".")[0] in family.own_components:
            self._refuse_for_peft(first, "is outside the transformer")
            return name
        return self._model_root(name)

    def keys(self, role: Role, root: str, stored: str = "") -> tuple[str, str]:
        """The names for `down`, if there is one, and `up`. `stored` is an input's name for `up`."""
        if stored.endswith(MODULATION_SUFFIX):
            return "", root[: -len(MODULATION)] + MODULATION_SUFFIX
        if role == "diff_b" and self.splits:
            return "", f"{root}.lora_B.bias"
        if stored.endswith((".w_norm", ".b_norm")):
            return "", f"{root}.{stored.rpartition('.')[2]}"
        if role != "pair":
            return "", f"{root}.{role}"
        if stored.endswith(".lora_embedding_B"):
            return f"{root}.lora_embedding_A", f"{root}.lora_embedding_B"
        # Under a flattened root, only this spelling loads in every program that reads such roots.
        if self.style == "kohya" or (not self.family and root.startswith(("lora_", "lycoris_"))):
            return root + KOHYA_DOWN, f"{root}.lora_up.weight"
        return f"{root}.lora_A.weight", f"{root}.lora_B.weight"

    def _model_root(self, name: str) -> str:
        if self.style == "kohya":
            return f"lora_unet_{flatten(name)}"
        if self.style == "diffusers":
            return (self.family.diffusers_prefix if self.family else "transformer.") + name
        return (PEFT_PREFIX if self.style == "peft" else "diffusion_model.") + name

    def _unknown_root(self, spellings: Sequence[Located], dotted: str | None) -> str:
        """Without a table, a layer can only move between prefixes that take the same names."""
        first = spellings[0]
        if self.style == "comfy" and not self.family:
            return self._like_anchor(first, dotted)
        same_side = any(has_native_prefix(located) != self.splits for located in spellings)
        if not (same_side or self.force or self.style == "peft"):
            raise self._unknown_name(first, ", or add --force to change only its prefix")
        if self.style == "kohya":
            return self._model_root(first.entry.root.name)
        if dotted:
            return self._model_root(dotted)
        if self.splits:
            raise self._unknown_name(first)
        return first.entry.root.text

    def _encoder_root(self, first: Located, dotted: str | None) -> str:
        self._refuse_for_peft(first, "is in a text encoder")
        component, native = first.component, first.layer.native
        encoders = self.family.encoders if self.family else {}
        kohya, diffusers = encoders.get(component, _USUAL_ENCODERS[component])
        is_clip = first.table is load_table("_clip")
        if self.style == "diffusers":
            if first.table and not (is_clip or self.force):
                raise _refusal(
                    first,
                    f"is in a {first.table.name} text encoder, whose layers diffusers passes over. "
                    "Use --names comfy or kohya, or --discard those layers",
                )
            name = native if first.known else dotted
            if not name:
                raise self._unknown_name(first)
            return diffusers + name
        if self.style == "comfy" and not self.family:
            return self._like_anchor(first, dotted)
        # ComfyUI has no kohya names for CLIP's norms and embeddings.
        unmapped = is_clip and ("norm" in native or "embedding" in native)
        if unmapped or not first.known or (self.family and component not in encoders):
            return first.entry.root.text
        if native == "text_projection":
            return f"lora_{component}_{native}"
        return kohya + flatten(native)

    def _refuse_for_peft(self, first: Located, where: str) -> None:
        if self.style == "peft":
            raise _refusal(
                first,
                f"{where}, and a PEFT adapter is for one model. "
                "Use --names diffusers, or --discard those layers",
            )

    def _like_anchor(self, first: Located, dotted: str | None) -> str:
        """Loaders take a file to be in one style, so another input's layer takes the anchor's."""
        root = first.entry.root
        prefix = self._anchor_prefixes.get(root.component, root.prefix)
        if root.prefix in self._anchor_prefixes.values():
            return root.prefix + root.name
        if prefix.endswith("_"):
            return prefix + flatten(root.name)
        return prefix + dotted if dotted else root.prefix + root.name

    @cached_property
    def _anchor_prefixes(self) -> dict[Component, str]:
        entries = self.anchor.entries if self.anchor else []
        return {entry.root.component: entry.root.prefix for entry in entries}

    def _unknown_name(self, first: Located, last_resort: str = "") -> StudioError:
        where = f"no layer of {self.family.name}" if self.family else "in no known family"
        remedy = "Choose other --names, or --discard it" if self.family else "Leave out --names"
        return _refusal(
            first, f"is {where}, so its {self.style} name cannot be told. {remedy}{last_resort}"
        )


def _refusal(located: Located, cause: str) -> StudioError:
    return StudioError(f"{located.entry.tensors[0].path}: {located.entry.root.text} {cause}.")
