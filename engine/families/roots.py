"""The prefixes before a layer's name, and the layer that is left when they are taken off."""

import re
from dataclasses import dataclass
from typing import Literal

from engine.families.tables import Family, Layer, Match, Shape, flatten, load_table

Component = Literal["model", "te1", "te2", "te3"]

# After these, ComfyUI expects a denoiser's native names.
NATIVE_PREFIXES = ("lora_unet__", "lora_unet_", "model.diffusion_model.", "diffusion_model.")
# Where one starts with another, the longer comes first.
_PREFIXES: dict[Component, tuple[str, ...]] = {
    "model": (
        *NATIVE_PREFIXES,
        *("lora_transformer_", "lycoris_", "base_model.model.", "unet.", "transformer."),
    ),
    "te1": ("lora_te_", "lora_te1_", "text_encoder.", "text_encoders.clip_l.transformer."),
    "te2": ("lora_te2_", "lora_prior_te_", "text_encoder_2.", "text_encoders.clip_g.transformer."),
    "te3": ("lora_te3_", "text_encoder_3.", "text_encoders.t5xxl.transformer."),
}
_COMPONENTS = {prefix: component for component, group in _PREFIXES.items() for prefix in group}
_OTHER_ENCODER = r"text_encoders\.(?:\w+\.)?transformer\."
_PREFIX = re.compile("|".join([*map(re.escape, _COMPONENTS), _OTHER_ENCODER, ""]))


@dataclass(frozen=True, slots=True)
class Root:
    """What the names of one layer's tensors start with."""

    text: str
    prefix: str
    name: str  # what follows the prefix, less the quirks of old trainers
    component: Component
    flat: str  # for comparing: flattened, and without any further prefixes

    @property
    def is_dotted(self) -> bool:
        return "." in self.text or not self.prefix


@dataclass(frozen=True, slots=True)
class Found:
    """A root, as the native form of `layer` or as its diffusers part number `part`."""

    component: Component
    layer: Layer
    part: int | None
    table: Family | None  # that has the layer; without one, its names are the flattened root

    @property
    def layer_name(self) -> tuple[Component, str]:
        return self.component, self.layer.native


def _split_prefix(text: str) -> tuple[str, str, Component]:
    match = _PREFIX.match(text)
    prefix = match[0] if match else ""
    return prefix, text[len(prefix) :], _COMPONENTS.get(prefix, "te1") if prefix else "model"


def parse_root(text: str) -> Root:
    prefix, name, component = _split_prefix(text)
    name = name.replace("_orig_mod.", "")
    if ".processor." in name or name.endswith(".self_attn.to_out"):
        name = name.replace(".processor.", ".") + (".0" if name.endswith(".to_out") else "")
    # PEFT may be wrapped around something that has a prefix of its own.
    inner = name
    while True:
        more, inner, inner_component = _split_prefix(inner)
        if not more:
            break
        if component == "model":
            component = inner_component
    return Root(text, prefix, name, component, flatten(inner.removeprefix("net.")))


def _find_in_encoder(root: Root) -> tuple[Component, Family, Match | None]:
    # Trainers number T5 as the first, the second or the third encoder.
    for stem in ("_t5", "_clip", "_llama"):
        table = load_table(stem)
        match = table.find(root.flat)
        if match:
            return "te3" if stem == "_t5" else root.component, table, match
    return root.component, table, None


def find_layer(root: Root, family: Family | None, shape: Shape | None = None) -> Found:
    """Look a root up in the text encoders' tables or, if it is the denoiser's, in `family`'s."""
    component, table = root.component, family
    if component == "model":
        match = family.find(root.flat, shape) if family else None
    else:
        component, table, match = _find_in_encoder(root)
    if match is None:
        return Found(component, Layer(root.flat, (root.flat,)), None, None)
    return Found(component, match.layer, match.part, table)
