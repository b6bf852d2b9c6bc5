"""Tiny real models load our results, and their weights move by the expected change."""

import inspect
import json
from functools import partial

import diffusers
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    GPT2Config,
)

from tests import reference
from tests.loras import change, lora, pair
from tests.support import assert_near, noise, settings_with


@pytest.fixture
def merge(merge):
    return partial(merge, method="components")


HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
UNET = {"norm_num_groups": 2, "cross_attention_dim": 8, "attention_head_dim": 2}
DOWN, UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
FAMILIES = {
    "SD1.5": (
        diffusers.StableDiffusionPipeline,
        lambda: diffusers.UNet2DConditionModel(
            block_out_channels=[8, 8, 16, 16], sample_size=64, **UNET
        ),
    ),
    "SDXL": (
        diffusers.StableDiffusionXLPipeline,
        lambda: diffusers.UNet2DConditionModel(
            block_out_channels=[8, 8, 16],
            down_block_types=["DownBlock2D", DOWN, DOWN],
            up_block_types=[UP, UP, "UpBlock2D"],
            transformer_layers_per_block=[1, 1, 2],
            use_linear_projection=True,
            **UNET,
        ),
    ),
    "Flux": (
        diffusers.FluxPipeline,
        lambda: diffusers.FluxTransformer2DModel(
            num_single_layers=1,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            guidance_embeds=True,
            **HEADS,
        ),
    ),
    "Wan": (
        diffusers.WanPipeline,
        lambda: diffusers.WanTransformer3DModel(text_dim=8, ffn_dim=24, **HEADS),
    ),
    "Qwen-Image": (
        diffusers.QwenImagePipeline,
        lambda: diffusers.QwenImageTransformer2DModel(joint_attention_dim=8, **HEADS),
    ),
    "LTX-2": (
        diffusers.LTX2Pipeline,
        lambda: diffusers.LTX2VideoTransformer3DModel(
            cross_attention_dim=16,
            caption_channels=8,
            audio_num_attention_heads=2,
            audio_attention_head_dim=4,
            audio_cross_attention_dim=8,
            **HEADS,
        ),
    ),
}


def random_layers(model, seed, keep=lambda _: True, ranks=(2, 2, 3)):
    """A pair for every linear and 2-D convolution layer, in mixed ranks."""
    layers = {}
    for i, (name, module) in enumerate(model.named_modules()):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and keep(name):
            shape, rank = module.weight.shape, ranks[i % len(ranks)]
            down, up = pair(shape[0], shape[1:].numel(), rank, seed + i)
            layers[name] = down.view(rank, *shape[1:]), up.view(*up.shape, *[1] * (len(shape) - 2))
    return layers


def expected_changes(*inputs):
    flat = (
        {n: [f.flatten(1) for f in factors] for n, factors in layers.items()} for layers in inputs
    )
    first, second = flat
    blends = {
        n: reference.blend_pairs([first[n], second[n]], settings_with(menu="lora")) for n in first
    }
    return {name: change(*map(torch.from_numpy, factors)) for name, factors in blends.items()}


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_moved(model, before, expected):
    for name, weight in model.state_dict().items():
        layer = name.removesuffix(".weight")
        if layer in expected:
            assert_near((weight - before[name]).flatten(1), expected[layer], 1e-3)
        else:
            assert torch.equal(weight, before[name]), name


def load_in_pipeline(kind, path, **components):
    parameters = inspect.signature(kind).parameters.values()
    pipeline = kind(**{p.name: None for p in parameters if p.default is p.empty} | components)
    pipeline.load_lora_weights(path)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()


def with_prefix(prefix, layers):
    return lora({f"{prefix}.{name}": factors for name, factors in layers.items()})


@pytest.mark.parametrize("names", ["diffusers", "peft"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads(merge, family, names):
    kind, make = FAMILIES[family]
    model, slot = make(), "unet" if family.startswith("SD") else "transformer"
    inputs, before = [random_layers(model, seed) for seed in (0, 9000)], snapshot(model)
    # The second input arrives under kohya's names, and so in the native form.
    first, second = (with_prefix(slot, layers) for layers in inputs)
    second = merge(second, second, names="kohya").path
    merged = merge(first, second, names=names)
    assert (merged.report.lora.family, merged.report.blended_share) == (family, 1)
    if names == "peft":
        model = PeftModel.from_pretrained(model, merged.path).merge_and_unload()
    else:
        load_in_pipeline(kind, merged.path, **{slot: model})
    expected = expected_changes(*inputs)
    if family == "Flux":
        # Fusing gave q, k and v each other's components as zeros, so take these from the file.
        loaded = merge(first, second, names="diffusers").tensors
        for name in (n for n in expected if n.endswith(("_q", "_k", "_v", "_proj", "proj_mlp"))):
            expected[name] = change(*(loaded[f"{slot}.{name}.lora_{side}.weight"] for side in "AB"))
    assert_moved(model, before, expected)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("SD1.5", "kohya"),
        ("SDXL", "kohya"),
        ("Wan", "comfy"),
        ("Qwen-Image", "comfy"),
        ("LTX-2", "comfy"),
    ],
)
def test_other_names_load_where_the_report_says_that_they_do(merge, family, names):
    kind, make = FAMILIES[family]
    model, slot = make(), "unet" if family.startswith("SD") else "transformer"
    keep = (lambda name: "block" in name) if slot == "unet" else (lambda _: True)
    inputs, before = [random_layers(model, seed, keep) for seed in (0, 9000)], snapshot(model)
    merged = merge(*(with_prefix(slot, layers) for layers in inputs), names=names)
    assert "diffusers" in merged.report.lora.loads_in
    load_in_pipeline(kind, merged.path, **{slot: model})
    assert_moved(model, before, expected_changes(*inputs))


