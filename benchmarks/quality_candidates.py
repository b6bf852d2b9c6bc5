"""The settings that were tried for `delta`, and the scales for TSV-Merge."""

from typing import Any

from engine.cwb.settings import Settings, load_menu

CHOSEN_SETTINGS = Settings(
    consensus_type="mean",
    alignment_method="index",
    alignment_threshold=0.0,
    similarity_threshold=0.0,
    power_alpha=0.0,
    diversity_beta=1.5,
    rescale_norm=True,
    global_scale=0.8,
    dynamic_similarity_contrast=False,
    soft_comfort_bandpass=True,
    position_weight=0.0,
    preserve_common_prefix=False,
)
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
    (1.5, 2, "", (1.15,)),
    (1, 0, "", (1.15,)),
    (0, 0, "", (0.9, 1.15, 1.3)),
    (0, 1, "", (0.65, 0.75, 0.85)),
    (0, 1.5, "", (0.8, 0.95)),
    (0, 2, "", (0.85, 1.15)),
    (0, 3, "", (0.85,)),
    (0, 0, ", no rescaling", (1, 1.25)),
    (0, 1, ", no rescaling", (1.15, 1.35)),
    (0, 2, ", no rescaling", (1.25,)),
    (0, 0.5, ", hard bandpass", (0.85,)),
    (0, 1, ", contrast", (0.85,)),
    (0, 1.5, ", median", (0.8,)),
)


def candidates() -> dict[str, Settings]:
    """Every dense preset, then the variations, by their labels in the table."""
    presets = load_menu("dense")
    found = {f"`{name}`": preset.settings() for name, preset in presets.items()}
    for alpha, beta, change, scales in _TRIED:
        for scale in scales:
            values = presets[_START].settings().model_dump() | _CHANGES[change]
            values |= {"power_alpha": alpha, "diversity_beta": beta, "global_scale": scale}
            found[f"alpha {alpha}, beta {beta}, scale {scale}{change}"] = Settings(**values)
    return found
