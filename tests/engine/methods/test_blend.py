"""The arithmetic, through real files, against golden numbers and a float64 reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import StudioError
from engine.methods.cwb.settings import Settings, load_menu
from tests import reference
from tests.support import assert_near, golden_cases, golden_tensors, noise, relatives, settings_with

PRESETS = list(load_menu("dense"))
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
SHAPES = st.lists(st.integers(1, 9), max_size=4) | st.tuples(st.integers(1, 5), st.integers(1, 300))


def files(tensors):
    return [{"layer.weight": tensor} for tensor in tensors]


def assert_like_reference(actual, tensors, chosen, priors=None, tolerance=2e-5):
    expected = reference.blend_tensor(tensors, chosen, priors)
    if actual.ndim >= 2:
        rows = torch.stack([tensor.double() for tensor in tensors]).flatten(2).transpose(0, 1)
        clear = [not reference.is_on_an_edge(group.numpy(), chosen) for group in rows]
        actual, expected = actual[clear], expected[clear]
    assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("case", golden_cases("dense"))
def test_golden(merge, processor, case):
    config, tensors = Settings(**case["settings"]), golden_tensors()
    merged = merge(
        *files(tensors[name] for name in case["inputs"]), config=config, processor=processor
    )
    assert_near(merged["layer.weight"], tensors[case["expected"]["out"]])
    if case["preset"] in PRESETS:
        consensus = config.consensus_type.removesuffix("_low")
        assert settings_with(case["preset"]) == config.model_copy(
            update={"consensus_type": consensus}
        )


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("count", range(2, 9))
@settings(max_examples=8)
@given(
    shape=SHAPES,
    seed=st.integers(0, 999),
    spread=st.sampled_from([0.1, 1, 10]),
    small=st.booleans(),
)
def test_presets_follow_the_reference(merge, processor, preset, count, shape, seed, spread, small):
    tensors = relatives(count, *shape, seed=seed, spread=spread)
    merged = merge(*files(tensors), preset=preset, processor=processor, tile_bytes=small and 256)
    assert_like_reference(merged["layer.weight"], tensors, settings_with(preset), tolerance=1e-4)


@settings(max_examples=80)
@given(
    priors=st.lists(st.floats(0.01, 10), min_size=2, max_size=6),
    shape=SHAPES,
    seed=st.integers(0, 999),
    config=st.builds(
        settings_with,
        consensus_type=st.sampled_from(["mean", "median", "median_low"]),
        similarity_threshold=st.sampled_from([-1, 0, 0.5, 0.93]),
        power_alpha=st.sampled_from([0, 0.3, 1, 2.5, 7]),
        diversity_beta=st.sampled_from([0, 0.5, 1.7, 4]),
        rescale_norm=st.booleans(),
        global_scale=st.sampled_from([-1, 0, 0.8, 1]),
        dynamic_similarity_contrast=st.booleans(),
        soft_comfort_bandpass=st.booleans(),
    ),
)
def test_custom_settings_and_priors_follow_the_reference(
    merge, processor, priors, shape, seed, config
):
    tensors = relatives(len(priors), *shape, seed=seed)
    merged = merge(*files(tensors), config=config, weight=priors, processor=processor)
    assert_like_reference(merged["layer.weight"], tensors, config, priors, tolerance=1e-4)


@pytest.mark.parametrize("preset", ["varied_mean_rn_softcb", "robust_medn"])
@pytest.mark.parametrize(
    ("dtypes", "saved"),
    [
        ((BF16, BF16), BF16),
        ((BF16, BF16, BF16), BF16),
        ((F16, F16, F16), F16),
        ((F16, BF16), F16),
        ((BF16, F16, F32), F32),
        ((F64, BF16), F64),
    ],
)
def test_any_mix_of_formats(merge, processor, preset, dtypes, saved):
    tensors = [
        t.to(dtype) for t, dtype in zip(relatives(len(dtypes), 7, 4133), dtypes, strict=False)
    ]
    result = merge(*files(tensors), preset=preset, processor=processor)["layer.weight"]
    expected = torch.from_numpy(reference.blend_tensor(tensors, settings_with(preset)))
    assert result.dtype == saved
    torch.testing.assert_close(
        result.double(), expected, rtol=max(torch.finfo(saved).eps * 0.51, 1e-5), atol=2e-6
    )


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_model_merged_with_itself_is_unchanged(merge, preset, dtype):
    tensor = noise(33, 77, dtype=dtype)
    assert torch.equal(merge(*files([tensor] * 3), preset=preset)["layer.weight"], tensor)


def test_the_median_of_two_is_their_midpoint(merge):
    merged = merge(
        *files([torch.tensor([1.0, 4.0]), torch.tensor([3.0, 0.0])]), preset="robust_medn"
    )
    assert merged["layer.weight"].tolist() == [2, 2]


@pytest.mark.parametrize("count", [2, 3])
def test_inputs_that_cancel_give_zero_and_not_amplified_rounding(merge, processor, count):
    tensor = noise(4, 50)
    tensors = [tensor, -tensor, torch.zeros(4, 50)][:count]
    merged = merge(*files(tensors), preset="varied_mean_rn_softcb", processor=processor)
    assert merged["layer.weight"].abs().max() < 1e-6
    assert merged.report.rows.zero_weight == 4


def test_inputs_that_nearly_cancel_keep_their_precision(merge):
    tensor, config = (
        noise(20, 500),
        settings_with(power_alpha=0, similarity_threshold=-1, rescale_norm=True),
    )
    tensors = [tensor, 1e-3 * noise(20, 500, seed=1) - tensor]
    assert_like_reference(
        merge(*files(tensors), config=config)["layer.weight"], tensors, config, tolerance=1e-3
    )


@pytest.mark.parametrize("tile_bytes", [None, 320, 64])
@pytest.mark.parametrize("shared", [0, 5, 12])
def test_common_prefix_is_copied_unscaled(merge, processor, tile_bytes, shared):
    tensors = relatives(3, 12, 40)
    for tensor in tensors[1:]:
        tensor[:shared], tensor[9] = tensors[0][:shared] * (1 + 1e-6), tensors[0][9]
    config = settings_with(preserve_common_prefix=True, global_scale=2)
    merged = merge(*files(tensors), config=config, processor=processor, tile_bytes=tile_bytes)
    assert torch.equal(merged["layer.weight"][:shared], tensors[0][:shared])
    assert_near(merged["layer.weight"], reference.blend_tensor(tensors, config))
    assert merged.report.rows.common_prefix == shared
    assert merged.report.blended_share == pytest.approx(1 - shared / 12)


@pytest.mark.parametrize("tile_bytes", [None, 64])
@pytest.mark.parametrize("preset", ["balanced_mean", "diverse_medn_rn_dsc_softcb"])
def test_rows_that_are_not_finite_come_from_the_other_inputs(merge, processor, preset, tile_bytes):
    a, b, c = relatives(3, 5, 40)
    a[0, 3], b[1, 39], a[2, 0], b[2, 1] = torch.nan, torch.inf, -torch.inf, torch.nan
    a[3, 7] = b[3, 8] = c[3, 9] = torch.nan
    merged = merge(*files([a, b, c]), preset=preset, processor=processor, tile_bytes=tile_bytes)
    result, chosen = merged["layer.weight"], settings_with(preset)
    for row, rest in {0: [b, c], 1: [a, c], 2: [c], 4: [a, b, c]}.items():
        assert_near(result[row], reference.blend_group([t[row].numpy() for t in rest], chosen))
    torch.testing.assert_close(result[3], a[3], equal_nan=True, rtol=0, atol=0)
    assert (merged.report.rows.not_finite, merged.report.rows.no_usable_input) == (7, 1)
    assert "in0.safetensors has NaN, infinity or values beyond 1e19 in 3 rows" in merged.warnings


@pytest.mark.parametrize("preset", ["balanced_mean", "robust_medn"])
def test_values_that_are_not_finite_are_left_out_one_by_one(merge, processor, preset):
    nan = torch.nan
    rows = [[nan, 1, nan], [2, 2, nan], [4, 3, nan]]
    merged = merge(*files(torch.tensor(rows, dtype=BF16)), preset=preset, processor=processor)
    np.testing.assert_array_equal(merged["layer.weight"].float(), [3, 2, nan])


def test_mismatch_error_stops_at_nan(merge):
    a, b = relatives(2, 3, 8)
    b[1, 1] = torch.nan
    with pytest.raises(StudioError, match=r"in1.safetensors: layer.weight holds NaN"):
        merge(*files([a, b]), mismatch="error")


@pytest.mark.parametrize("value", [7e4, 1e30])
@pytest.mark.parametrize("shape", [(3, 20), (20,)])
def test_overflow_in_the_saved_dtype_is_an_error(merge, processor, tmp_path, shape, value):
    with pytest.raises(StudioError, match=r"layer.weight: .* too large for F16"):
        merge(
            *files([torch.full(shape, value)] * 2),
            save_dtype="fp16",
            override_dtype=True,
            processor=processor,
        )
    assert not list(tmp_path.glob("out*"))


def test_the_report_gives_mean_weights_similarities_and_fallbacks(merge):
    tensors, chosen = relatives(3, 50, 30, spread=1), settings_with("selective_mean")
    groups = torch.stack(tensors, 1).double().numpy()
    inputs = merge(*files(tensors), preset="selective_mean", tile_bytes=1000).report.inputs
    weights = [reference.weights(group, chosen, np.ones(3)) for group in groups]
    similarities = [reference.similarities(group, chosen) for group in groups]
    assert_near([item.mean_weight for item in inputs], np.mean(weights, axis=0))
    assert_near([item.mean_similarity for item in inputs], np.mean(similarities, axis=0))
    rows = merge(*files(tensors), config=settings_with(similarity_threshold=1)).report.rows
    assert (rows.weighed, rows.all_rejected, rows.zero_weight) == (50, 50, 0)
