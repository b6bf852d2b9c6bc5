"""Which tensors are blended, copied and dropped."""

import json

import pytest
import torch

from engine.errors import StudioError
from tests import reference
from tests.support import assert_near, key_list, noise, relatives, settings_with

A, B, C = relatives(3, 6, 10)
BALANCED = settings_with()
UNET = "model.diffusion_model."


def blend(*tensors, priors=None):
    return reference.blend_tensor(tensors, BALANCED, priors)


def test_the_result_is_the_union_of_the_inputs(merge):
    merged = merge(
        {"all": A, "a": A, "ab": A},
        {"all": B, "ab": B, "b": B.half(), "bc": B},
        {"all": C, "bc": C},
        config=settings_with(global_scale=2),
    )
    assert_near(merged["all"], 2 * blend(A, B, C))
    assert_near(merged["bc"], 2 * blend(B, C))
    for name, kept in {"a": A, "ab": A, "b": B.half()}.items():
        assert torch.equal(merged[name], kept)
    assert merged.reason("ab") == "copied: missing from C"
    assert merged.reason("b") == "copied: only in B"
    assert "2 tensors that Model A lacks: bc, b" in merged.warnings
    assert merged.report.blended_share == pytest.approx(2 / 5)


def test_zeros_stand_in_for_missing_and_misshapen_tensors(merge):
    merged = merge(
        {"all": A, "ab": A, "shape": A},
        {"all": B, "ab": B, "shape": B[:3], "bc": B, "clash": B, "b": B},
        {"all": C, "shape": C, "bc": C, "clash": C.T},
        mismatch="zeros",
        preset="varied_mean_rn_softcb",
    )
    zero, chosen = torch.zeros_like(A), settings_with("varied_mean_rn_softcb")
    groups = {"ab": [A, B, zero], "shape": [A, zero, C], "bc": [B, C], "clash": [B, zero], "b": [B]}
    for name, group in groups.items():
        assert_near(merged[name], reference.blend_tensor(group, chosen))
    assert merged.reason("shape") == "blended: with zeros: another shape in B"


@pytest.mark.parametrize(
    ("other", "message"),
    [({}, "x is missing, but in0.safetensors has it as 6x10"), ({"x": B.T}, "x is 10x6")],
)
def test_mismatch_error_names_file_tensor_and_shapes(plan, other, message):
    with pytest.raises(StudioError, match=f"in1.safetensors: {message}"):
        plan({"w": A, "x": A}, {"w": B, **other}, mismatch="error")


def test_mismatch_error_allows_secondary_only_and_filtered_tensors(merge):
    merged = merge({"w": A, "x": A}, {"w": B, "y": B}, mismatch="error", exclude=["x"])
    assert merged.tensors.keys() == {"w", "x", "y"}


@pytest.mark.parametrize("channels", [(9, 4), (4, 9)])
def test_an_inpainting_convolution_is_kept_whole(merge, channels):
    first, second = (noise(2, count, 3, 3) for count in channels)
    merged = merge({"w": A.repeat(3, 1), "conv": first}, {"w": B.repeat(3, 1), "conv": second})
    assert torch.equal(merged["conv"], first)
    assert "another shape in B: conv" in merged.warnings


def test_priors_follow_their_inputs_and_zero_removes_one(merge):
    merged = merge({"w": A}, {"w": B, "bc": B}, {"w": C, "bc": C}, weight=[1, 7, 3])
    assert_near(merged["bc"], blend(B, C, priors=[7, 3]))
    merged = merge({"w": A}, {"other": B}, {"w": C}, weight=[0.7, 0, 0.3])
    assert merged.tensors.keys() == {"w"}
    assert_near(merged["w"], blend(A, C, priors=[7, 3]))
    assert_near(merge({"w": A}, {"w": B}, weight=[0, 1])["w"], B, 1e-7)


