"""Which parts of LoRAs `components` blends, copies and drops."""

import json
import tracemalloc
from dataclasses import replace
from functools import partial

import pytest
import torch

from engine.errors import StudioError
from engine.execution.devices import cpu_processor, torch_processor
from tests import reference
from tests.loras import KOHYA, change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise, settings_with

A, B, C = (pair(8, 8, rank, seed) for seed, rank in enumerate((1, 4, 2)))
DEFAULT = settings_with(menu="lora")
SHARED = lora({"diffusion_model.shared": A})


@pytest.fixture
def plan(plan):
    return partial(plan, method="components")


def blended(*pairs, chosen=DEFAULT):
    return change(*map(torch.from_numpy, reference.blend_pairs(pairs, chosen)))


def test_the_result_is_the_union_of_the_layers(merge):
    config = settings_with(menu="lora", global_scale=-1)
    merged = merge(
        lora({"all": A, "ab": A, "shape": A}),
        lora({"all": B, "ab": B, "b": B, "bc": B, "shape": B}),
        lora({"all": C, "bc": C, "shape": pair(8, 6)}),
        config=config,
    )
    expected = {
        "all": -blended(A, B, C),
        "bc": -blended(B, C),
        "ab": change(*A),
        "b": change(*B),
        "shape": change(*A),
    }
    torch.testing.assert_close(changes(merged.tensors), expected, rtol=1e-4, atol=1e-5)
    assert merged.reason("shape.lora_A.weight") == "copied: another shape in C"


def test_patterns_match_any_inputs_spelling_of_a_layer(merge):
    first = lora({f"lora_unet_blocks_0_self_attn_{part}": A for part in "qkv"}, KOHYA)
    second = lora({f"transformer.blocks.0.attn1.to_{part}": B for part in "qkv"})
    found = changes(
        merge(first, second, exclude=["*.to_k"], discard=["*_attn_v"], glob=True).tensors
    )
    expected = {"q": blended(A, B), "k": change(*A)}
    torch.testing.assert_close(
        {root[-1]: x for root, x in found.items()}, expected, rtol=1e-4, atol=1e-5
    )


def test_convolutions_are_compared_flattened(merge):
    def conv(factors, kernel):
        return factors[0].view(len(factors[0]), -1, kernel, kernel), factors[1][..., None, None]

    first, second = pair(8, 18, 2), pair(8, 18, 3, seed=1)
    merged = merge(
        lora({"k3": conv(first, 3), "k1": conv(A, 1), "clash": conv(first, 3)}),
        lora({"k3": conv(second, 3), "k1": B, "clash": conv(pair(8, 2), 1)}),
    )
    assert (merged["k3.lora_A.weight"].shape, merged["k1.lora_B.weight"].shape) == (
        (3, 2, 3, 3),
        (8, 4, 1, 1),
    )
    assert_near(changes(merged.tensors)["k3"], blended(first, second))
    assert_near(changes(merged.tensors)["k1"], blended(A, B))
    assert merged.reason("clash.lora_A.weight") == "copied: another shape in B"


@pytest.mark.parametrize("include", [False, True])
def test_direct_changes(merge, include):
    first, second = (
        lora({"x": factors})
        | {
            "x.diff_b": noise(8, seed=seed),
            norm: noise(8, seed=seed),
            "conv.diff": noise(4, 2, 3, seed=seed),
        }
        for seed, (factors, norm) in enumerate([(A, "n.w_norm"), (B, "n.diff")])
    )
    first, second = (
        {name: t.bfloat16() for name, t in tensors.items()} for tensors in (first, second)
    )
    merged = merge(first, second, include_1d_diffs=include, override_dtype=True)
    assert merged.tensors.keys() == first.keys()
    assert_near(
        merged["conv.diff"],
        reference.blend_tensor([first["conv.diff"], second["conv.diff"]], DEFAULT),
        4e-3,
    )
    for name in ("x.diff_b", "n.w_norm"):
        mean = (first[name].float() + second["x.diff_b"].float()) / 2
        torch.testing.assert_close(merged[name], mean if include else first[name], rtol=0, atol=0)
    assert merged["x.lora_A.weight"].dtype == torch.bfloat16


def test_a_peft_bias_is_scaled_and_fused_with_its_layer(merge, save):
    root, bias = "transformer.single_transformer_blocks.0.attn.to_k", noise(8)
    path = save(lora({root: C}) | {f"{root}.lora_B.bias": bias}, metadata={"lora_alpha": "6"})
    expected = torch.cat([torch.zeros(8), 3 * bias, torch.zeros(40)])
    assert_near(merge(path, path)["diffusion_model.single_blocks.0.linear1.diff_b"], expected)
    assert_near(merge(path, path, names="diffusers")[f"{root}.lora_B.bias"], 3 * bias)


