"""Models in different namings merge as if they had one. diffusers' converters are the reference."""

import json
import lzma
import re
from types import SimpleNamespace

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file

from engine.errors import StudioError
from tests.support import ROOT, noise, relatives

UNET = "model.diffusion_model."
UNET_CONFIG = {"layers_per_block": 2, "class_embed_type": None, "addition_embed_type": None}
CONVERTERS = {
    "anima": "cosmos_transformer_checkpoint_to_diffusers",
    "chroma": "chroma_transformer_checkpoint_to_diffusers",
    "flux": "flux_transformer_checkpoint_to_diffusers",
    "hidream": "hidream_transformer_to_diffusers",
    "hunyuan": "hunyuan_video_transformer_to_diffusers",
    "klein4b": "flux2_transformer_checkpoint_to_diffusers",
    "krea2": "krea2_transformer_checkpoint_to_diffusers",
    "ltx2": "ltx2_transformer_to_diffusers",
    "lumina2": "lumina2_to_diffusers",
    "sd15": "ldm_unet_checkpoint",
    "sd35": "sd3_transformer_checkpoint_to_diffusers",
    "sdxl": "ldm_unet_checkpoint",
    "wan": "wan_transformer_to_diffusers",
    "zimage": "z_image_transformer_checkpoint_to_diffusers",
}
# Their converters know the true numbers of rows.
FULL_HEIGHT = {"chroma", "flux", "hunyuan", "lumina2"}
NORM_SCALES = {r"(_norm|norms\.\d)\.weight": r"\1.scale"}
MAKERS_NAMES = {
    **dict.fromkeys(["chroma", "flux", "klein4b"], NORM_SCALES),
    "hunyuan": {
        r"_attn\.norm\.(q|k)[a-z]+_norm": r"_attn_\1_norm",
        r"\.norm\.(q|k)[a-z]+_norm": r".\1_norm",
        r"_attn\.(qkv|proj)": r"_attn_\1",
        r"mlp\.0": "mlp.fc1",
        r"mlp\.2": "mlp.fc2",
        r"\.lin\.": ".linear.",
        r"(time_in|guidance_in|t_embedder)\.in_layer": r"\1.mlp.0",
        r"(time_in|guidance_in|t_embedder)\.out_layer": r"\1.mlp.2",
        r"c_embedder\.in_layer": "c_embedder.linear_1",
        r"c_embedder\.out_layer": "c_embedder.linear_2",
    },
}
A, B = relatives(2, 6, 10)


def shrunk(family, shape):
    if family in FULL_HEIGHT:
        return [*shape[:1], *(min(n, 2) for n in shape[1:])]
    if family.startswith("sd") and family != "sd35":
        return [min(n, 3) for n in shape]
    return [n // 128 if n >= 256 else min(n, 4) for n in shape]


def comfy_model(family, seed):
    """The first two blocks of each stack, and of SD3.5 the last too, which is unlike the others."""
    packed = (ROOT / f"tests/data/comfyui/{family}.json.xz").read_bytes()
    generator, model = torch.Generator().manual_seed(seed), {}
    for key, entry in json.loads(lzma.decompress(packed)).items():
        name = key.removeprefix("diffusion_model.").replace("joint_blocks.37.", "joint_blocks.-.")
        block = re.search(r"(?:(?<!put_)blocks|^layers)\.(\d+)\.", name)
        if name != key and not (block and int(block[1]) > 1) and "llm_adapter" not in name:
            values = torch.randn(shrunk(family, entry["shape"]), generator=generator)
            model[name.replace(".-.", ".2.")] = values.half()
    return model


def as_makers(family, model):
    for pattern, replacement in MAKERS_NAMES.get(family, {}).items():
        model = {re.sub(pattern, replacement, name): tensor for name, tensor in model.items()}
    return model


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.items()}


def as_diffusers(family, model):
    prefix = "" if family in {"hunyuan", "klein4b", "lumina2"} else UNET
    config = UNET_CONFIG | {"addition_embed_type": "text_time" if family == "sdxl" else None}
    convert = getattr(converters, f"convert_{CONVERTERS[family]}")
    return convert(prefixed(prefix, as_makers(family, model)), config=config)


def assert_same(merged, expected):
    tensors = merged.tensors
    assert tensors.keys() == expected.keys()
    assert [name for name in tensors if not torch.equal(tensors[name], expected[name])] == []
    assert merged.report.blended_share == 1


