"""Which of a model's weights are saved in FP8. The others are too delicate, or too small to pay."""

import re

from engine.errors import StudioError
from engine.families.kinds import DESCRIPTIONS, Identity
from engine.families.layout import locate_tensors
from engine.families.tables import Family
from engine.files.model import Model, has_rows

# ComfyUI looks for scales in these. In another encoder it would take the codes for the weights.
_SCALED_ENCODERS = ("T5", "Llama-style")
_ATTENTION_OR_MLP = re.compile(
    r"\.\d+\.(.*\.)?\w*(attn|attention|mlp|ff|feed_forward|dense)", re.IGNORECASE
)
_NO_PROJECTION = re.compile(r"norm|embed|bias|modulation|router|\.gate\.", re.IGNORECASE)


def _by_table(model: Model, identity: Identity, family: Family, matrices: set[str]) -> set[str]:
    chosen = set()
    for key, place in locate_tensors(model, identity, family).items():
        if key.component != "model" or place.tensor not in matrices:
            continue
        if not family.block_of(key.layer) or family.is_delicate(key.layer):
            continue
        if not place.tensor.endswith(f"{key.layer}.weight"):
            raise StudioError(
                f"{model.path}: has {place.tensor} where ComfyUI has {key.layer}.weight, and "
                "ComfyUI applies FP8 scales only under its own names. Make a file with those "
                "names the first input, or choose another --save-dtype."
            )
        chosen.add(place.tensor)
    return chosen


def fp8_weights(model: Model, identity: Identity) -> set[str]:
    """Name the matrices in the numbered blocks of a denoiser, or of a lone text encoder.

    A family's table says which of those to spare. Without one, attention and MLPs are chosen."""
    is_encoder = identity.kind == "text-encoder"
    if identity.kind == "vae" or (is_encoder and identity.family not in _SCALED_ENCODERS):
        raise StudioError(
            f"{model.path}: is {identity.family or DESCRIPTIONS[identity.kind]}, which is not "
            "saved in FP8. Choose another --save-dtype."
        )
    matrices = {
        name
        for name in identity.denoiser or model.tensors
        if name.endswith(".weight")
        and len(model.tensors[name].shape) == 2
        and has_rows(model.tensors[name])
    }
    if identity.table:
        return _by_table(model, identity, identity.table, matrices)
    return {n for n in matrices if _ATTENTION_OR_MLP.search(n) and not _NO_PROJECTION.search(n)}