ALPHA = {".alpha": torch.tensor(1e5)}
WHOLE = {
    "DoRA layer": lora({"": C}, KOHYA) | {".dora_scale": noise(8, 1)} | ALPHA,
    "Tucker layer": lora({"": C}, KOHYA) | {".lora_mid.weight": noise(2, 2, 3, 3)} | ALPHA,
    "LoHa layer": {f".hada_w{i}_{side}": noise(4, 1) for i in "12" for side in "ab"} | ALPHA,
    "LoKr layer": {".lokr_w1": noise(2, 2), ".lokr_w2": noise(2, 2)} | ALPHA,
    "replacement layer": {".set_weight": noise(8, 8)},
    "low-bit layer": lora({"": (C[0].to(torch.int8), C[1])}) | ALPHA,
    "incomplete pair": {".lora_A.weight": C[0]},
}


@pytest.mark.parametrize("kind", WHOLE)
def test_some_layers_are_kept_whole_from_their_earliest_source(merge, plan, kind):
    whole = {f"diffusion_model.x{suffix}": tensor for suffix, tensor in WHOLE[kind].items()}
    plain = lora({"diffusion_model.x": B})
    merged = merge(SHARED | whole, SHARED | plain)
    torch.testing.assert_close(merged.tensors, SHARED | whole)
    assert f"({kind})" in merged.warnings
    torch.testing.assert_close(merge(SHARED | plain, SHARED | whole).tensors, SHARED | plain)
    with pytest.raises(StudioError, match=f"nothing to blend: .*{kind}"):
        plan(whole, whole)
    with pytest.raises(StudioError, match="cannot be written under diffusers names"):
        plan(SHARED | whole, SHARED, names="diffusers", force=True)
    merged = merge(SHARED | whole, SHARED, names="diffusers", discard=[r"\.x"], force=True)
    assert len(merged.tensors) == 2


def test_a_whole_layer_gets_the_alpha_that_was_in_the_header(merge, save):
    dora = lora({"diffusion_model.x": C}) | {"diffusion_model.x.dora_scale": noise(8, 1)}
    assert (
        merge(SHARED, save(SHARED | dora, metadata={"alpha": "6"}))["diffusion_model.x.alpha"] == 6
    )


def test_unknown_tensors_come_from_their_earliest_source(merge):
    strays = {"bundle_emb.cat.emb_params": noise(2, 4), "vocoder.act.alpha": noise(5)}
    doubled = {name: 2 * tensor for name, tensor in strays.items()}
    merged = merge(SHARED, SHARED | strays, SHARED | doubled, force=True)
    torch.testing.assert_close(merged.tensors, SHARED | strays)
    assert "not part of a LoRA layer" in merged.warnings


@pytest.mark.parametrize(
    ("second", "options", "cause"),
    [
        (
            lora({"x": pair(8, 6)}),
            {},
            "in1.safetensors: .*x is 8x6, but in0.safetensors has it as 8x8",
        ),
        (lora({"y": B}), {}, "in1.safetensors: has nothing to blend"),
        (lora({"x": B}), {"exclude": ["x"]}, "nothing to blend"),
        (lora({"x": B}) | lora({"lora_unet_x": C}), {}, "describe the same layer"),
        (
            lora({"x": (B[0], C[1])}),
            {},
            "in1.safetensors: x.lora_A.weight is 4x8 .*_B.weight is 8x2",
        ),
        (lora({"x": pair(2, 2, 4097)}), {}, "rank 4,097, and the limit is 4,096"),
        (
            {f"b.0.processor.qkv_lora1.{side}.weight": A[0] for side in ("down", "up")},
            {},
            "no layers recognised.*XLabs",
        ),
        ({"x.weight": A[0]}, {}, "but in0.safetensors is a LoRA"),
        (lora({"x": B}), {"preset": "balanced_mean", "method": "components"}, "no lora preset"),
    ],
)
def test_refusals(plan, second, options, cause):
    with pytest.raises(StudioError, match=cause):
        plan(lora({"x": A}), second, **options)


def test_dtype_family_fields_and_record(merge, save):
    metadata = {
        "ss_base_model_version": "sdxl_base_v1-0",
        "ss_network_dim": "1",
        "sshs_model_hash": "0",
    }
    merged = merge(
        *(save(lora({"x": [f.bfloat16() for f in p]}), metadata=metadata) for p in (A, B, C))
    )
    written = metadata_of(merged.path)
    record = json.loads(written.pop("cwb.merge"))
    assert {tensor.dtype for tensor in merged.tensors.values()} == {torch.bfloat16}
    assert merged.path.stat().st_size == merged.report.output_bytes
    assert written == {"ss_base_model_version": "sdxl_base_v1-0", "format": "pt"}
    assert (record["operation"], record["options"]["names"]) == ("merge", "comfy")


