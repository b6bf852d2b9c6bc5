"""The settings that were tried for `delta`, and the scales for TSV-Merge."""

from typing import Any

from engine.methods.cwb.settings import Settings, load_menu

TSV_SCALES = (0.4, 0.5, 0.6, 0.8)

_START = "varied_mean_rn_softcb"
_CHANGES: dict[str, dict[str, Any]] = {
    "": {},
    ", no rescaling": {"rescale_norm": False},
    ", hard bandpass": {"soft_comfort_bandpass": False},
    ", contrast": {"dynamic_similarity_contrast": True},
    ", median": {"consensus_type": "median"},
}
_TRIED = (  # alpha, beta, what else differs from the start, and the global scales
    (0, 0, "", (0.9,)),
    (0, 1, "", (0.75,)),
    (0, 1.5, "", (0.8,)),
    (0, 2, "", (0.85, 1)),
    (0, 4, "", (1,)),
    (0, 0, ", no rescaling", (1,)),
    (0, 1, ", no rescaling", (1.15,)),
    (0, 0.5, ", hard bandpass", (0.85,)),
    (0, 1, ", contrast", (0.85,)),
    (0, 1.5, ", median", (0.8,)),
)


def candidates() -> dict[str, Settings]:
    """Every preset, then the variations, by their labels in the table."""
    presets = load_menu("delta")
    found = {f"`{name}`": preset.settings() for name, preset in presets.items()}
    for alpha, beta, change, scales in _TRIED:
        for scale in scales:
            values = presets[_START].settings().model_dump() | _CHANGES[change]
            values |= {"power_alpha": alpha, "diversity_beta": beta, "global_scale": scale}
            found[f"alpha {alpha}, beta {beta}, scale {scale}{change}"] = Settings(**values)
    return found
