"""The newer families in diffusers: tiny models load what we say that they do, and can be baked."""

import re

import diffusers
import pytest
import torch
from diffusers.loaders import lora_pipeline

from engine.families.kinds import identify
from engine.families.tables import denoiser_families, flatten
from engine.files.model import open_model
from tests.engine.lora.test_loaders import assert_moved, random_layers, snapshot, with_prefix
from tests.loras import change
from tests.support import assert_near

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
SINGLE = {"num_single_layers": 1, **HEADS}
# By family: its loader, its model, and a tiny configuration.
MODELS = {
    "Flux 2": ("Flux2", "Flux2Transformer2DModel", {"joint_attention_dim": 8, **SINGLE}),
    "Chroma": (
        "Flux",
        "ChromaTransformer2DModel",
        {"joint_attention_dim": 8, "approximator_hidden_dim": 8, **SINGLE},
    ),
    "SD3": (
        "SD3",
        "SD3Transformer2DModel",
        HEADS
        | {"num_layers": 2, "caption_projection_dim": 16, "pos_embed_max_size": 2}
        | {"qk_norm": "rms_norm", "dual_attention_layers": (0,)},
    ),
    "HunyuanVideo": (
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        {"num_refiner_layers": 1, "text_embed_dim": 8, **SINGLE},
    ),
    # Its pipelines have no loader, but the model takes what HunyuanVideo's reads.
    "HunyuanVideo 1.5": (
        "HunyuanVideo",
        "HunyuanVideo15Transformer3DModel",
        {"num_refiner_layers": 1, "text_embed_2_dim": 8, "image_embed_dim": 8, **HEADS},
    ),
    "HiDream-I1": (
        "HiDreamImage",
        "HiDreamImageTransformer2DModel",
        {"patch_size": 2, "caption_channels": [8, 8], **SINGLE},
    ),
    "Z-Image": (
        "ZImage",
        "ZImageTransformer2DModel",
        {"dim": 48, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
        | {"axes_dims": [8, 8, 8], "cap_feat_dim": 8},
    ),
    "Lumina 2": (
        "Lumina2",
        "Lumina2Transformer2DModel",
        {"hidden_size": 24, "num_attention_heads": 3, "num_kv_heads": 1, "multiple_of": 8}
        | {"num_layers": 1, "num_refiner_layers": 1, "axes_dim_rope": (4, 2, 2)},
    ),
    "Cosmos-Predict2": (
        "Anima",
        "CosmosTransformer3DModel",
        {"text_embed_dim": 8, "adaln_lora_dim": 4, "extra_pos_embed_type": None, **HEADS}
        | {"attention_head_dim": 16},
    ),
    "Krea 2": (
        "Krea2",
        "Krea2Transformer2DModel",
        HEADS
        | {"num_key_value_heads": 1, "intermediate_size": 24, "axes_dims_rope": (4, 2, 2)}
        | {"text_hidden_dim": 8, "text_intermediate_size": 12}
        | {"text_num_attention_heads": 1, "text_num_key_value_heads": 1},
    ),
    "Qwen-Image": ("QwenImage", "QwenImageTransformer2DModel", {"joint_attention_dim": 8, **HEADS}),
}
# The converters for Flux and HunyuanVideo know single blocks at full width only.
OUTER = r"^transformer\.(?!transformer_blocks|layers|\w+_refiner|\w+_stream_blocks)"


def tiny(family):
    return getattr(diffusers, MODELS[family][1])(**MODELS[family][2])


@pytest.mark.parametrize("family", MODELS)
def test_every_layer_loads_wherever_the_report_says_so(merge, family):
    loader, model = getattr(lora_pipeline, f"{MODELS[family][0]}LoraLoaderMixin"), tiny(family)
    layers = random_layers(model, 0, ranks=[2])
    own, loaded = with_prefix("transformer", layers), set()
    for names in ("comfy", "kohya", "diffusers"):
        for discard in ([], [OUTER]):
            merged = merge(own, own, strength=[1, 0], names=names, discard=discard)
            if "diffusers" not in merged.report.lora.loads_in or names in loaded:
                continue
            loaded.add(names)
            before = snapshot(model)
            model.load_lora_adapter(loader.lora_state_dict(merged.tensors))
            model.fuse_lora()
            model.unload_lora()
            kept = [n for n in layers if not (discard and re.match(OUTER, f"transformer.{n}"))]
            assert_moved(model, before, {name: change(*layers[name]) for name in kept})
            model = tiny(family)
    [table] = (table for table in denoiser_families() if table.name == merged.report.lora.family)
    assert table.name == family.replace("Cosmos-Predict2", "Anima")
    assert loaded == {
        names for names, programs in table.loads_in.items() if "diffusers" in programs
    }


@pytest.mark.parametrize("family", MODELS)
def test_a_native_lora_bakes_into_a_diffusers_model(merge, bake, save, family):
    model = tiny(family)
    layers, before = random_layers(model, 0), snapshot(model)
    table = identify(open_model(base := save(before))).table
    assert table.name == family
    assert [n for n in before if not table.find(flatten(re.sub(r"\.(weight|bias)$", "", n)))] == []
    own = with_prefix("transformer", layers)
    baked = bake(base, merge(own, own, strength=[1, 0], names="kohya").path).tensors
    for name, weight in before.items():
        factors = layers.get(name.removesuffix(".weight"))
        expected = change(*factors).view_as(weight) if factors else torch.zeros_like(weight)
        assert_near(baked[name] - weight, expected, 1e-4)
