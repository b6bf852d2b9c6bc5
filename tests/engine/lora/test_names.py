"""One identity for each layer, whatever it is called."""

from functools import partial

import pytest
import torch
from diffusers.loaders import lora_conversion_utils as converters
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.families.tables import flatten, load_table
from engine.files.model import open_model
from engine.operations.inspect import inspect_model
from tests.loras import KOHYA, change, changes, lora, pair
from tests.support import assert_near, key_list, noise, sample


@pytest.fixture
def merge(merge):
    """`components` gives back a LoRA that is merged with itself, factor for factor."""
    return partial(merge, method="components", names="comfy")


QKV = pair(24, 8, 2)
FUSED = lora({"lora_unet_double_blocks_0_img_attn_qkv": QKV}, KOHYA)
PARTS = [f"transformer.transformer_blocks.0.attn.to_{part}" for part in "qkv"]
NATIVE = "diffusion_model.double_blocks.0.img_attn.qkv"


def weights_of(layout, prefix=""):
    shapes = {
        name: shape for name, (_, shape) in key_list(layout).items() if name.startswith(prefix)
    }
    return {
        name.removeprefix(prefix).removesuffix(".weight"): shape
        for name, shape in shapes.items()
        if name.endswith(".weight")
    }


@pytest.mark.parametrize(
    ("table", "native", "diffusers"),
    [
        ("sdxl", "checkpoint_sdxl_sgm", "unet_sdxl_diffusers"),
        ("flux", "checkpoint_flux1_all_in_one", "derived_flux1_diffusers"),
    ],
)
def test_tables_map_real_models_onto_each_other(table, native, diffusers):
    theirs = weights_of(diffusers)
    for name, shape in weights_of(native, "model.diffusion_model.").items():
        layer = load_table(table).find(flatten(name)).layer
        assert layer.native == name
        if not name.startswith("guidance_in"):
            parts = [theirs.pop(part) for part in layer.parts]
            assert parts == [[shape[0] * n // sum(layer.shares), *shape[1:]] for n in layer.shares]
    assert all(len(shape) == 1 for shape in theirs.values())


@pytest.mark.parametrize(
    ("table", "layout", "prefix"),
    [
        ("sd15", "checkpoint_sd15_ldm", "model.diffusion_model."),
        ("wan", "derived_wan14b_diffusers", ""),
        ("qwen_image", "derived_qwen_image", ""),
        ("ltx2", "derived_ltx2_diffusers", ""),
    ],
)
def test_tables_know_every_weight_of_real_models(table, layout, prefix):
    layers = {
        name: load_table(table).find(flatten(name)).layer for name in weights_of(layout, prefix)
    }
    assert all(
        name == (layer.native if prefix else layer.parts[0]) for name, layer in layers.items()
    )
    assert len({layer.native for layer in layers.values()}) == len(layers)


def from_key_list(layout, seed=0):
    """A real file's names, with Flux's widths divided by 384. Bare roots get a pair each."""
    tensors = {}
    for i, (name, (_, shape)) in enumerate(key_list(layout).items()):
        if shape is None:
            tensors |= lora({name: pair(seed=seed + i)}, KOHYA)
        elif "dora_scale" not in name:
            sizes = [n // 384 if n % 384 == 0 else 6 if n > 128 else min(n, 2) for n in shape]
            tensors[name] = noise(*sizes, seed=seed + i).abs() + 1
    return tensors


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("lora_flux1_kohya", "lora_flux1_diffusers", 494),
        ("lora_flux1_kohya", "lora_flux1_comfy_dotted", 228),
        ("lora_flux1_diffusers_no_proj_mlp", "lora_flux1_comfy_dotted", 342),
        ("lora_flux1_peft", "lora_flux1_kohya", 380),
        ("lora_flux1_kohya_te1", "dora_flux1_onetrainer", 72 + 266),
        ("lora_flux1_kohya", "lora_flux1_bfl_control", 304),
        ("lora_sd15_processor_bare", "lora_sd15_lora_dot_down", 128),
        ("lora_sd15_processor_unet", "lora_sd15_processor_bare", 128),
    ],
)
def test_real_files_match_on_every_layer_that_they_share(merge, first, second, shared):
    merged = merge(from_key_list(first), from_key_list(second, 5000), exclude=[r"_norm\.scale"])
    assert merged.report.lora.layers["pairs blended"] == shared


@pytest.mark.parametrize(
    ("layout", "names", "like"),
    [
        ("lora_flux1_diffusers", "kohya", "lora_flux1_kohya"),
        ("lora_flux1_kohya_te1", "kohya", "lora_flux1_kohya_te1"),
        ("lora_flux1_kohya", "diffusers", "lora_flux1_diffusers"),
        ("lora_flux1_comfy_dotted", "comfy", "lora_flux1_comfy_dotted"),
        ("lora_krea2_kohya_excerpt", "kohya", "lora_krea2_kohya_excerpt"),
        ("lora_sd15_kohya_modules", "kohya", "lora_sd15_kohya_modules"),
    ],
)
def test_written_names_are_those_of_real_files(merge, layout, names, like):
    tensors = from_key_list(layout)
    expected = {name for name in from_key_list(like) if not name.endswith(".alpha")}
    expected |= {f"{name.partition('.')[0]}.alpha" for name in expected if names == "kohya"}
    assert merge(tensors, tensors, names=names).tensors.keys() == expected


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("lora_sd15_kohya_modules", "checkpoint_sd15_ldm"),
        ("dora_sdxl_diffusers_names_modules", "checkpoint_sdxl_sgm"),
    ],
)
def test_comfy_names_are_weights_of_the_checkpoint_and_merge_back(merge, layout, model):
    tensors = from_key_list(layout)
    merged = merge(tensors, tensors)
    assert changes(merged.tensors).keys() <= weights_of(model, "model.").keys()
    assert merge(merged.path, tensors).report.lora.layers == {"pairs blended": len(tensors) // 2}


def test_the_real_lora_merges_and_the_numbered_one_is_refused(merge, plan):
    real = sample("files/lora_sd15_weapons.safetensors")
    kohya = merge(real, real, names="kohya")
    merged, source = merge(kohya.path, real, names="diffusers"), load_file(real)
    assert (merged.report.blended_share, inspect_model(open_model(real)).family) == (1, "SD1.5")
    assert inspect_model(open_model(merged.path)).ranks == {4: 128}
    for root, found in changes(merged.tensors).items():
        block, _, layer = root.removeprefix("unet.").removesuffix(".0").rpartition(".")
        factors = (
            source[f"{block}.processor.{layer}_lora.{side}.weight"] for side in ("down", "up")
        )
        assert_near(found, change(*factors))
    with pytest.raises(
        StudioError, match=r"numbered_keys.safetensors: no layers recognised: it has numbered"
    ):
        plan(real, sample("files/lora_sd15_analog_numbered_keys.safetensors"))


def test_flux_conversion_agrees_with_diffusers(merge):
    width = 3072  # its converter knows no other
    rows = {f"double_blocks.0.{side}_attn.qkv": 3 for side in ("img", "txt")}
    rows |= {
        "single_blocks.0.linear1": 7,
        "double_blocks.0.txt_mod.lin": 6,
        "double_blocks.0.img_mlp.0": 4,
    }
    tensors = lora(
        {f"lora_unet_{flatten(n)}": pair(k * width, width, 1, k) for n, k in rows.items()}, KOHYA
    )
    ours = merge(tensors, tensors, names="diffusers").tensors
    theirs = converters._convert_kohya_flux_lora_to_diffusers(dict(tensors))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", ["comfy", "diffusers"])
def test_fused_and_split_forms_of_one_lora_keep_its_change(merge, names, order):
    split = lora({root: (QKV[0], up) for root, up in zip(PARTS, QKV[1].chunk(3), strict=True)})
    merged = merge(*[FUSED, split][::order], names=names)
    found = changes(merged.tensors)
    assert_near(
        found[NATIVE] if names == "comfy" else torch.cat([found[root] for root in PARTS]),
        change(*QKV),
    )
    assert ("at most from 2 to 6" in merged.warnings) == (names == "comfy")


def test_a_layer_stays_fused_when_every_input_is(merge):
    merged = merge(FUSED, lora({NATIVE: pair(24, 8, 3, seed=1)}))
    assert merged[f"{NATIVE}.lora_A.weight"].shape == (3, 8)


def test_a_missing_part_changes_nothing_and_an_extra_one_is_added(merge):
    root, q, v = (
        "transformer.single_transformer_blocks.0.attn.to_",
        pair(8, 8),
        pair(8, 8, 3, seed=1),
    )
    merged = merge(lora({f"{root}q": q}), lora({f"{root}q": q, f"{root}v": v}))
    expected = torch.cat([change(*q), torch.zeros(8, 8), change(*v), torch.zeros(32, 8)])
    assert_near(changes(merged.tensors)["diffusion_model.single_blocks.0.linear1"], expected)


def test_flux_final_modulation_has_its_halves_swapped(merge):
    (down, up), native = pair(16, 8), "diffusion_model.final_layer.adaLN_modulation.1"
    inputs = (
        lora({native: (down, up)}),
        lora({"transformer.norm_out.linear": (down, up.roll(8, 0))}),
    )
    assert_near(changes(merge(*inputs).tensors)[native], change(down, up))
    assert_near(
        *changes(merge(*inputs, names="diffusers").tensors).values(), change(down, up.roll(8, 0))
    )


def test_sdxl_names_match_and_each_encoder_keeps_its_layers(merge):
    clip = "text_model.encoder.layers.0.mlp.fc1"
    layers = [pair(), pair(4, 4, seed=1), pair(6, 6, seed=2)]
    kohya = [
        "lora_unet_input_blocks_4_1_proj_in",
        f"lora_te1_{flatten(clip)}",
        f"lora_te2_{flatten(clip)}",
    ]
    other = [
        "lora_unet_down_blocks_1_attentions_0_proj_in",
        f"text_encoder.{clip}",
        f"text_encoder_2.{clip[11:]}",
    ]
    inputs = [lora(dict(zip(roots, layers, strict=True))) for roots in (other, kohya)]
    expected = {
        "kohya": kohya,
        "comfy": ["diffusion_model.input_blocks.4.1.proj_in", *kohya[1:]],
        "diffusers": [
            "unet.down_blocks.1.attentions.0.proj_in",
            other[1],
            f"text_encoder_2.{clip}",
        ],
    }
    for names, roots in expected.items():
        merged = merge(*inputs, names=names)
        assert merged.report.blended_share == 1
        for root, factors in zip(roots, layers, strict=True):
            assert_near(changes(merged.tensors)[root], change(*factors))
    with pytest.raises(StudioError, match="is in a text encoder"):
        merge(*inputs, names="peft")


def test_t5_is_one_encoder_whatever_its_number(merge):
    t5 = "encoder.block.0.layer.0.SelfAttention.q"
    inputs = [
        FUSED | lora({root: pair()})
        for root in (f"lora_te2_{flatten(t5)}", f"text_encoders.t5xxl.transformer.{t5}")
    ]
    assert changes(merge(*inputs).tensors).keys() == {NATIVE, f"lora_te3_{flatten(t5)}"}


@pytest.mark.parametrize(
    "roots",
    [
        ["diffusion_model.layers.0.attention.to_q"],  # not in Z-Image's proportions
        ["transformer.transformer_blocks.23.attn.to_q"],  # SD3 or Qwen-Image
        ["diffusion_model.single_blocks.0.linear1"],  # not in Flux 1's proportions
    ],
)
def test_an_unknown_family_matches_by_name_and_keeps_the_anchors_roots(merge, roots):
    flat = [f"lora_unet_{flatten(root.partition('.')[2])}" for root in roots]
    first, second = (lora(dict.fromkeys(names, pair(24, 8))) for names in (roots, flat))
    merged = merge(first, second)
    assert (merged.report.lora.family, merged.tensors.keys()) == (None, first.keys())
    assert changes(merge(second, first).tensors).keys() == set(flat)


def test_loras_for_different_families_are_refused(plan):
    root = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn"
    sd15, sdxl = (lora({f"{root}1_to_q": pair(), f"{root}2_to_k": pair(8, n)}) for n in (768, 2048))
    with pytest.raises(
        StudioError, match=r"in1.safetensors: is a LoRA for SDXL, and in0.* for SD1.5"
    ):
        plan(sd15, sdxl)
