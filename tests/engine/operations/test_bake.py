"""Baking, against PEFT's own merge and across the names that models and LoRAs have."""

import json
import math

import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_flux_transformer_checkpoint_to_diffusers,
    convert_open_clip_checkpoint,
)
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    GPT2Config,
)

from engine.errors import StudioError
from engine.files.header import TensorSpec, lay_out
from engine.operations.bake.plan import plan_bake
from engine.operations.bake.request import BakeRequest
from tests.engine.lora.test_loaders import FAMILIES, random_layers, snapshot, with_prefix
from tests.loras import KOHYA, LYCORIS, change, lora, pair
from tests.support import assert_near, key_list, metadata_of, noise

W, X = noise(8, 6, seed=9), "diffusion_model.x"


def unet():
    return FAMILIES["SD1.5"][1]()


def gpt2():
    config = GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config)


UNET_LAYERS, GPT2_LAYERS = ["to_q", "to_out.0", "conv1", "proj_in"], ["c_attn", "c_proj", "wte"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (unet, LoraConfig(r=2, lora_alpha=3, target_modules=UNET_LAYERS, use_rslora=True)),
        (
            unet,
            LoraConfig(
                r=2, lora_alpha=3, target_modules=UNET_LAYERS, lora_bias=False, use_dora=True
            ),
        ),
        (unet, LoraConfig(r=2, lora_alpha=3, target_modules=["conv1", "to_out.0"], lora_bias=True)),
        (unet, LoHaConfig(r=2, alpha=3, target_modules=UNET_LAYERS)),
        (unet, LoHaConfig(r=2, alpha=3, target_modules=UNET_LAYERS, use_effective_conv2d=True)),
        (unet, LoKrConfig(r=1, alpha=3, target_modules=UNET_LAYERS, use_effective_conv2d=True)),
        (unet, LoKrConfig(r=1, alpha=3, target_modules=UNET_LAYERS, decompose_both=True)),
        (unet, LoKrConfig(r=16, alpha=3, target_modules=UNET_LAYERS)),
        (gpt2, LoraConfig(r=2, lora_alpha=3, target_modules=GPT2_LAYERS)),
        (gpt2, LoraConfig(r=2, lora_alpha=3, target_modules=GPT2_LAYERS[:2], use_dora=True)),
    ],
)
def test_baking_equals_pefts_merge(bake, tmp_path, make, config):
    torch.manual_seed(0)
    (model := make()).save_pretrained(tmp_path / "base")
    before, wrapped = snapshot(model), get_peft_model(model, config)
    for parameter in filter(lambda p: p.requires_grad, wrapped.parameters()):
        parameter.data.normal_(0.1, 0.5)
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    baked = bake(tmp_path / "base", tmp_path / "adapter", output=f"{tmp_path}/out/")
    found = type(model).from_pretrained(baked.path).state_dict()
    for name, expected in wrapped.merge_and_unload().state_dict().items():
        assert_near(found[name] - before[name], expected - before[name], 1e-4)
    assert baked.report.changed
    assert not baked.warnings


