"""Taking a tensor's name apart: the root of its layer, and the tensor's role in that layer."""

import re

_ROLES = {
    "down": r"\.lora_down\.weight|[._]lora\.down\.weight|\.lora_linear_layer\.down\.weight"
    r"|\.lora_A(?:(?:\.\w+)?\.weight)?|\.lora_embedding_A",
    "up": r"\.lora_up\.weight|[._]lora\.up\.weight|\.lora_linear_layer\.up\.weight"
    r"|\.lora_B(?:(?:\.\w+)?\.weight)?|\.lora_embedding_B",
    "alpha": r"\.alpha",
    "scale": r"\.scale",
    "diff": r"\.diff|\.diff_m|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    # With any of these, a layer's tensors mean something only together.
    "DoRA": r"\.dora_scale|\.magnitude|\.lora_magnitude_vector(?:\.\w+)*",
    "Tucker": r"\.lora_mid\.weight",
    "LoHa": r"\.hada_\w+",
    "LoKr": r"\.lokr_\w+",
    "OFT": r"\.oft_\w+|\.rescale",
    "replacement": r"\.set_weight|\.reshape_weight",
}
# lightx2v's `blocks.0.diff_m` is a direct change to `blocks.0.modulation`.
MODULATION, MODULATION_SUFFIX = ".modulation", ".diff_m"
_LONGEST_SUFFIX = 48
COMPANIONS = ("DoRA", "Tucker", "LoHa", "LoKr", "OFT", "replacement")
_SUFFIX = re.compile(
    "(?=[._])(?:" + "|".join(f"(?P<{role}>{ends})" for role, ends in _ROLES.items()) + r")\Z"
)


def split_key(key: str) -> tuple[str, str] | None:
    """Return the root and the role of an adapter's tensor."""
    match = _SUFFIX.search(key, len(key) - _LONGEST_SUFFIX)
    if not (match and match.start()):
        return None
    root = key[: match.start()]
    if match[0] == MODULATION_SUFFIX:
        root += MODULATION if "." in root or not root.startswith("lora_") else "_modulation"
    return root, str(match.lastgroup)