@pytest.mark.parametrize(
    ("options", "kept", "gone"),
    [
        ({"exclude": ["attn"]}, {"0.attn.w", "1.attn.w"}, set()),
        (
            {"exclude": [r"^0\.", "", "nothing"], "discard": ["attn\r\n\r\n"]},
            {"0.ff.w"},
            {"0.attn.w", "1.attn.w"},
        ),
        (
            {"exclude": ["attn", "0.*"], "discard": ["?.ff.w"], "glob": True},
            {"0.attn.w"},
            {"0.ff.w", "1.ff.w"},
        ),
    ],
)
def test_patterns(merge, options, kept, gone):
    names = {"0.attn.w", "1.attn.w", "0.ff.w", "1.ff.w"}
    merged = merge(dict.fromkeys(names, A), dict.fromkeys(names, B), **options)
    assert merged.tensors.keys() == names - gone
    assert {name for name, tensor in merged.tensors.items() if torch.equal(tensor, A)} == kept
    assert ("matches nothing" in merged.warnings) == bool(gone)


def test_bad_and_runaway_patterns_are_refused(plan, monkeypatch):
    with pytest.raises(StudioError, match=r"'\*\.bias' is not a regular expression.*--glob"):
        plan({"w": A}, {"w": B}, exclude=["*.bias"])
    monkeypatch.setattr("engine.expressions._TIME_LIMIT_S", 0.05)
    with pytest.raises(StudioError, match="takes over"):
        plan({"a" * 80 + "!": A}, {"a" * 80 + "!": B}, discard=["^(a|aa|a?a)+$"])


@pytest.mark.parametrize(
    ("first", "second", "options", "saved"),
    [
        ("float16", "bfloat16", {}, "float16"),
        ("bfloat16", "float32", {}, "float32"),
        ("bfloat16", "float32", {"override_dtype": True}, "bfloat16"),
        ("float16", "float16", {"save_dtype": "bf16"}, "bfloat16"),
        ("float16", "float16", {"save_dtype": "fp32"}, "float32"),
        ("float32", "float16", {"save_dtype": "fp16"}, "float32"),
        ("float32", "float32", {"save_dtype": "fp16", "override_dtype": True}, "float16"),
    ],
)
def test_dtype_rules(merge, first, second, options, saved):
    merged = merge(
        {"w": A.to(getattr(torch, first)), "a": A}, {"w": B.to(getattr(torch, second))}, **options
    )
    assert (merged["w"].dtype, merged["a"].dtype) == (getattr(torch, saved), torch.float32)
    assert ("--override-dtype" in merged.warnings) == (options == {"save_dtype": "fp16"})


def test_what_is_not_a_weight_is_copied(merge):
    ids = torch.arange(77)
    first = {
        "ids": ids,
        "mask": ids > 3,
        "x.position_ids": ids.float(),
        "betas": noise(9),
        "none": torch.ones(0, 3),
    }
    second = {**first, "ids": ids - 0.01, "mask": ids > 9, "betas": noise(9, seed=1)}
    merged = merge({"w": A, **first}, {"w": B, **second}, config=settings_with(global_scale=0.5))
    for name, tensor in first.items():
        assert merged[name].dtype == tensor.dtype
        assert torch.equal(merged[name], tensor)


@pytest.mark.parametrize("owner", [0, 1])
def test_mode_markers_follow_model_a(merge, owner):
    models = [{"w": A}, {"w": B}]
    models[owner]["v_pred"] = torch.zeros(0)
    merged = merge(*models, mismatch="error")
    assert ("v_pred" in merged.tensors) == (owner == 0)
    assert f"v_pred is only in in{owner}.safetensors" in merged.warnings


@pytest.mark.parametrize("first", [UNET, "diffusion_model.", "net.", ""])
@pytest.mark.parametrize("second", [UNET, "net.", ""])
def test_denoiser_prefixes_match_and_take_model_as_form(merge, first, second):
    merged = merge(
        {f"{first}blocks.w": A}, {f"{second}blocks.w": B, f"{second}more.b": B[0], "vae.x": B}
    )
    assert merged.tensors.keys() == {f"{first}blocks.w", f"{first}more.b", "vae.x"}
    assert_near(merged[f"{first}blocks.w"], blend(A, B))


def test_old_and_new_names_of_encoder_and_vae_match(merge):
    clip = "cond_stage_model.transformer."
    first = {f"{clip}text_model.fc.weight": A, "vae.conv.weight": A}
    merged = merge(first, {f"{clip}fc.weight": B, "first_stage_model.conv.weight": B})
    assert merged.tensors.keys() == first.keys()
    assert merged.report.blended_share == 1