@pytest.mark.parametrize("names", ["comfy", "kohya", "diffusers"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_names_bake_into_a_diffusers_model(merge, bake, family, names):
    model, slot = FAMILIES[family][1](), "unet" if family.startswith("SD") else "transformer"
    layers, before = random_layers(model, 0), snapshot(model)
    own = with_prefix(slot, layers)
    renamed = merge(own, own, method="stack", strength=[1, 0], names=names).path
    baked = bake(before, renamed, strength=[-0.5]).tensors
    for name, weight in before.items():
        factors = layers.get(name.removesuffix(".weight"))
        expected = -0.5 * change(*factors).view_as(weight) if factors else 0 * weight
        assert_near(baked[name] - weight, expected, 1e-4)


def test_diffusers_names_bake_into_a_native_flux(bake):
    """diffusers' own converter says which rows are which. It knows only the real width."""
    width, native = 3072, {}
    for name, (_, shape) in key_list("checkpoint_flux1_all_in_one").items():
        inner = name.removeprefix("model.diffusion_model.")
        if inner != name and ("_blocks." not in inner or "_blocks.0." in inner):
            fused = "qkv.weight" in inner or "linear1.weight" in inner
            native[inner] = torch.zeros([shape[0], width if fused else 2][: len(shape)])
    layers = {
        "transformer_blocks.0.attn.add_k_proj": pair(width, width, 1, 1),
        "single_transformer_blocks.0.proj_mlp": pair(4 * width, width, 1, 2),
        "norm_out.linear": pair(2 * width, 2, 1, 3),
    }
    baked = bake(
        {f"model.diffusion_model.{k}": v.half() for k, v in native.items()},
        with_prefix("transformer", layers),
    )
    for name, weight in convert_flux_transformer_checkpoint_to_diffusers(baked.tensors).items():
        if factors := layers.get(name.removesuffix(".weight")):
            assert_near(weight, change(*factors), 1e-3)
        else:
            assert not weight.any(), name


def test_both_sdxl_encoders_and_the_rest_of_a_checkpoint(bake, save):
    clip_l, clip_g = (
        "conditioner.embedders.0.transformer.text_model.",
        "conditioner.embedders.1.model.",
    )
    shapes = {
        "attn.in_proj_weight": (24, 8),
        "attn.in_proj_bias": (24,),
        "mlp.c_fc.weight": (32, 8),
    }
    model = {
        f"{clip_g}transformer.resblocks.0.{name}": torch.zeros(shape)
        for name, shape in shapes.items()
    }
    model |= {
        f"{clip_g}text_projection": torch.zeros(8, 8),
        f"{clip_l}encoder.layers.0.mlp.fc1.weight": W,
    }
    rest = {
        "first_stage_model.x.weight": W,
        "v_pred": torch.zeros(0),
        "ids": torch.arange(3),
        "model.diffusion_model.y.weight": W,
    }
    second = {
        "text_model.encoder.layers.0.self_attn.k_proj": pair(8, 8, seed=1),
        "text_model.encoder.layers.0.mlp.fc1": pair(32, 8, seed=2),
        "text_projection": pair(8, 8, seed=3),
    }
    layers = {f"lora_te2_{name.replace('.', '_')}": factors for name, factors in second.items()}
    layers["lora_te1_text_model_encoder_layers_0_mlp_fc1"] = pair()
    metadata = {"config": '{"a": 1}', "sshs_model_hash": "stale"}
    baked = bake(save(model | rest, metadata=metadata), lora(layers, KOHYA))
    assert_near(baked[f"{clip_l}encoder.layers.0.mlp.fc1.weight"], W + change(*pair()))
    encoder = CLIPTextModelWithProjection(
        CLIPTextConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
    )
    converted = convert_open_clip_checkpoint(encoder, baked.tensors, clip_g)
    for name, factors in second.items():
        assert_near(converted[f"{name}.weight"], change(*factors))
    assert not converted["text_model.encoder.layers.0.self_attn.q_proj.weight"].any()
    assert all(torch.equal(baked[name], value) for name, value in rest.items())
    stored = metadata_of(baked.path)
    assert (stored["config"], "sshs_model_hash" in stored) == ('{"a": 1}', False)
    assert json.loads(stored["cwb.merge"])["operation"] == "bake"


def hollow(path, shapes):
    """A file of zeros that takes no room."""
    specs = [
        TensorSpec(name, dtype or "F16", tuple(shape)) for name, (dtype, shape) in shapes.items()
    ]
    with path.open("wb") as file:
        file.truncate(file.write(lay_out(specs, {})[0]) + sum(spec.size_bytes for spec in specs))
    return path


@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        *(
            ("checkpoint_flux1_all_in_one", f"lora_flux1_{x}")
            for x in ("kohya_te1", "diffusers", "peft", "comfy_dotted")
        ),
        ("checkpoint_flux1_all_in_one", "dora_flux1_onetrainer"),
        ("derived_flux1_diffusers", "lora_flux1_kohya"),
        *(("checkpoint_sd15_ldm", f"lora_sd15_{x}") for x in ("lora_dot_down", "processor_bare")),
    ],
)
def test_every_layer_of_real_loras_is_found_in_real_models(tmp_path, monkeypatch, model, adapter):
    monkeypatch.setattr("engine.files.publish.Destination.check", lambda _: None)
    paths = [hollow(tmp_path / f"{name}.safetensors", key_list(name)) for name in (model, adapter)]
    request = BakeRequest(inputs=paths, output=str(tmp_path / "out"), dequantize=True)
    [found] = plan_bake(request).report().loras
    assert found.applied > 100
    assert not found.left_out


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_layers(bake, kind):
    tensors, expanded = LYCORIS[kind](X)
    weight = noise(*expanded.shape)
    assert_near(
        bake({"x.weight": weight}, tensors, strength=[2])["x.weight"], weight + 2 * expanded
    )