def test_running_out_of_memory_retries_the_layer(merge):
    def gram(_):
        raise torch.OutOfMemoryError

    merged = merge(
        lora({"x": A}), lora({"x": B}), processor=replace(torch_processor("cpu"), gram=gram)
    )
    assert merged.report.run.retried_on_cpu == ["x"]
    assert_near(changes(merged.tensors)["x"], blended(A, B))


def test_no_layer_is_ever_expanded(merge, save):
    inputs = [
        save(lora({f"l.{i}": pair(2048, 2048, rank, i) for i in range(100)})) for rank in (2, 4)
    ]
    processor = replace(cpu_processor(), max_threads=2)
    merge(*inputs)  # loads the kernels
    tracemalloc.start()
    try:
        merge(*inputs, processor=processor)
        assert tracemalloc.get_traced_memory()[1] < 2048 * 2048
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", WHOLE)
def test_a_plain_layer_kept_for_another_inputs_sake_is_warned_of(merge, kind):
    whole = {f"diffusion_model.x{suffix}": tensor for suffix, tensor in WHOLE[kind].items()}
    plain = SHARED | lora({"diffusion_model.x": B})
    warnings = merge(plain, plain, SHARED | whole).warnings
    assert f"kept unblended, as another kind in C ({kind}): diffusion_model.x" in warnings
    assert "another kind" not in merge(plain, SHARED | whole, exclude=[r"\.x"]).warnings


@pytest.mark.parametrize(
    ("shapes", "alpha"),
    [
        ({"hada_w1_a": (8, 2), "hada_w1_b": (2, 8), "hada_w2_a": (8, 2), "hada_w2_b": (2, 8)}, 6),
        ({"lokr_w1_a": (4, 2), "lokr_w1_b": (2, 4), "lokr_w2": (3, 3)}, 6),
        ({"lokr_w1": (3, 3), "lokr_w2_a": (4, 2), "lokr_w2_b": (2, 4)}, 6),
        ({"lokr_w1": (3, 3), "lokr_w2": (4, 4)}, None),  # takes no alpha
    ],
)
@pytest.mark.parametrize("beside", [False, True])
def test_loha_and_lokr_layers_get_the_files_alpha(merge, save, shapes, alpha, beside):
    tensors = SHARED | {f"diffusion_model.x.{name}": noise(*size) for name, size in shapes.items()}
    path = save(tensors, "adapter_model.safetensors", None if beside else {"alpha": "6"})
    if beside:
        path.with_name("adapter_config.json").write_text('{"peft_type": "LOHA", "alpha": 6}')
    assert merge(SHARED, path).tensors.get("diffusion_model.x.alpha") == alpha


@pytest.mark.parametrize("before", [[], [SHARED]])
@pytest.mark.parametrize("order", [1, -1])
def test_a_pair_and_a_diff_for_one_layer_are_a_mismatch(merge, order, before):
    forms = [lora({"diffusion_model.x": B}), {"diffusion_model.x.diff": change(*C).float()}]
    inputs = [*before, *(SHARED | form for form in forms[::order])]
    merged = merge(*inputs)
    torch.testing.assert_close(merged.tensors, inputs[-2])
    assert "kept unblended" in merged.warnings
    assert "left out" in merged.warnings
    zeros = merge(*inputs, mismatch="zeros")
    assert (zeros.tensors.keys(), zeros.report.blended_share) == (inputs[-2].keys(), 1)
    with pytest.raises(StudioError, match=r"x is a (pair|direct change), but .* has it as a"):
        merge(*inputs, mismatch="error")
    assert merge(*inputs, mismatch="error", exclude=[r"\.x"]).tensors.keys() == inputs[-2].keys()


def test_a_fused_diff_gives_way_only_in_the_rows_that_have_a_pair(merge):
    qkv, dense = "diffusion_model.double_blocks.0.img_attn.qkv", noise(24, 8)
    first = SHARED | lora({"transformer.transformer_blocks.0.attn.to_q": B})
    merged = merge(first, SHARED | {f"{qkv}.diff": dense})
    total = changes(merged.tensors)[qkv] + merged[f"{qkv}.diff"]
    assert_near(total, torch.cat([change(*B), dense[8:]]))


def test_an_input_may_have_both_a_pair_and_a_diff(merge):
    both = lora({"x": B}) | {"x.diff": noise(8, 8)}
    torch.testing.assert_close(merge(both, both).tensors, both)


def test_a_pattern_for_one_part_spares_the_other_parts_that_are_kept_whole(merge):
    q, k = (f"transformer.transformer_blocks.0.attn.to_{part}" for part in "qk")
    plain = lora({"diffusion_model.double_blocks.0.img_attn.proj": A})
    dora = lora({q: B, k: C}) | {f"{root}.dora_scale": noise(8, 1) for root in (q, k)}
    merged = merge(plain | dora, plain, discard=["to_k"], names="comfy")
    assert merged.tensors.keys() == {name for name in plain | dora if "to_k" not in name}
