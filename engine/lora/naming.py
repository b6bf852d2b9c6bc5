"""The names that a result is written under."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from engine.errors import StudioError
from engine.families.roots import Component
from engine.families.tables import Family, flatten
from engine.lora.adapter import Adapter, Role
from engine.lora.identity import Located
from engine.lora.patches import Patch

Style = Literal["comfy", "kohya", "diffusers", "peft"]

PEFT_PREFIX = "base_model.model."

_DIFFUSERS_ENCODERS = {"te1": "text_encoder.", "te2": "text_encoder_2.", "te3": "text_encoder_3."}


@dataclass(frozen=True)
class Naming:
    """A style, applied to a family. Without a family, `comfy` keeps the roots of `anchor`."""

    style: Style
    family: Family | None
    anchor: Adapter

    @property
    def splits(self) -> bool:
        """Whether layers take their diffusers form, with q, k and v apart."""
        return self.style in {"diffusers", "peft"}

    def root(self, spellings: Sequence[Located], part: int = 0) -> str:
        """The root for a layer that the inputs spell in these ways, or for one part of it."""
        first = spellings[0]
        dotted = next((s.entry.root.name for s in spellings if s.entry.root.is_dotted), None)
        if first.component != "model":
            return self._encoder_root(first, dotted)
        if not (self.family and first.known):
            return self._unknown_root(first, dotted)
        uses_parts = self.splits or (
            self.style == "kohya" and self.family.kohya_uses_diffusers_names
        )
        return self._model_root(first.layer.parts[part] if uses_parts else first.layer.native)

    def suffixes(self, role: Role, root: str, anchor: Patch) -> tuple[str, str]:
        """What follows the root in the names of a patch's `down` and `up`."""
        if role == "diff_b" and self.splits:
            return "", ".lora_B.bias"
        if role != "pair":
            return "", anchor.up.name[-7:] if anchor.up.name.endswith("_norm") else f".{role}"
        if anchor.up.name.endswith(".lora_embedding_B"):
            return ".lora_embedding_A", ".lora_embedding_B"
        # Under a flattened root, only this spelling loads in every program that reads such roots.
        if self.style == "kohya" or (not self.family and root.startswith(("lora_", "lycoris_"))):
            return ".lora_down.weight", ".lora_up.weight"
        return ".lora_A.weight", ".lora_B.weight"

    def _model_root(self, name: str) -> str:
        if self.style == "kohya":
            return f"lora_unet_{flatten(name)}"
        if self.style == "diffusers":
            return (self.family.diffusers_prefix if self.family else "transformer.") + name
        return (PEFT_PREFIX if self.style == "peft" else "diffusion_model.") + name

    def _unknown_root(self, first: Located, dotted: str | None) -> str:
        if self.style == "kohya":
            return self._model_root(first.entry.root.name)
        if self.splits:
            return self._model_root(dotted or self._no_dots(first))
        return (
            self._model_root(dotted) if self.family and dotted else self._like_anchor(first, dotted)
        )

    def _encoder_root(self, first: Located, dotted: str | None) -> str:
        component, family = first.component, self.family
        if self.style == "peft":
            raise StudioError(
                f"{first.entry.tensors[0].path}: {first.entry.root.text} is in a text encoder, "
                "and a PEFT adapter is for one model. "
                "Use --names diffusers, or --discard those layers."
            )
        has_t5 = bool(family and "te3" in family.encoders)
        if self.style == "diffusers":
            name = first.layer.native if first.known else dotted or self._no_dots(first)
            return _DIFFUSERS_ENCODERS["te2" if component == "te3" and has_t5 else component] + name
        if self.style == "comfy" and not (
            family and first.known and (component != "te3" or has_t5)
        ):
            return self._like_anchor(first, dotted)
        alone = component == "te1" and family and family.kohya_uses_diffusers_names
        return f"lora_{'te' if alone else component}_{flatten(first.layer.native)}"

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
        return {entry.root.component: entry.root.prefix for entry in self.anchor.entries}

    def _no_dots(self, first: Located) -> str:
        raise StudioError(
            f"{first.entry.tensors[0].path}: {first.entry.root.text} is in no known family, so its "
            f"{self.style} name cannot be told. Use --names comfy or kohya."
        )
