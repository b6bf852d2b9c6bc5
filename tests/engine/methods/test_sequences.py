"""Merging and coalescing rows, against golden numbers and the reference."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import StudioError
from engine.methods.cwb.settings import Settings, load_menu
from tests import reference
from tests.support import assert_near, golden_cases, golden_tensors, noise, settings_with

PRESETS = list(load_menu("embedding"))
KEY = "emb_params"
LAYOUTS = st.sampled_from([{KEY: 24}, {"clip_l": 17, "clip_g": 30}])


def clustered(layout, rows, seed):
    """Rows around a few centres, which all seeds share."""
    centres = torch.randint(4, (rows,), generator=torch.Generator().manual_seed(seed))
    return {
        key: noise(4, n, seed=n)[centres] + 0.4 * noise(rows, n, seed=100 + seed)
        for key, n in layout.items()
    }


@pytest.mark.parametrize("case", golden_cases("embedding"))
def test_golden_merges(merge, case):
    config, tensors = Settings(**case["settings"]), golden_tensors()
    merged = merge(*({KEY: tensors[name]} for name in case["inputs"]), config=config)
    assert_near(merged[KEY], tensors[case["expected"]["out"]])
    if case["preset"] in PRESETS:
        consensus = config.consensus_type.removesuffix("_low")
        assert settings_with(case["preset"], "embedding") == config.model_copy(
            update={"consensus_type": consensus}
        )


@pytest.mark.parametrize("case", golden_cases("coalesce"))
def test_golden_coalescing(coalesce, case):
    merged = coalesce(
        {KEY: golden_tensors()[case["inputs"][0]]},
        config=Settings(**case["settings"]),
        target=case["target_vector_count"],
        threshold=case["similarity_threshold"],
        window=case["position_window"],
    )
    [found] = merged.report.embeddings
    assert [list(join.rows) for join in found.joins] == case["pairs"]
    assert_near(merged[KEY], golden_tensors()[case["expected"]["out"]])
    assert sorted(n for row in found.rows for n in row.sources["A"]) == list(
        range(found.inputs[0].rows)
    )


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=12)
@given(
    layout=LAYOUTS,
    lengths=st.lists(st.integers(4, 12), min_size=2, max_size=8),
    seed=st.integers(0, 999),
)
def test_merges_follow_the_reference(merge, preset, layout, lengths, seed):
    inputs = [clustered(layout, rows, seed + i) for i, rows in enumerate(lengths)]
    merged = merge(*inputs, preset=preset, force=True)
    expected = reference.blend_embeddings(
        [list(x.values()) for x in inputs], settings_with(preset, "embedding")
    )
    for key, half in zip(layout, expected, strict=True):
        assert_near(merged[key], half, 1e-3)


@settings(max_examples=60)
@given(
    layout=LAYOUTS,
    rows=st.integers(1, 30),
    seed=st.integers(0, 999),
    preset=st.sampled_from(PRESETS[:5]),
    target=st.sampled_from([0, 5]),
    threshold=st.sampled_from([-1, 0.5, 0.9]),
    window=st.sampled_from([0.0613, 0.1037, 0.3111, 1]),
)
def test_coalescing_follows_the_reference(
    coalesce, layout, rows, seed, preset, target, threshold, window
):
    halves, config = (
        clustered(layout, rows, seed),
        settings_with(preset, "embedding", global_scale=0.5),
    )
    merged = coalesce(halves, config=config, target=target, threshold=threshold, window=window)
    expected, pairs = reference.coalesce(halves.values(), config, target, threshold, window)
    assert [join.rows for join in merged.report.embeddings[0].joins] == pairs
    for key, half in zip(layout, expected, strict=True):
        assert_near(merged[key], half, 1e-4)


def test_coalescing_several_merges_first_and_scales_once(coalesce):
    inputs = [clustered({KEY: 24}, rows, rows) for rows in (9, 14, 6)]
    plain = settings_with("balanced_sim_mean", "embedding")
    config = plain.model_copy(update={"global_scale": 2})
    merged = reference.blend_embeddings([[x[KEY]] for x in inputs], plain)
    [expected], _ = reference.coalesce(map(torch.from_numpy, merged), config, 4, 0, 1)
    assert_near(coalesce(*inputs, config=config, target=4, threshold=0, window=1)[KEY], expected)


def test_rows_that_repeat_in_one_half_only_are_not_joined(coalesce):
    halves = {"clip_l": noise(2, 30)[[0, 0, 1, 1]], "clip_g": noise(3, 40)[[0, 1, 2, 2]]}
    merged = coalesce(halves, window=1)
    assert [row.sources["A"] for row in merged.report.embeddings[0].rows] == [[0], [1], [2, 3]]
    torch.testing.assert_close(merged.tensors, {key: half[:3] for key, half in halves.items()})


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"threshold": 0.5}, "the window of 0.1 stopped it"),
        ({"window": 1}, "the threshold of 0.95 stopped it"),
        ({}, "both limits stopped it"),
    ],
)
def test_the_values_that_are_suggested_admit_the_best_pair(coalesce, limits, cause):
    rows = noise(8, 64)
    rows[5] += 1.5 * rows[0]
    warning = coalesce({KEY: rows}, **limits).warnings
    assert f"No rows were joined: {cause}: the best pair, rows 0 and 5" in warning
    advice = dict(re.findall(r"--(\w+) (\d\.\d+)", warning))
    assert coalesce({KEY: rows}, **limits | advice).report.embeddings[0].joins[0].rows == (0, 5)


def test_rows_that_are_not_finite_are_never_joined(coalesce):
    rows = noise(1, 20).repeat(5, 1)
    rows[2, 0] = torch.nan
    merged = coalesce({KEY: rows}, threshold=1, window=1)
    assert sorted(row.sources["A"] for row in merged.report.embeddings[0].rows) == [
        [0, 1, 3, 4],
        [2],
    ]
    assert merged[KEY].isnan().sum() == 1
    assert merged.report.blended_share == 0.5


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("keys", [[KEY], ["clip_l", "clip_g"]])
@pytest.mark.parametrize("damaged", [0, 1])
def test_a_row_that_is_not_finite_comes_from_the_other_input(merge, preset, keys, damaged):
    rows = noise(4, 64)
    inputs = [{key: rows.clone() for key in keys} for _ in range(2)]
    inputs[damaged][keys[-1]][2, 0] = torch.nan
    merged = merge(*inputs, preset=preset)
    torch.testing.assert_close(merged.tensors, dict.fromkeys(keys, rows))
    found = merged.report.embeddings[0].inputs
    assert (found[damaged].not_finite, found[0].unmatched, found[1].unmatched) == ([2], [], [])
    assert f"in{damaged}.safetensors has NaN" in merged.warnings
    with pytest.raises(StudioError, match="holds NaN"):
        merge(*inputs, preset=preset, mismatch="error")


@pytest.mark.parametrize("preset", PRESETS)
def test_an_input_with_no_finite_row_is_nothing_to_blend(plan, preset):
    with pytest.raises(StudioError, match=r"in1\.safetensors: there is nothing to blend.*NaN"):
        plan({KEY: noise(3, 8)}, {KEY: torch.full((3, 8), torch.inf)}, preset=preset)


@pytest.mark.parametrize("width", [64, 4096])
def test_repeated_rows_tie_and_the_first_are_joined(coalesce, width):
    rows = noise(8, width)
    merged = coalesce({KEY: rows.repeat_interleave(3, 0)}, target=16, threshold=1, window=1)
    assert_near(merged[KEY], torch.cat([rows[:4], rows[4:].repeat_interleave(3, 0)]))


def test_identical_rows_reach_an_alignment_threshold_of_one(merge):
    rows, config = noise(20, 768), settings_with(PRESETS[1], "embedding", alignment_threshold=1)
    assert merge({KEY: rows}, {KEY: rows.flip(0)}, config=config).report.blended_share == 1


def test_a_common_prefix_takes_two_inputs_and_may_be_joined(coalesce):
    rows = {KEY: noise(2, 64)[[0, 0, 0, 1]]}
    config = settings_with(menu="embedding", preserve_common_prefix=True, global_scale=2)
    assert_near(coalesce(rows, config=config, window=1)[KEY], 2 * noise(2, 64))
    assert coalesce(rows, rows, config=config, window=1).report.blended_share == 0.5


@pytest.mark.parametrize("alike", [True, False])
def test_limits_that_were_not_given_yield_to_the_target(coalesce, alike):
    rows = {KEY: noise(20, 64) + 10 * alike * noise(1, 64, seed=1)}
    merged = coalesce(rows, target=8)
    assert len(merged[KEY]) == 8
    assert ("rows were joined whose cosine is as low as" in merged.warnings) != alike
    assert len(coalesce(rows, target=8, window=0.1)[KEY]) == 10


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "limits", [{"window": 0.1}, {"threshold": 0.9}, {"window": 0.05, "threshold": 0.8}]
)
def test_the_values_that_are_suggested_reach_the_target(coalesce, limits, seed):
    rows = clustered({KEY: 24}, 20, seed)
    warning = coalesce(rows, target=3, **limits).warnings.partition("the target needs")[2]
    advice = dict(re.findall(r"--(\w+) (-?\d(?:\.\d+)?)", warning))
    assert advice
    assert len(coalesce(rows, target=3, **limits | advice)[KEY]) == 3


def test_a_merge_without_partners_says_what_would_admit_one(merge):
    first, second = torch.eye(8)[:2], torch.tensor([[0, 0.3, 0, 0, 0, 0, 0, 0.91**0.5]])
    with pytest.raises(
        StudioError, match=r"nothing to blend.*cosine is 0.3000.*--preset varied_sim_mean_rn_softcb"
    ):
        merge({KEY: first}, {KEY: second}, preset="balanced_sim_mean")
    merged = merge(
        {KEY: first}, {KEY: torch.cat([-first[:1], second])}, preset="varied_sim_mean_rn_softcb"
    )
    [found] = merged.report.embeddings
    assert [row.sources for row in found.rows] == [{"A": [0]}, {"A": [1], "B": [1]}]
    assert (found.inputs[1].unmatched, merged.report.blended_share) == ([0], 0.5)
    assert "1 row of in3.safetensors found no partner" in merged.warnings
