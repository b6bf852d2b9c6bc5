from pathlib import Path

import pytest

from engine.families.kinds import identify
from engine.files.header import Header, StoredTensor
from engine.files.model import Model, WeightSet
from engine.files.source import Stamp
from engine.operations.merge.blocks import in_order
from tests.support import key_list

CODER = ["encoder.conv_in.weight", "decoder.conv_in.weight", "quant_conv.bias"]


def identity_of(shapes):
    tensors = [
        StoredTensor(name, "F32", tuple(shape or ()), Path(), 0) for name, shape in shapes.items()
    ]
    identity = identify(
        Model(Path(), [WeightSet("", "", [Header(Path(), Stamp(0, 0), {}, tensors)])], None)
    )
    return identity.kind, identity.family


@pytest.mark.parametrize(
    ("layout", "kind", "family"),
    [
        ("checkpoint_sd15_ldm", "checkpoint", "SD1.5"),
        ("checkpoint_sdxl_sgm", "checkpoint", "SDXL"),
        ("checkpoint_sd3_all_in_one", "checkpoint", "SD3"),
        ("checkpoint_flux1_all_in_one", "checkpoint", "Flux"),
        ("unet_sdxl_diffusers", "diffusion-model", "SDXL"),
        ("derived_flux1_diffusers", "diffusion-model", "Flux"),
        ("derived_ltx2_diffusers", "diffusion-model", "LTX-2"),
        ("derived_qwen_image", "diffusion-model", "Qwen-Image"),
        ("derived_wan14b_diffusers", "diffusion-model", "Wan"),
        ("model_flux2_klein_excerpt", "diffusion-model", "Flux 2"),
        ("model_anima_net_prefix_excerpt", "diffusion-model", "Anima"),
        ("text_encoder_qwen25vl_fp8_scaled_excerpt", "text-encoder", "Llama-style"),
        ("lora_flux1_bfl_control", "lora", None),
        ("lora_sd15_numbered_keys", "lora", None),
        ("lora_sd15_processor_bare", "lora", None),
        ("lycoris_mixed_names", "lora", None),
    ],
)
def test_real_key_lists(layout, kind, family):
    assert identity_of({name: shape for name, (_, shape) in key_list(layout).items()}) == (
        kind,
        family,
    )


@pytest.mark.parametrize(
    ("shapes", "kind"),
    [
        ({"emb_params": (2, 8)}, "embedding"),
        ({"clip_l": (2, 768), "clip_g": (2, 1280)}, "embedding"),
        ({"<cat>": (8,)}, "embedding"),
        ({"qwen3vl_8b": (66, 4096)}, "embedding"),
        ({"weight": (66, 4096)}, "model"),
        ({"encoder.conv_in.weight": (), "quant_conv.bias": ()}, "vae"),
        (dict.fromkeys([*CODER, "bn.running_mean", "bn.running_var"], ()), "vae"),
        (dict.fromkeys([*CODER, "model_ema.decay", *(f"loss.{i}" for i in range(9))], ()), "vae"),
        (dict.fromkeys([*CODER, *(f"head.{i}.weight" for i in range(9))], ()), "model"),
    ],
)
def test_small_kinds(shapes, kind):
    assert identity_of(shapes) == (kind, None)


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("Flux", ["transformer_blocks.2", "transformer_blocks.10", "single_transformer_blocks.0"]),
        ("Z-Image", ["model.noise_refiner.1", "model.layers.0", "other"]),
        ("SDXL", ["unet/down_blocks.1", "unet/mid_block.attentions.0", "unet/up_blocks.0", "te1"]),
    ],
)
def test_blocks_are_listed_in_the_order_that_they_run(family, blocks):
    assert in_order(blocks[::-1], family) == blocks