def test_renaming_never_hides_a_tensor(merge):
    merged = merge({"w": A, "x": A}, {"net.w": B, "net.x": B, "x": C})
    assert merged.tensors.keys() == {"w", "x", "net.x"}
    assert_near(merged["x"], blend(A, C))


def test_a_text_encoder_of_another_size_is_refused(plan):
    small, large = (
        {
            "embed_tokens.weight": noise(9, n),
            "0.self_attn.q_proj.weight": noise(n, n),
            "q_norm.weight": A[0],
        }
        for n in (8, 16)
    )
    with pytest.raises(StudioError, match=r"another model family or size .*16x16, not 8x8"):
        plan(small, large)


def test_another_family_is_refused_though_its_encoders_match(plan, merge):
    encoder = {"text_encoders.t5xxl.shared.weight": noise(100, 10)}
    flux, sd3 = (
        {f"{UNET}double_blocks.0.w": A, **encoder},
        {f"{UNET}joint_blocks.0.w": B, **encoder},
    )
    with pytest.raises(
        StudioError, match=r"in1.safetensors: only 0.0% .*\(SD3\).*\(Flux\).*--force"
    ):
        plan(flux, sd3)
    assert len(merge(flux, sd3, force=True).tensors) == 3


@pytest.mark.parametrize(
    ("second", "options", "cause"),
    [
        ({"decoder.conv_in.weight": B}, {}, "nothing to blend .* it is a VAE"),
        ({"other": B}, {"mismatch": "zeros", "force": True}, "nothing to blend"),
        ({f"{UNET}w": B}, {"exclude": ["."]}, "nothing to blend .*exclude pattern"),
        ({f"{UNET}w": B[:2]}, {}, "another model family or size .*2x10, not 6x10"),
        ({"x.lora_A.weight": B, "x.lora_B.weight": B.T}, {}, "is a LoRA, but"),
    ],
)
def test_model_a_never_passes_as_a_merge(plan, second, options, cause):
    with pytest.raises(StudioError, match=cause):
        plan({f"{UNET}w": A}, second, **options)


FP8, BYTES = A.to(torch.float8_e4m3fn), torch.ones(4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [
        ({"a": FP8, "b": FP8, "c": BYTES.char()}, None),
        ({"l.weight": FP8, "l.scale_weight": torch.ones(())}, None),
        ({"scaled_fp8": FP8[:0]}, None),
        ({"l.comfy_quant": BYTES}, None),
        ({"l.qweight": BYTES.int(), "l.scales": A}, None),
        ({}, {"_quantization_metadata": "{}"}),
    ],
)
def test_quantised_models_are_refused(plan, save, tensors, metadata):
    with pytest.raises(StudioError, match=r"q.safetensors: is quantised"):
        plan({"w": A}, save({"w": B, **tensors}, "q.safetensors", metadata))


def test_stray_low_bit_tensors_are_kept_with_one_warning_an_input(merge):
    text = {f"{i}.comfy_attention.config": BYTES for i in range(3)}
    merged = merge(
        {"w": A, "a": FP8, "b": A, **text},
        {"w": B, "a": B, "b": FP8},
        save_dtype="fp16",
        override_dtype=True,
    )
    assert torch.equal(merged["a"].view(torch.uint8), FP8.view(torch.uint8))
    assert torch.equal(merged["b"], A)
    assert merged.warnings.count("low-bit") == 2


@pytest.mark.parametrize("layout", ["checkpoint_sd15_ldm", "checkpoint_sdxl_sgm"])
def test_a_real_layout_in_miniature(merge, layout):
    shapes = {
        name: (dtype, [min(n, 3) for n in shape])
        for name, (dtype, shape) in key_list(layout).items()
    }
    models = [
        {
            name: noise(*shape, seed=seed, dtype=torch.float16 if dtype == "F32" else torch.int64)
            for name, (dtype, shape) in shapes.items()
        }
        for seed in range(2)
    ]
    report = json.loads(merge(*models, mismatch="error").report.model_dump_json())
    copied = {tensor["reason"] for tensor in report["tensors"] if tensor["action"] != "blended"}
    assert len(report["tensors"]) == len(shapes)
    assert copied <= {"noise schedule", "sampling mode marker", "integer or boolean tensor"}
    assert (report["kind"], report["warnings"]) == ("checkpoint", [])