@pytest.mark.parametrize("shape", [(8, 1), (1, 6)])
def test_dora_along_either_axis_after_a_plain_lora(bake, shape):
    magnitude, first = noise(*shape).abs(), W + change(*pair(seed=4))
    summed = first + change(*pair())
    trained = magnitude * summed / summed.norm(dim=shape.index(1), keepdim=True)
    dora = lora({X: pair()}) | {f"{X}.dora_scale": magnitude}
    baked = bake({"x.weight": W}, lora({X: pair(seed=4)}), dora, strength=[1, 0.25])
    assert_near(baked["x.weight"], first + 0.25 * (trained - first))


def test_a_large_layer_direct_changes_and_patterns(bake):
    model = {
        "x.weight": noise(3000, 400).bfloat16(),
        "x.bias": noise(3000),
        "n.scale": noise(4),
        "y.weight": W,
    }
    model["x.weight"][5, 5] = math.nan
    adapter = lora({X: pair(3000, 400), "diffusion_model.y": pair(), "lora_te_z": pair()})
    adapter |= {f"{X}.diff_b": noise(3000, seed=1), "diffusion_model.n.diff": noise(4, seed=2)}
    baked = bake(model, adapter, strength_for=[r"\.y=0", r"\.n=3"])
    expected = (model["x.weight"].float() + change(*pair(3000, 400)).float()).bfloat16()
    torch.testing.assert_close(baked["x.weight"], expected, equal_nan=True)
    assert_near(baked["x.bias"], model["x.bias"] + noise(3000, seed=1))
    assert_near(baked["n.scale"], model["n.scale"] + 3 * noise(4, seed=2))
    assert torch.equal(baked["y.weight"], W)
    assert "1 layer not applied, or not wholly: lora_te_z" in baked.warnings


@pytest.mark.parametrize(
    ("adapter", "options", "cause"),
    [
        (lora({"diffusion_model.other": pair()}), {}, "has no layer that is in"),
        (lora({X: pair(8, 7)}), {"force": True}, "x is 8x7, but the model has 8x6"),
        (
            lora({f"{X}{n}": pair() for n in ("", 1, 2)}),
            {},
            "x1 finds no weight.* 1 other layer.*--force",
        ),
        (lora({X: pair()}), {"strength": [0]}, "would not change"),
        ({f"{X}.oft_blocks": noise(2, 4, 4)}, {}, r"cannot be baked \(OFT layer"),
        ({"x.weight": W}, {}, "Give the model first, and then its LoRAs"),
    ],
)
def test_refusals(bake, adapter, options, cause):
    with pytest.raises(StudioError, match=cause):
        bake({"model.diffusion_model.x.weight": W}, adapter, **options)