@pytest.mark.parametrize("family", CONVERTERS)
def test_comfyuis_and_diffusers_names_in_either_order(merge, save, family):
    first, second = (comfy_model(family, seed) for seed in range(2))
    if family == "ltx2":  # diffusers keeps these in a component of their own
        first, second = ({n: m[n] for n in m if "connector" not in n} for m in (first, second))
    native = [save(prefixed(UNET, model)) for model in (first, second)]
    converted = [save(as_diffusers(family, model)) for model in (first, second)]
    for same, other in ((native, converted), (converted, native)):
        assert_same(merge(same[0], other[1], mismatch="error"), merge(*same).tensors)


@pytest.mark.parametrize("family", MAKERS_NAMES)
def test_the_makers_names_and_comfyuis(merge, family):
    first, second = (comfy_model(family, seed) for seed in range(2))
    merged = merge(as_makers(family, first), prefixed(UNET, second), mismatch="error")
    assert_same(merged, as_makers(family, merge(first, second).tensors))


def test_hunyuan_video_1_5_has_q_k_and_v_apart_in_its_makers_names(merge):
    first, second = (comfy_model("hunyuan15", seed) for seed in range(2))
    makers = {}
    for name, tensor in as_makers("hunyuan", second).items():
        if name.startswith("double_blocks") and "_qkv" in name:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            makers |= {name.replace("qkv", letter): part for letter, part in parts}
        else:
            makers[name] = tensor
    assert_same(merge(first, makers), merge(first, second).tensors)


def original_vae(seed):
    """Three levels of one width, so that only their names tell them apart."""
    resnet = ["norm1", "conv1", "norm2", "conv2", "nin_shortcut"]
    layers = ["quant_conv", "post_quant_conv"]
    for coder, way, count in (("encoder", "down", 2), ("decoder", "up", 3)):
        blocks = [f"{way}.{i}.block.{j}" for i in range(3) for j in range(count)]
        own = [f"{b}.{x}" for b in (*blocks, "mid.block_1", "mid.block_2") for x in resnet]
        own += [f"mid.attn_1.{x}" for x in ("norm", "q", "k", "v", "proj_out")]
        own += ["conv_in", "conv_out", "norm_out", f"{way}.1.{way}sample.conv"]
        layers += [f"{coder}.{name}" for name in own]
    vae = {}
    for i, layer in enumerate(layers):
        shape = (4,) if "norm" in layer else (4, 4, 1, 1)
        vae[f"{layer}.weight"] = noise(*shape, seed=1000 * seed + i)
        vae[f"{layer}.bias"] = noise(4, seed=1000 * seed + 500 + i)
    return vae


def diffusers_vae(vae):
    config = {"down_block_types": range(3), "up_block_types": range(3)}
    return converters.convert_ldm_vae_checkpoint(vae, config)


def test_a_vae_in_its_two_namings(merge):
    first, second = map(original_vae, range(2))
    expected = merge(first, second).tensors
    assert_same(merge(first, diffusers_vae(second)), expected)
    assert_same(merge(diffusers_vae(first), second), diffusers_vae(expected))


def sdxl_checkpoint(seed):
    block = "transformer.resblocks.0."
    shapes = {"text_projection": (6, 4), "positional_embedding": (7, 6), "ln_final.bias": (6,)}
    shapes |= {f"{block}attn.in_proj_weight": (18, 6), f"{block}attn.in_proj_bias": (18,)}
    encoder = {name: noise(*shape, seed=seed) for name, shape in shapes.items()}
    return (
        prefixed(UNET, comfy_model("sdxl", seed))
        | prefixed("first_stage_model.", original_vae(seed))
        | prefixed("conditioner.embedders.1.model.", encoder)
    )


def sdxl_components(checkpoint):
    unet = {name.removeprefix(UNET): t for name, t in checkpoint.items() if name.startswith(UNET)}
    encoder = converters.convert_open_clip_checkpoint(
        SimpleNamespace(config=SimpleNamespace(hidden_size=6)),
        checkpoint,
        prefix="conditioner.embedders.1.model.",
    )
    return {
        "unet/diffusion_pytorch_model": as_diffusers("sdxl", unet),
        "vae/diffusion_pytorch_model": diffusers_vae(checkpoint),
        "text_encoder_2/model": encoder,
    }


def pipeline(save, name, components):
    paths = [save(tensors, f"{name}/{file}.safetensors") for file, tensors in components.items()]
    (folder := paths[0].parents[1]).joinpath("model_index.json").write_text("{}")
    return folder