def has_loaded(kind, path, slot, model, expected):
    """Whether the weights named in `expected` move by those changes."""
    before = snapshot(model)
    try:
        load_in_pipeline(kind, path, **{slot: model})
    except (ValueError, KeyError):
        return False
    moves = {name: weight - before[name] for name, weight in model.state_dict().items()}
    return all(
        torch.allclose(moves[name].double().reshape(move.shape), move, atol=1e-3)
        for name, move in expected.items()
    )


@pytest.mark.parametrize("extra", ["stray", "weight", "LoHa", "DoRA", "diff", "diff_b", "outer"])
@pytest.mark.parametrize("family", FAMILIES)
def test_diffusers_is_named_only_if_it_takes_what_was_written(merge, family, extra):
    kind, make = FAMILIES[family]
    model, slot = make(), "unet" if family.startswith("SD") else "transformer"
    # The converter for Flux knows single blocks at full width only.
    layers = random_layers(model, 0, lambda name: "block" in name and "single" not in name, [2])
    if family == "Flux":
        layers |= random_layers(model, 0, lambda name: name.endswith(".0.proj_out"), [2])
    expected = {f"{name}.weight": change(*factors) for name, factors in layers.items()}
    name = next(name for name in layers if name.endswith("to_out.0"))
    root, (down, up) = f"{slot}.{name}", layers[name]
    if extra in {"LoHa", "diff"}:
        del layers[name]
    tensors = with_prefix(slot, layers)
    if extra == "outer":
        outer = random_layers(model, 0, lambda name: "block" not in name, [2])
        tensors |= with_prefix(slot, outer)
        expected |= {f"{name}.weight": change(*factors) for name, factors in outer.items()}
    elif extra == "LoHa":
        tensors |= {f"{root}.hada_w{i}_a": up for i in "12"}
        tensors |= {f"{root}.hada_w{i}_b": down for i in "12"}
        expected[f"{name}.weight"] **= 2
    elif extra == "DoRA":
        tensors[f"{root}.dora_scale"] = torch.zeros(len(up), 1)
        expected[f"{name}.weight"] = -model.get_submodule(name).weight.double()
    elif extra == "diff":
        tensors[f"{root}.diff"] = up @ down
    elif extra == "diff_b":
        tensors[f"{root}.diff_b"] = bias = noise(len(up))
        expected[f"{name}.bias"] = bias.double()
    else:
        tensors["bundle_emb.cat.emb_params" if extra == "stray" else "diffusion_model.x.weight"] = (
            up
        )
    merged = merge(tensors, tensors, names="kohya" if family[0] in "SF" else "comfy", force=True)
    assert merged.report.lora.family == family
    loaded = has_loaded(kind, merged.path, slot, model, expected)
    assert ("diffusers" in merged.report.lora.loads_in) == loaded
    assert ("diffusers refuses" in merged.warnings) != loaded


@pytest.mark.parametrize("names", ["diffusers", "kohya"])
def test_both_sdxl_encoders_load(merge, names):
    kind, make = FAMILIES["SDXL"]
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    models = {
        "unet": make(),
        "text_encoder": CLIPTextModel(CLIPTextConfig(hidden_size=8, **small)),
        "text_encoder_2": CLIPTextModelWithProjection(CLIPTextConfig(hidden_size=16, **small)),
    }
    inputs = [
        {
            slot: random_layers(m, seed, lambda n: "attn" in n or "mlp" in n)
            for slot, m in models.items()
        }
        for seed in (0, 9000)
    ]
    files = [
        {k: v for slot in models for k, v in with_prefix(slot, parts[slot]).items()}
        for parts in inputs
    ]
    before = {slot: snapshot(model) for slot, model in models.items()}
    load_in_pipeline(kind, merge(*files, names=names).path, **models)
    for slot, model in models.items():
        assert_moved(model, before[slot], expected_changes(inputs[0][slot], inputs[1][slot]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_folder_gives_a_peft_folder_of_the_same_strength(merge, tmp_path):
    def base():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(
            GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20)
        )

    patterns = {"rank_pattern": {"c_fc": 2}, "alpha_pattern": {"h.1.attn.c_attn": 3}}
    config = LoraConfig(
        r=4,
        lora_alpha=6,
        use_rslora=True,
        init_lora_weights=False,
        task_type="CAUSAL_LM",
        target_modules=["c_attn", "c_fc", "wpe"],
        **patterns,
    )
    trained = get_peft_model(base(), config)
    trained.save_pretrained(tmp_path / "a")
    merged = merge(tmp_path / "a", tmp_path / "a", output=f"{tmp_path}/out/")
    loaded = PeftModel.from_pretrained(base(), merged.path).merge_and_unload()
    torch.testing.assert_close(loaded.state_dict(), trained.merge_and_unload().state_dict())
    written = json.loads((merged.path / "adapter_config.json").read_text())
    assert (written["use_rslora"], written["task_type"]) == (False, "CAUSAL_LM")