def test_patterns_are_those_of_a_stack(bake):
    model = {"x.weight": W, "x.bias": torch.zeros(8)}
    first = lora({X: pair()}) | {f"{X}.diff_b": noise(8)}
    second = lora({"lora_unet_x": pair(seed=1)}, KOHYA)
    baked = bake(model, first, second, strength_for=["lora_unet=0.5,2", "diff_b=0"])
    assert_near(baked["x.weight"], W + 0.5 * change(*pair()) + 2 * change(*pair(seed=1)))
    assert not baked["x.bias"].any()


def test_a_missing_bias_is_not_called_a_missing_layer(bake):
    inputs = {"x.weight": W}, lora({X: pair()}) | {f"{X}.diff_b": noise(8)}
    with pytest.raises(StudioError, match="x finds no bias"):
        bake(*inputs)
    assert bake(*inputs, force=True).report.loras[0].left_out == {X: "finds no bias"}


@pytest.mark.parametrize("shape", [(8, 1), (1, 6)])
def test_dora_on_the_layer_whose_halves_flux_swaps(bake, shape):
    name, root = "final_layer.adaLN_modulation.1.weight", "transformer.norm_out.linear"
    magnitude, summed = noise(*shape).abs(), W.roll(4, 0) + change(*pair())
    trained = magnitude * summed / summed.norm(dim=shape.index(1), keepdim=True)
    dora = lora({root: pair()}) | {f"{root}.dora_scale": magnitude}
    baked = bake({name: W, "double_blocks.0.x.weight": W}, dora)
    assert_near(baked[name], trained.roll(4, 0))


SQUARE, GPT2 = torch.zeros(8, 8), {"wte.weight": W, "h.0.attn.c_attn.weight": noise(8, 24)}


@pytest.mark.parametrize(
    ("rest", "name", "root", "turned"),
    [
        (
            {"transformer.resblocks.0.ln_1.weight": W[0]},
            "text_projection",
            "lora_te_text_projection",
            True,
        ),
        (GPT2, "h.0.crossattention.q_attn.weight", "h.0.crossattention.q_attn", True),
        (
            GPT2 | {"h.0.attn.c_attn.weight": noise(24, 8)},
            "h.0.attn.c_proj.weight",
            "h.0.attn.c_proj",
            False,
        ),
        (
            {"model.embed_tokens.weight": W},
            "model.0.self_attn.q_proj.weight",
            "text_encoder.model.0.self_attn.q_proj",
            False,
        ),
        ({}, "net.blocks.0.x.weight", "base_model.model.net.blocks.0.x", False),
    ],
)
def test_a_square_layer_is_found_and_lies_the_right_way(bake, rest, name, root, turned):
    baked, expected = bake(rest | {name: SQUARE}, lora({root: pair(8, 8)})), change(*pair(8, 8))
    assert_near(baked[name], expected.T if turned else expected)


def test_a_direct_change_lies_as_gpt2s_weight_does(bake):
    baked = bake(GPT2 | {"h.0.attn.c_proj.weight": SQUARE}, {"h.0.attn.c_proj.diff": noise(8, 8)})
    assert_near(baked["h.0.attn.c_proj.weight"], noise(8, 8))


@pytest.mark.parametrize(("width", "prefix"), [(1024, "lora_te"), (1280, "lora_te2")])
def test_an_only_openclip_encoder_is_told_by_its_width(bake, width, prefix):
    """SD-Turbo keeps SD2's encoder where SDXL's refiner keeps CLIP-G."""
    clip = "conditioner.embedders.0.model."
    name = f"{clip}transformer.resblocks.0.mlp.c_fc.weight"
    model = {name: W, f"{clip}token_embedding.weight": noise(2, width)}
    baked = bake(model, lora({f"{prefix}_text_model_encoder_layers_0_mlp_fc1": pair()}, KOHYA))
    assert_near(baked[name], W + change(*pair()))
