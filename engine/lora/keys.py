"""Taking a tensor's name apart: the prefix, the layer, and the tensor's role in that layer."""

import re
from dataclasses import dataclass
from typing import Literal

from engine.families.tables import flatten

Component = Literal["model", "te1", "te2", "te3"]

_ROLES = {
    "down": r"\.lora_down\.weight|[._]lora\.down\.weight|\.lora_linear_layer\.down\.weight"
    r"|\.lora_A(?:(?:\.\w+)?\.weight)?|\.lora_embedding_A",
    "up": r"\.lora_up\.weight|[._]lora\.up\.weight|\.lora_linear_layer\.up\.weight"
    r"|\.lora_B(?:(?:\.\w+)?\.weight)?|\.lora_embedding_B",
    "alpha": r"\.alpha",
    "scale": r"\.scale",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    # With any of these, a layer's tensors mean something only together.
    "DoRA": r"\.dora_scale|\.lora_magnitude_vector(?:\.\w+)*",
    "Tucker": r"\.lora_mid\.weight",
    "LoHa": r"\.hada_\w+",
    "LoKr": r"\.lokr_\w+",
    "OFT": r"\.oft_\w+|\.rescale",
    "replacement": r"\.set_weight|\.reshape_weight",
}
_LONGEST_SUFFIX = 48
COMPANIONS = ("DoRA", "Tucker", "LoHa", "LoKr", "OFT", "replacement")
_SUFFIX = re.compile(
    "(?=[._])(?:" + "|".join(f"(?P<{role}>{ends})" for role, ends in _ROLES.items()) + r")\Z"
)

# Where one starts with another, the longer comes first.
_PREFIXES: dict[Component, tuple[str, ...]] = {
    "model": (
        *("lora_unet__", "lora_unet_", "lora_transformer_", "lycoris_", "base_model.model."),
        *("model.diffusion_model.", "diffusion_model.", "unet.", "transformer."),
    ),
    "te1": ("lora_te_", "lora_te1_", "text_encoder.", "text_encoders.clip_l.transformer."),
    "te2": ("lora_te2_", "text_encoder_2.", "text_encoders.clip_g.transformer."),
    "te3": ("lora_te3_", "text_encoder_3.", "text_encoders.t5xxl.transformer."),
}
_COMPONENTS = {prefix: component for component, group in _PREFIXES.items() for prefix in group}
_PREFIX = re.compile("|".join(map(re.escape, _COMPONENTS)) + "|")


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


def split_key(key: str) -> tuple[str, str] | None:
    """Return the root and the role of an adapter's tensor."""
    match = _SUFFIX.search(key, len(key) - _LONGEST_SUFFIX)
    return (key[: match.start()], str(match.lastgroup)) if match and match.start() else None


def _split_prefix(text: str) -> tuple[str, str]:
    prefix = match[0] if (match := _PREFIX.match(text)) else ""
    return prefix, text[len(prefix) :]


def parse_root(text: str) -> Root:
    prefix, name = _split_prefix(text)
    name = name.replace("_orig_mod.", "")
    if ".processor." in name or name.endswith(".self_attn.to_out"):
        name = name.replace(".processor.", ".") + (".0" if name.endswith(".to_out") else "")
    component, inner = _COMPONENTS.get(prefix, "model"), name
    # PEFT may be wrapped around something that has a prefix of its own.
    while (more := _split_prefix(inner))[0] and component == "model":
        component, inner = _COMPONENTS[more[0]], more[1]
    return Root(text, prefix, name, component, flatten(inner))
