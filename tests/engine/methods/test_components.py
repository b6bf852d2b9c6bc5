"""The components method, its report and its sweep, against golden numbers and the reference."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import StudioError
from engine.methods.cwb.alignment import UNMATCHED, match_rows
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Settings, load_menu
from tests import reference
from tests.loras import AB, change, changes, lora, pair
from tests.support import assert_near, golden_cases, golden_tensors, settings_with

PRESETS = list(load_menu("lora"))
DOWN, UP = (f"layer{suffix}" for suffix in AB)


@pytest.fixture
def merge(merge):
    return partial(merge, method="components")


def files(pairs):
    return [lora({"layer": factors}) for factors in pairs]


@pytest.mark.parametrize("case", golden_cases("lora"))
def test_golden(merge, processor, case):
    config, tensors = Settings(**case["settings"]), golden_tensors()
    pairs = [(tensors[f"{name}.down"], tensors[f"{name}.up"]) for name in case["inputs"]]
    other = lora({"other": pair()})
    inputs = [file | other for file in files(pairs)] + [other] * case["zero_contributors"]
    merged = merge(*inputs, config=config, mismatch="zeros", processor=processor)
    assert_near(merged[DOWN], tensors[case["expected"]["down"]])
    assert_near(merged[UP], tensors[case["expected"]["up"]])
    if case["preset"] in PRESETS:
        consensus = config.consensus_type.removesuffix("_low")
        assert settings_with(case["preset"], "lora") == config.model_copy(
            update={"consensus_type": consensus}
        )


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=12)
@given(
    ranks=st.lists(st.integers(1, 9), min_size=2, max_size=8),
    shape=st.tuples(st.integers(11, 40), st.integers(11, 40)),
    seed=st.integers(0, 999),
    weighted=st.booleans(),
)
def test_presets_follow_the_reference(merge, preset, ranks, shape, seed, weighted):
    pairs = [pair(*shape, rank, seed + i) for i, rank in enumerate(ranks)]
    priors = [1 + i * weighted for i in range(len(ranks))]
    merged = merge(*files(pairs), preset=preset, weight=priors)
    down, up = reference.blend_pairs(pairs, settings_with(preset, "lora"), priors)
    assert_near(merged[DOWN], down, 1e-3)
    assert_near(merged[UP], up, 1e-3)


@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    seed=st.integers(0, 999),
    position=st.sampled_from([0, 0.05, 0.7]),
    threshold=st.sampled_from([-1, 0, 0.5]),
)
def test_matching_is_greedy_with_ties_to_the_lowest(shape, seed, position, threshold):
    cosines = np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)
    cosines = cosines if position else np.round(cosines * 2) / 2
    chosen = settings_with(menu="lora", position_weight=position, alignment_threshold=threshold)
    partners = enumerate(match_rows(cosines, chosen))
    expected = reference.greedy_pairs(cosines.astype(float), chosen)
    assert {row: column for row, column in partners if column != UNMATCHED} == expected


def test_shuffled_and_negated_components_are_the_same_lora(merge):
    down, up = pair(30, 40, 6)
    order, signs = torch.tensor([3, 0, 5, 1, 4, 2]), torch.tensor([1.0, -1, -1, 1, 1, -1])
    merged = merge(*files([(down, up), (down[order] * signs[:, None], up[:, order] * signs)]))
    assert_near(changes(merged.tensors)["layer"], change(down, up))
    assert merged.report.lora.fidelity.unexplained < 1e-5


def test_missing_ranks_are_not_zeros(merge):
    small, large = pair(400, 400, 128), pair(400, 400, 384, seed=1)
    merged = merge(*files([small, large]))
    [group] = merged.report.lora.groups
    assert (group.matrices, group.reference, group.structural_slots) == (["384x128"], "B", 256)
    assert (group.matches, group.source_components, group.reference_only) == (128, 128, 256)
    assert (merged[DOWN] == large[0]).all(dim=1).sum() == 256
    assert "| 384x128 | 256 | 0 |" in merged.markdown


def test_the_common_prefix_needs_both_factors(merge):
    first, second = pair(20, 20, 5), pair(20, 20, 4, seed=1)
    second[0][:3], second[1][:, :2] = first[0][:3], first[1][:, :2]
    config = settings_with(menu="lora", preserve_common_prefix=True, global_scale=2)
    merged = merge(*files([first, second]), config=config)
    down, up = reference.blend_pairs([(a[2:], b[:, 2:]) for a, b in (first, second)], config)
    assert_near(merged[DOWN], np.vstack([first[0][:2], down]))
    assert_near(merged[UP], np.hstack([first[1][:, :2], up]))
    assert merged.report.lora.groups[0].source_components == 2
    assert torch.equal(merge(*files([first, first]), config=config)[UP], first[1])


def test_a_component_that_is_not_finite_does_not_spread(merge):
    first, second = pair(20, 20, 4), pair(20, 20, 4, seed=1)
    second[0][1, 0] = torch.nan
    merged = merge(*files([first, second]), preset="direct_idx_medn_rn_softcb", sweep=True)
    assert torch.equal(merged[DOWN][1], first[0][1])
    assert merged[UP].isfinite().all()
    assert "in1.safetensors has NaN" in merged.warnings
    with pytest.raises(StudioError, match=f"in3.safetensors: {DOWN} holds NaN"):
        merge(*files([first, second]), preset="direct_idx_medn_rn_softcb", mismatch="error")


@pytest.mark.parametrize("mismatch", ["skip", "zeros"])
@pytest.mark.parametrize("count", [2, 3, 6])
def test_fidelity_equals_that_of_the_expanded_changes(merge, count, mismatch):
    roots = ["stage.0.x", "stage.0.y", "stage.1.x", "stage.1.y"]
    inputs = [
        lora({root: pair(20, 30, 2 + i, 10 * i + j) for j, root in enumerate(roots) if j != i + 1})
        for i in range(count)
    ]
    merged = merge(*inputs, mismatch=mismatch, config=settings_with(menu="lora", global_scale=0.7))
    report = merged.report.lora
    for found, chosen in (
        (report.fidelity, roots),
        (report.fidelity_by_block["stage_0"], roots[:2]),
    ):
        *sources, result = (
            np.concatenate([changes(t).get(root, torch.zeros(20, 30)).flatten() for root in chosen])
            for t in (*inputs, merged.tensors)
        )
        residual = np.linalg.lstsq(np.transpose(sources), result)[1][0]
        assert_near(found.cosines, [reference.cosine(source, result) for source in sources], 1e-4)
        assert found.unexplained == pytest.approx(residual / (result @ result), abs=1e-4)


def test_the_report_measures_matches_and_norm_ratios(merge):
    pairs, preset = [pair(20, 30, 6), pair(20, 30, 5, seed=1)], "conservative_sim_medn_rn_softcb"
    config = settings_with(preset, "lora", alignment_threshold=0.04, rescale_norm=False)
    merged = merge(*files(pairs), config=config)
    groups, [found] = reference.component_groups(pairs, config), merged.report.lora.groups
    (a, b), (c, d) = [(down.numpy(), up.numpy().T) for down, up in pairs]
    table = reference.cosine_table(a, c) * reference.cosine_table(b, d)
    matches = [table[cell] for cell in reference.greedy_pairs(table, config).items()]
    means = [
        np.mean([np.linalg.norm(x) * np.linalg.norm(y) for x, y in g.values()]) for g in groups
    ]
    ratios = (merged[DOWN].norm(dim=1) * merged[UP].norm(dim=0)).numpy() / means
    assert 0 < found.matches == len(matches) < 5
    for spread, values in ((found.candidate_similarity, table), (found.norm_ratio, ratios)):
        assert_near([value for _, value in spread], [values.min(), values.mean(), values.max()])
    assert_near(list(found.match_percentiles.values()), np.percentile(matches, [5, 50, 95]))
    assert merged.report.lora.lowest_coverage[0].value == len(matches) / 5
    assert merged.report.lora.largest_norm_changes[0].value == pytest.approx(ratios.min(), 1e-4)


@pytest.mark.parametrize("ranks", [(4, 4), (5, 3, 2)])
def test_the_sweep_follows_the_reference_and_changes_nothing(merge, ranks):
    pairs = [pair(12, 14, rank, seed) for seed, rank in enumerate(ranks)]
    chosen, merged = settings_with(menu="lora"), merge(*files(pairs), sweep=True)
    grid = SweepGrid(similarity_threshold=[0.75], power_alpha=[0.3])
    rows = merged.report.lora.sweep + merge(*files(pairs), sweep_grid=grid).report.lora.sweep
    groups = [
        np.array([vectors[factor] for vectors in group.values()])
        for group in reference.component_groups(pairs, chosen)
        for factor in (0, 1)
        if len(group) > 1
    ]
    assert len(rows) == 360 + 40
    assert torch.equal(merged[UP], merge(*files(pairs))[UP])
    for row in rows[::7]:
        tried = chosen.model_copy(update=row.settings)
        weights = [reference.weights(group, tried, np.ones(len(group))) for group in groups]
        accepted = [
            (reference.similarities(g, tried) >= tried.similarity_threshold).sum() for g in groups
        ]
        largest, effective = [w.max() for w in weights], [1 / (w @ w) for w in weights]
        assert (row.accepted, row.contributors) == (sum(accepted), sum(map(len, groups)))
        assert row.fallbacks == accepted.count(0)
        assert_near(
            [row.mean_largest_weight, row.max_largest_weight],
            [np.mean(largest), max(largest)],
            1e-4,
        )
        assert_near(
            [row.mean_effective, row.min_effective], [np.mean(effective), min(effective)], 1e-4
        )
