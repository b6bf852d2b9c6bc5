"""`delta` and `stack`, against the expanded changes in float64."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from engine.errors import StudioError
from engine.methods.cwb.settings import load_menu
from engine.numerics.truncation import truncate_matrix, truncate_pair
from tests import reference
from tests.loras import KOHYA, LYCORIS, change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise, settings_with

X, QKV = "diffusion_model.x", "diffusion_model.double_blocks.0.img_attn.qkv"
A, B = pair(seed=0), pair(rank=3, seed=1)


def delta_of(deltas, strengths=None, settings=None):
    strengths = np.array(strengths or [1.0] * len(deltas))
    signed = [np.sign(s) * d for s, d in zip(strengths, deltas, strict=True)]
    settings = settings or settings_with(menu="delta")
    return reference.blend_tensor(signed, settings, abs(strengths)) * abs(strengths).max()


def best_error(matrix, rank):
    return float(torch.linalg.svdvals(matrix.double())[rank:].norm())


def assert_best(found, matrix, rank):
    error = float((found.double() - matrix).norm())
    assert error <= best_error(matrix, rank) * (1 + 1e-3) + 1e-4 * matrix.norm()


@pytest.mark.parametrize("preset", load_menu("delta"))
@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_delta_is_the_dense_blend_of_the_changes(merge, processor, preset, count):
    pairs = [pair(37, 21, 1 + i % 4, seed=i) for i in range(count)]
    strengths = [(1.0, -0.5, 2.0)[i % 3] for i in range(count)]
    inputs = (lora({X: factors}) for factors in pairs)
    merged = merge(*inputs, method="delta", preset=preset, strength=strengths, processor=processor)
    expected = delta_of([change(*p) for p in pairs], strengths, settings_with(preset, "delta"))
    assert_near(changes(merged.tensors)[X], expected, 1e-4)
    assert len(merged[f"{X}.lora_A.weight"]) == sum(len(down) for down, _ in pairs)
    found = torch.from_numpy(np.asarray(expected)).flatten()
    cosines = [float(torch.cosine_similarity(change(*p).flatten(), found, 0)) for p in pairs]
    assert merged.report.lora.fidelity.cosines == pytest.approx(cosines, abs=1e-4)


def test_changes_that_nearly_cancel_and_a_common_prefix(merge):
    near = A[0], A[1] + 0.01 * noise(8, 2, seed=9) * (torch.arange(8) > 2)[:, None]
    inputs, deltas = (lora({X: A}), lora({X: near})), [change(*A), change(*near)]
    config = settings_with(rescale_norm=True, power_alpha=0, similarity_threshold=-1)
    merged = merge(*inputs, method="delta", strength=[1, -1], config=config)
    assert_near(changes(merged.tensors)[X], delta_of(deltas, [1, -1], config), 1e-3)
    config = settings_with(preserve_common_prefix=True, global_scale=2)
    merged = merge(*inputs, method="delta", config=config)
    assert_near(changes(merged.tensors)[X], delta_of(deltas, settings=config))
    assert merged.report.rows.common_prefix == 3


@pytest.mark.parametrize("strengths", [(0.7, 0.4), (1, 0), (0, -1), (-1, 2)])
def test_a_stack_is_the_sum(merge, strengths):
    first = lora({X: A, "diffusion_model.y": B}) | {
        f"{X}.diff_b": noise(8),
        f"{X}.alpha": torch.tensor(4),
    }
    second = lora({"lora_unet_x": B}, KOHYA) | {"lora_unet_x.diff_b": noise(8, seed=1)}
    merged = merge(first, second, method="stack", strength=strengths)
    a, b = strengths
    found = {root[-1]: value for root, value in changes(merged.tensors).items()}
    assert_near(found["x"], 2 * a * change(*A) + b * change(*B))
    assert_near(found.get("y", torch.zeros(8, 6)), a * change(*B))
    [bias] = (value for name, value in merged.tensors.items() if name.endswith("diff_b"))
    assert_near(bias, a * noise(8) + b * noise(8, seed=1))
    record = json.loads(metadata_of(merged.path)["cwb.merge"])
    assert record["options"]["strength"] == list(strengths)


def test_there_are_no_cross_terms_and_components_offers_that(merge):
    axes = torch.eye(2)
    inputs = [lora({X: (axis[None], axis[:, None])}) for axis in axes]
    assert_near(changes(merge(*inputs, method="stack").tensors)[X], axes)
    assert changes(merge(*inputs, method="delta").tensors)[X][0, 1] == 0
    assert changes(merge(*inputs).tensors)[X][0, 1] == 0
    assert "--method" in merge(*inputs, method="components").warnings
    assert "--method" not in merge(inputs[0], inputs[0], method="components").warnings


@pytest.mark.parametrize("size", [1e-2, 1, 8])
def test_the_default_preset_of_delta_is_the_weighted_mean(merge, size):
    larger = B[0], size * B[1]
    merged = merge(lora({X: A}), lora({X: larger}), method="delta", weight=[7, 3])
    assert_near(changes(merged.tensors)[X], 0.7 * change(*A) + 0.3 * change(*larger))


def test_strengths_by_pattern(merge):
    unet, encoder = "lora_unet_x", "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    inputs = [lora({unet: p, f"{unet}2": p, encoder: p}, KOHYA) for p in (A, B)]
    rules = ["lora_te=0", "x2=5", r"x2\.lora = 0, -2", "(?=never)=3"]
    merged = merge(*inputs, method="stack", strength=[1, 0], strength_for=rules)
    found = changes(merged.tensors)
    assert found.keys() == {unet, f"{unet}2"}
    assert_near(found[unet], change(*A))
    assert_near(found[f"{unet}2"], -2 * change(*B))
    assert "'(?=never)' matches nothing" in merged.warnings


@pytest.mark.parametrize("method", ["delta", "stack"])
def test_a_pair_and_a_direct_change_of_one_layer(merge, method):
    first, second = lora({X: A}) | {f"{X}.diff": noise(8, 6)}, lora({X: B})
    deltas = [change(*A) + noise(8, 6), change(*B)]
    expected = torch.as_tensor(delta_of(deltas) if method == "delta" else sum(deltas))
    merged = merge(first, second, method=method)
    assert list(merged.tensors) == [f"{X}.diff"]
    assert_near(merged[f"{X}.diff"], expected)
    assert_best(changes(merge(first, second, method=method, rank=2).tensors)[X], expected, 2)


def test_another_shape_is_left_out_or_refused(merge):
    inputs = lora({"x": A, "y": A, "z": A}), lora({"x": pair(8, 7), "y": B, "z": B})
    with pytest.raises(StudioError, match=r"x is 8x7, but .* 8x6.*--force"):
        merge(*inputs)
    merged = merge(*inputs, method="stack", exclude=["^z"], strength=[2, 1], force=True)
    assert_near(changes(merged.tensors)["x"], 2 * change(*A))
    assert_near(changes(merged.tensors)["z"], change(*A))
    assert "without B, where it has another shape" in merged.warnings
    with pytest.raises(StudioError, match="is 8x7, but"):
        merge(*inputs, method="delta", mismatch="error")


@given(
    st.integers(0, 9999),
    st.sampled_from(["plain", "twice", "opposed", "zero", "uneven"]),
    st.integers(1, 9),
)
def test_a_cut_is_as_good_as_a_full_svd(seed, kind, rank):
    (down, up), other = (
        pair(5 + seed % 30, 3 + seed % 17, 5, seed),
        pair(5 + seed % 30, 3 + seed % 17, 5, seed + 1),
    )
    other = {
        "twice": (down, other[1]),
        "opposed": (down, 0.01 * other[1] - up),
        "zero": (0 * down, up * (seed % 2)),
        "uneven": (other[0] * 1e3, other[1] * 1e-4),
    }.get(kind, other)
    downs, ups = torch.cat([down, other[0]]), torch.cat([up, other[1]], 1)
    cut, whole = truncate_pair(ups.numpy(), downs.numpy(), rank), change(downs, ups)
    assert_best(torch.from_numpy(cut.up @ cut.down), whole, rank)
    assert cut.kept / cut.total == pytest.approx(
        1 - (best_error(whole, rank) / float(whole.norm())) ** 2, abs=1e-4
    )


def test_nothing_is_cut_to_nothing():
    zeros = np.zeros((4, 4), np.float32)
    for cut in (truncate_pair(zeros, zeros, 2), truncate_matrix(zeros, 2)):
        assert not (cut.up @ cut.down).any()


@pytest.mark.parametrize("decay", [0, 0.3, 1, 3])
@pytest.mark.parametrize("shape", [(300, 500), (500, 300), (40, 30)])
def test_so_is_that_of_a_whole_matrix(shape, decay):
    left, sizes, right = torch.linalg.svd(noise(*shape), full_matrices=False)
    matrix = left * (sizes * torch.arange(1, len(sizes) + 1) ** -float(decay)) @ right
    cut = truncate_matrix(matrix.numpy(), 16)
    assert_best(torch.from_numpy(cut.up @ cut.down), matrix.double(), 16)


def test_rank_limits_a_layer_that_is_fused_from_parts_and_keeps_the_dtype(merge):
    parts = {
        f"transformer.transformer_blocks.0.attn.to_{x}": pair(8, 8, 2, i)
        for i, x in enumerate("qkv")
    }
    inputs = [lora({QKV: pair(24, 8, 2, 7)}), lora(parts)]
    whole = change(*pair(24, 8, 2, 7)) + torch.cat([change(*p) for p in parts.values()])
    merged = merge(*inputs, method="stack", rank=3, names="comfy")
    assert_best(changes(merged.tensors)[QKV], whole, 3)
    assert merged.report.lora.cut.kept == pytest.approx(
        1 - (best_error(whole, 3) / float(whole.norm())) ** 2, abs=1e-4
    )
    assert "of the energy" in merged.markdown
    halves = [{name: value.bfloat16() for name, value in item.items()} for item in inputs]
    down = merge(*halves, method="delta", rank=3, names="comfy")[f"{QKV}.lora_A.weight"]
    assert (down.shape, down.dtype) == ((3, 8), torch.bfloat16)


@pytest.mark.parametrize("method", ["delta", "stack"])
@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_layers_are_expanded(merge, kind, method):
    tensors, expanded = LYCORIS[kind](X)
    plain = (
        noise(2, *expanded.shape[1:]),
        noise(len(expanded), 2, *[1] * (expanded.dim() - 2), seed=5),
    )
    deltas, strengths = [expanded.flatten(1), change(*plain)], [-1.5, 1]
    expected = delta_of(deltas, strengths) if method == "delta" else deltas[1] - 1.5 * deltas[0]
    merged = merge(tensors, lora({X: plain}), method=method, strength=strengths)
    assert_near(changes(merged.tensors)[X], expected, 1e-4)
    assert merged[f"{X}.lora_A.weight"].shape[1:] == expanded.shape[1:]


def test_a_flattened_convolution_gets_its_kernel_back(merge):
    root = "lora_unet_down_blocks_0_resnets_0_conv1"
    shapes = {"a": (4, 1), "b": (1, 18)}
    layer = {
        f"{root}.hada_w{n}_{x}": noise(*shape, seed=n)
        for n in (1, 2)
        for x, shape in shapes.items()
    }
    merged = merge(layer, layer, method="stack", names="kohya")
    assert merged[f"{root}.lora_down.weight"].shape == (2, 2, 3, 3)


def test_the_default_rank_of_a_large_lokr_is_reported(merge):
    layer = {f"{X}.lokr_w1": noise(4, 4), f"{X}.lokr_w2": noise(100, 100, seed=1)}
    merged = merge(layer, layer, method="stack")
    assert merged.report.lora.largest_rank == 256
    assert "A higher --rank keeps more" in merged.warnings


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({f"{X}.dora_scale": noise(8, 1)}, "is a DoRA layer.*consensus bake"),
        ({"y.oft_blocks": noise(2, 2, 2)}, r"y cannot be scaled or added up \(OFT layer"),
        ({"y.hada_w1_a": noise(2, 2)}, "a LoHa layer lacks a part"),
        ({f"{X}.lora_B.weight": A[1] * torch.nan}, "lora_B.weight holds NaN"),
    ],
)
def test_refusals(merge, extra, cause):
    with pytest.raises(StudioError, match=cause):
        merge(lora({X: B}), lora({X: A}) | extra, method="delta")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "components", "strength": [1, 1]},
        {"method": "components", "rank": 4},
        {"method": "stack", "weight": [1, 2]},
        {"method": "delta", "strength": [1]},
        {"method": "delta", "strength_for": ["x"]},
        {"method": "delta", "strength_for": ["x=1,2,3"]},
        {"method": "delta", "strength_for": ["x=nan"]},
    ],
)
def test_options_that_do_not_suit_the_method(plan, options):
    with pytest.raises(ValidationError):
        plan(lora({X: A}), lora({X: B}), **options)


@pytest.mark.parametrize("method", ["delta", "stack"])
@pytest.mark.parametrize("options", [{"discard": ["diff_b"]}, {"strength_for": ["diff_b=0"]}])
def test_a_pattern_for_biases_spares_the_weights(merge, method, options):
    inputs = [lora({X: A, "y": A}) | {f"{X}.diff_b": noise(8)}, lora({X: B, "y": B})]
    merged = merge(*inputs, method=method, **options)
    found = changes(merged.tensors)
    assert len(merged.tensors) == 4
    assert_near(*found.values())


@pytest.mark.parametrize("options", [{"discard": [r"\.diff$"]}, {"strength_for": [r"\.diff$=0"]}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_direct_change_that_takes_no_part_leaves_a_pair_as_it_is(merge, options, order):
    inputs = [{f"{X}.diff": noise(8, 6)}, lora({X: B})][::order]
    merged = merge(*inputs, method="stack", **options)
    assert len(merged.tensors) == 2
    assert_near(changes(merged.tensors)[X], change(*B))
    merged = merge(*inputs, method="stack", discard=["lora_[AB]"])
    assert_near(merged[f"{X}.diff"], noise(8, 6))


def test_any_inputs_name_reaches_all_of_a_layer(merge):
    first, second = lora({X: A}) | {f"{X}.diff_b": noise(8)}, lora({"lora_unet_x": B}, KOHYA)
    options = {"method": "stack", "strength_for": ["lora_unet=0.5,0"]}
    for other in (second, second | {"lora_unet_x.dora_scale": noise(8, 1)}):
        merged = merge(first, other, mismatch="error", **options)
        assert_near(changes(merged.tensors)[X], 0.5 * change(*A))
        assert_near(merged[f"{X}.diff_b"], 0.5 * noise(8))


@pytest.mark.parametrize("options", [{"discard": ["to_q"]}, {"strength_for": ["to_q=0"]}])
def test_a_pattern_for_one_part_spares_the_others(merge, options):
    options = options | {"names": "comfy"}
    q, k = (f"transformer.transformer_blocks.0.attn.to_{x}" for x in "qk")
    fused, part = pair(24, 8), pair(8, 8, seed=1)
    second = lora({q: part, k: part}) | {f"{q}.dora_scale": noise(8, 1)}
    expected = change(*fused) * (torch.arange(24) >= 8)[:, None]
    expected[8:16] += change(*part)
    merged = merge(lora({QKV: fused}), second, method="stack", **options)
    assert_near(changes(merged.tensors)[QKV], expected)
    alone = {name: tensor for name, tensor in second.items() if name.startswith(q)}
    assert not changes(merge(lora({QKV: fused}), alone, method="stack", **options).tensors)[QKV][
        :8
    ].any()
    with pytest.raises(StudioError, match="to_k is a DoRA layer"):
        merge(
            lora({QKV: fused}), second | {f"{k}.dora_scale": noise(8, 1)}, method="stack", **options
        )


def test_strength_0_everywhere_is_named(plan):
    with pytest.raises(StudioError, match="Every layer has strength 0"):
        plan(lora({X: A}), lora({X: B}), method="delta", strength_for=["x=0"])


def test_an_excluded_dora_layer_is_copied(merge):
    dora = lora({"y": A}) | {"y.dora_scale": noise(8, 1)}
    merged = merge(lora({"x": A}) | dora, lora({"x": B, "y": B}), method="stack", exclude=["^y"])
    torch.testing.assert_close({name: merged[name] for name in dora}, dora)


def test_delta_weighs_biases_too(merge):
    inputs = [lora({"x": A}) | {"x.diff_b": torch.full((8,), bias)} for bias in (1.0, 3.0)]
    assert_near(merge(*inputs, method="delta", weight=[1, 9])["x.diff_b"], torch.full((8,), 2.8))