def test_a_checkpoint_and_a_pipeline_folder(merge, save, tmp_path):
    first, second = map(sdxl_checkpoint, range(2))
    expected = merge(first, second).tensors
    other = pipeline(save, "b", sdxl_components(second) | {"safety_checker/model": {"w": B}})
    merged = merge(first, other)
    assert_same(merged, expected)
    assert "without 1 tensor that only it has: safety_checker/w" in merged.warnings
    folder = pipeline(save, "a", components := sdxl_components(first))
    mixed = merge(folder, second, output=f"{tmp_path}/mixed/").path
    plain = merge(folder, other, output=f"{tmp_path}/plain/").path
    for file in components:
        written = (load_file(result / f"{file}.safetensors") for result in (mixed, plain))
        torch.testing.assert_close(*written, atol=0, rtol=0)


def test_a_wan_file_meets_its_own_expert(merge, plan, save):
    model, high, low = (comfy_model("wan", seed) for seed in range(3))
    experts = {"transformer/model": high, "transformer_2/model": low}
    folder = pipeline(save, "wan", {file: as_diffusers("wan", m) for file, m in experts.items()})
    for name, expert in (("high_noise", high), ("low_noise", low)):
        merged = merge(save(model, f"{name}.safetensors"), folder)
        assert_same(merged, merge(model, expert).tensors)
    with pytest.raises(StudioError, match="does not say which of them"):
        plan(model, folder)
    with pytest.raises(StudioError, match="low-noise expert"):
        plan(save(high, "a_high_noise.safetensors"), save(low, "b_low_noise.safetensors"))


def test_parts_of_several_dtypes_and_scales_across_tiles(merge):
    block = "layers.0.attention."
    rest = {"layers.0.adaLN_modulation.0.weight": A}
    fused, (q, k, v) = noise(24, 8), relatives(3, 8, 8, seed=3)
    k, v, scale = k.bfloat16(), v.to(torch.float8_e4m3fn), noise(8, 1).abs()
    split = {f"{block}to_{x}.weight": t for x, t in zip("qkv", (q, k, v), strict=True)}
    split[f"{block}to_v.weight_scale"] = scale
    first = rest | {f"{block}qkv.weight": fused}
    joined = rest | {f"{block}qkv.weight": torch.cat([q, k.float(), v.float() * scale])}
    merged = merge(first, rest | split, dequantize=True, tile_bytes=5 * 32)
    assert_same(merged, merge(first, joined).tensors)


def test_names_that_no_table_translates_are_refused(plan, merge):
    shared = {f"{UNET}layers.{i}.mlp.weight": noise(40, 10) for i in range(2)}
    fused = shared | {f"{UNET}layers.{i}.qkv.weight": A for i in range(2)}
    split = shared | {f"{UNET}layers.{i}.{x}.weight": B[:2] for i in range(2) for x in "qkv"}
    with pytest.raises(StudioError, match=r"layers\.0\.k\.weight where .* one weight under two"):
        plan(fused, split)
    assert merge(fused, split, discard=[r"\.[qkv]\."]).tensors.keys() == fused.keys()


def test_what_model_a_lacks_is_added_under_one_name(merge):
    merged = merge(
        {f"{UNET}w": A},
        {f"{UNET}w": B, "vae.conv.weight": A},
        {f"{UNET}w": B, "first_stage_model.conv.weight": B},
    )
    assert merged.tensors.keys() == {f"{UNET}w", "vae.conv.weight"}
    assert merged.report.blended_share == 1


def test_a_pruned_model_gains_no_ema_weights(merge):
    pruned, full = {f"{UNET}w": A}, {f"{UNET}w": B, "model_ema.w": B}
    merged = merge(pruned, full)
    assert (merged.tensors.keys(), merged.warnings) == (pruned.keys(), "")
    assert merge(full, pruned).tensors.keys() == full.keys()


@pytest.mark.parametrize("prefixes", [("", UNET), (UNET, "")])
@pytest.mark.parametrize("owners", [{0}, {1}, {0, 1}])
def test_qwen_image_edits_marker_follows_model_a(merge, prefixes, owners):
    marker, layer = "__index_timestep_zero__", {"transformer_blocks.0.img_mod.1.weight": A}
    models = [
        prefixed(prefix, layer | ({marker: torch.zeros(0)} if i in owners else {}))
        for i, prefix in enumerate(prefixes)
    ]
    merged = merge(*models)
    assert merged.tensors.keys() == models[0].keys()
    assert (marker in merged.warnings) == (len(owners) == 1)
