"""Taking a tensor's name apart: the root of its layer, and the tensor's role in that layer."""

import re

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


def split_key(key: str) -> tuple[str, str] | None:
    """Return the root and the role of an adapter's tensor."""
    match = _SUFFIX.search(key, len(key) - _LONGEST_SUFFIX)
    return (key[: match.start()], str(match.lastgroup)) if match and match.start() else None
