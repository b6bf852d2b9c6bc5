"""Taking a VAE or a text encoder from another file. diffusers' converters are the reference."""

import json

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from tests.engine.operations.test_namings import (
    UNET,
    comfy_model,
    diffusers_vae,
    original_vae,
    pipeline,
    prefixed,
    sdxl_checkpoint,
    sdxl_components,
)
from tests.support import metadata_of, noise

VAE, CLIP_L = "first_stage_model.", "conditioner.embedders.0.transformer."
CLIP_G = "conditioner.embedders.1.model."


def clip_l(seed):
    return {"text_model.encoder.layers.0.mlp.fc1.weight": noise(8, 6, seed=seed)}


def checkpoint(seed):
    embedding = {f"{CLIP_G}token_embedding.weight": noise(3, 1280, seed=seed)}
    return sdxl_checkpoint(seed) | prefixed(CLIP_L, clip_l(seed)) | embedding


def part(model, prefix):
    return {name: tensor for name, tensor in model.items() if name.startswith(prefix)}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.fixture(scope="module")
def models():
    """Model A, with few of its denoiser's tensors, and the one that parts are taken from."""
    kept = (f"{UNET}input_blocks.0", f"{UNET}label_emb", VAE, CLIP_L, CLIP_G)
    return [part(checkpoint(seed), kept) for seed in (1, 2)]


@pytest.fixture
def take(cli, save, tmp_path):
    def run(model, *parts, options=()):
        words = [f"--take={label}={save(tensors)}" for label, tensors in parts]
        output = tmp_path / "out.safetensors"
        done = cli("convert", save(model), "-o", output, "--overwrite", *words, *options)
        assert done.exit_code == 0, done.output
        return load_file(output)

    return run


def test_a_vae_in_any_naming_replaces_one_or_is_added(take, models):
    first, other = models
    without = {name: tensor for name, tensor in first.items() if not name.startswith(VAE)}
    for donor in (other, original_vae(2), diffusers_vae(original_vae(2))):
        for model in (first, without):
            assert_equal(take(model, ("vae", donor)), first | part(other, VAE))


def test_text_encoders_together_or_one_by_one(take, models):
    first, other = models
    both = first | part(other, (CLIP_L, CLIP_G))
    clip_g = sdxl_components(checkpoint(2))["text_encoder_2/model"]
    assert_equal(take(first, ("text-encoder", other)), both)
    assert_equal(take(first, ("text-encoder", clip_l(2))), first | part(other, CLIP_L))
    assert_equal(take(first, ("text-encoder", clip_g), ("text-encoder", clip_l(2))), both)


def test_a_pipeline_takes_from_a_checkpoint(cli, save, tmp_path):
    folder, other = pipeline(save, "a", sdxl_components(checkpoint(1))), checkpoint(2)
    parts = [f"--take={label}={save(other)}" for label in ("vae", "text-encoder")]
    cli("convert", folder, "-o", f"{tmp_path}/out/", *parts)
    for file, tensors in sdxl_components(other).items():
        if not file.startswith("unet"):
            assert_equal(load_file(tmp_path / f"out/{file}.safetensors"), tensors)


def test_a_merge_takes_from_the_hub_and_records_no_path(cli, hub, save, tmp_path, models):
    first, other = models
    hub.publish("me/vae", save(original_vae(3), "repo/vae.safetensors").parent)
    output, lacking = tmp_path / "out.safetensors", part(other, (UNET, CLIP_L, CLIP_G))
    options = "--take", "vae=hf://me/vae/vae.safetensors", "--mismatch", "error", "--stream"
    cli("merge", save(first), save(lacking), "-o", output, "--method", "linear", *options)
    expected = {name: (first[name] + tensor) / 2 for name, tensor in lacking.items()}
    torch.testing.assert_close(load_file(output), expected | prefixed(VAE, original_vae(3)))
    assert json.loads(metadata_of(output)["cwb.merge"])["options"]["take"] == [
        "vae=vae.safetensors"
    ]


def test_a_taken_file_is_never_overwritten(plan, save, models):
    vae = save(original_vae(3))
    with pytest.raises(StudioError, match="input"):
        plan(*models, take=[f"vae={vae}"], output=vae, overwrite=True)


def test_parts_that_do_not_fit_are_refused(take, models):
    vae = original_vae(2)
    sd15 = prefixed(UNET, comfy_model("sd15", 0)) | prefixed(VAE, vae)
    for parts, cause in [
        ([vae | {"decoder.conv_in.weight": noise(4, 16, 1, 1)}], "has 4x16x1x1"),
        ([part(vae, "decoder.")], "lacks first_stage_model"),
        ([clip_l(0)], "has no vae"),
        ([sd15], "may not decode the latents of SDXL"),
        ([vae, vae], "Take each part once"),
    ]:
        with pytest.raises(StudioError, match=cause):
            take(models[0], *(("vae", donor) for donor in parts))
    with pytest.raises(StudioError, match="is for checkpoints"):
        take(vae, ("vae", vae))
