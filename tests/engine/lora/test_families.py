"""Telling families apart where their names are alike."""

import pytest

from engine.errors import StudioError
from engine.files.model import open_model
from engine.operations.inspect import inspect_model
from tests.loras import lora, pair
from tests.support import noise

QKV = "double_blocks.0.img_attn.qkv"
BLOCK, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"


def of_shapes(shapes):
    return lora({f"diffusion_model.{name}": pair(*shape, 1) for name, shape in shapes.items()})


FLUX = of_shapes({QKV: (9216, 3072), "double_blocks.0.img_attn.proj": (3072, 3072)})


@pytest.mark.parametrize(
    ("family", "shapes"),
    [
        # PixArt
        (None, {f"{BLOCK}.attn1.to_q": (1152, 1152), "adaln_single.linear": (6912, 1152)}),
        (None, {f"{BLOCK}.ff.net.2": (1152, 4608), "caption_projection.linear_1": (1152, 4096)}),
        ("LTX-2", {f"{BLOCK}.attn1.to_q": (4096, 4096)}),
        ("LTX-2", {f"{BLOCK}.attn2.to_out.0": (4096, 4096)}),
        ("LTX-2", {f"{BLOCK}.ff.net.0.proj": (16384, 4096)}),
        ("LTX-2", {f"{BLOCK}.ff.net.2": (4096, 16384)}),
        ("LTX-2", {"patchify_proj": (8, 8)}),
        ("LTX-2", {"prompt_adaln_single.linear": (8, 8)}),
        ("LTX-2", {"av_ca_a2v_gate_adaln_single.linear": (8, 8)}),
        ("Flux 2", {QKV: (12288, 4096)}),
        ("Flux 2", {QKV: (18432, 6144)}),
        ("Flux 2", {"double_blocks.0.txt_attn.proj": (4096, 4096)}),
        ("Flux 2", {QKV: (9216, 3072), "double_blocks.0.img_mlp.0": (18432, 3072)}),
        ("Flux 2", {QKV: (9216, 3072), "double_blocks.0.txt_mlp.2": (3072, 9216)}),
        ("Flux 2", {"single_blocks.0.linear2": (3072, 12288)}),
        (None, {f"{SINGLE}.attn.to_q": (6144, 6144)}),
        (
            "Flux",
            {
                QKV: (9216, 3072),
                "double_blocks.0.img_mod.lin": (18432, 3072),
                "single_blocks.0.modulation.lin": (9216, 3072),
                "single_blocks.0.linear2": (3072, 15360),
                "txt_in": (3072, 4096),
                "final_layer.adaLN_modulation.1": (6144, 3072),
            },
        ),
        # Qwen-Image, or Flux in a mixture of names
        (None, {f"{BLOCK}.attn.to_q": (3072, 3072), "img_in": (3072, 64)}),
    ],
)
def test_the_family_that_a_lora_shows(save, family, shapes):
    assert inspect_model(open_model(save(of_shapes(shapes)))).family == family


def test_flux_norms_match_across_names(merge):
    norms = {
        "double_blocks.0.img_attn.norm.query_norm": f"{BLOCK}.attn.norm_q",
        "double_blocks.0.img_attn.norm.key_norm": f"{BLOCK}.attn.norm_k",
        "double_blocks.0.txt_attn.norm.query_norm": f"{BLOCK}.attn.norm_added_q",
        "double_blocks.0.txt_attn.norm.key_norm": f"{BLOCK}.attn.norm_added_k",
        "single_blocks.0.norm.query_norm": f"{SINGLE}.attn.norm_q",
        "single_blocks.0.norm.key_norm": f"{SINGLE}.attn.norm_k",
    }
    native, other = (
        FLUX | {f"{prefix}.{name}.diff": noise(4, seed=i) for i, name in enumerate(names)}
        for prefix, names in [("diffusion_model", norms), ("transformer", norms.values())]
    )
    merged = merge(other, native, include_1d_diffs=True)
    assert (merged.report.lora.family, merged.report.blended_share) == ("Flux", 1)
    assert merged.tensors.keys() == native.keys()
    assert all(merged[name].equal(native[name]) for name in native.keys() - FLUX.keys())


def test_unknown_direct_changes_do_not_hide_a_family(save):
    extra = {
        f"diffusion_model.extra.{i}.diff{end}": noise(4) for i in range(9) for end in ("", "_b")
    }
    assert inspect_model(open_model(save(FLUX | extra))).family == "Flux"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"double_blocks.19.img_attn.proj": (3072, 3072)}, "HunyuanVideo"),
        ({"double_blocks.0.img_mlp.0": (18432, 3072)}, "Flux 2"),
        ({"single_blocks.0.linear1": (27648, 3072)}, "Flux 2"),
        ({f"refiner.{i}.q": (8, 8) for i in range(3)}, "refiner"),
    ],
)
def test_a_lora_that_cannot_be_for_anothers_family_is_refused(merge, save, shapes, cause, order):
    flux = of_shapes({f"double_blocks.{i}.img_attn.proj": (3072, 3072) for i in range(19)})
    inputs = [save(flux, "flux.safetensors"), save(FLUX | of_shapes(shapes), "odd.safetensors")]
    with pytest.raises(
        StudioError, match=f"(?=.*{cause})(?=.*odd.safe).*LoRA for Flux[.,].*--force"
    ):
        merge(*inputs[::order])
    assert merge(*inputs[::order], force=True).report.blended_share > 0
