"""Weights mean what they say: as one tends to 0, the result tends to that without its input."""

import numpy as np
import pytest
import torch

from engine.methods.cwb.settings import load_menu
from tests.loras import changes, lora, pair
from tests.support import assert_near, noise, relatives, settings_with

FAINT = 1e-7
KEY = "emb_params"
# Each is a way for a head count to decide something.
CUSTOM = [
    {"preserve_common_prefix": True, "global_scale": 2},
    {"similarity_threshold": 0.8, "consensus_type": "median_low", "rescale_norm": True},
]


def configurations(menu):
    named = [pytest.param(settings_with(name, menu), id=name) for name in load_menu(menu)]
    return named + [settings_with(menu=menu, **changed) for changed in CUSTOM]


def trials(counts=(2, 3, 5, 8)):
    """Seeded weights, some of them faint, and the input whose weight goes to 0."""
    for count in counts:
        random = np.random.default_rng(count)
        weights = random.choice([1, 0.7, 0.3, 0.04], count).tolist()
        for fading in {0, int(random.integers(1, count))}:
            yield random, weights, fading


def with_and_without(merge, inputs, weights, fading, **options):
    for weight in (FAINT, 0):
        yield merge(*inputs, weight=[*weights[:fading], weight, *weights[fading + 1 :]], **options)


def share_rows(tensors, fading):
    """All agree on row 0, and all but the fading one on row 1."""
    for i, tensor in enumerate(tensors):
        rows = 1 if i == fading else 2
        tensor[:rows] = noise(2, tensor.shape[1], seed=77)[:rows]


@pytest.mark.parametrize("config", configurations("dense"))
def test_dense_tensors(merge, config):
    for _, weights, fading in trials():
        matrices = relatives(len(weights), 12, 20, spread=1)
        matrices[fading] *= 5
        share_rows(matrices, fading)
        inputs = [
            {"x.weight": m, "x.bias": m[5], "lacked.weight": m[:2], "odd.weight": m[2:4]}
            for m in matrices
        ]
        odd = inputs[fading]
        odd["own.weight"], odd["odd.weight"] = odd.pop("lacked.weight"), odd["odd.weight"].T
        faint, without = with_and_without(merge, inputs, weights, fading, config=config)
        assert faint.tensors.keys() == without.tensors.keys()
        for name, expected in without.tensors.items():
            assert_near(faint[name], expected, 1e-3)


@pytest.mark.parametrize("config", configurations("embedding"))
def test_embeddings_of_any_lengths(merge, config):
    for random, weights, fading in trials():
        lengths = random.integers(4, 7, len(weights))
        lengths[fading] = 9
        tensors = [
            t[:rows] for t, rows in zip(relatives(len(weights), 9, 24), lengths, strict=True)
        ]
        share_rows(tensors, fading)
        inputs = [{KEY: tensor} for tensor in tensors]
        faint, without = with_and_without(merge, inputs, weights, fading, config=config)
        assert_near(faint[KEY], without[KEY], 1e-3)


@pytest.mark.parametrize(
    ("method", "config"),
    [
        (method, config)
        for method, menu in (("components", "lora"), ("delta", "delta"))
        for config in [
            *(settings_with(name, menu) for name in load_menu(menu)),
            *(settings_with(menu=menu, **changed) for changed in CUSTOM),
        ]
    ],
)
def test_loras_of_any_ranks(merge, method, config):
    for random, weights, fading in trials((2, 3, 8)):
        ranks = random.integers(3, 7, len(weights))
        ranks[fading] = random.choice([ranks.max(), 8])
        pairs = [pair(20, 24, int(rank), seed) for seed, rank in enumerate(ranks)]
        share_rows([down for down, _ in pairs], fading)
        share_rows([up.T for _, up in pairs], fading)
        inputs = [
            lora({"layer": factors, "own" if i == fading else "lacked": factors})
            for i, factors in enumerate(pairs)
        ]
        faint, without = (
            changes(merged.tensors)
            for merged in with_and_without(
                merge, inputs, weights, fading, method=method, config=config
            )
        )
        assert faint.pop("own").norm() < 1e-3 * faint["layer"].norm()
        assert faint.keys() == without.keys()
        for name, expected in without.items():
            assert_near(faint[name], expected, 1e-3)


@pytest.mark.parametrize("preset", load_menu("dense"))
@pytest.mark.parametrize("weight", [0.3, 0.01])
def test_two_biases_are_mixed_as_the_weights_say(merge, processor, preset, weight):
    a, b = relatives(2, 40)
    merged = merge(
        {"x.bias": a},
        {"x.bias": b},
        weight=[1 - weight, weight],
        preset=preset,
        processor=processor,
    )
    assert_near(merged["x.bias"], (1 - weight) * a + weight * b)


def test_a_median_follows_the_weights_and_still_resists_an_odd_input(merge, processor):
    inputs = [{"x.bias": torch.tensor([value])} for value in (1.0, 2.0, 100.0)]
    for weights, expected in (([1, 1, 1], 2), ([3, 3, 2], 1.875), ([98, 1, 1], 1.03)):
        merged = merge(*inputs, weight=weights, preset="robust_medn", processor=processor)
        assert merged["x.bias"].item() == pytest.approx(expected)


@pytest.mark.parametrize("preset", ["balanced_mean", "robust_medn"])
def test_a_faint_input_has_the_weight_that_it_was_given(merge, preset):
    inputs = [{"x.weight": tensor} for tensor in relatives(2, 30, 200, spread=0.05)]
    for weight in (0.001, 0.05, 0.09, 0.1):
        report = merge(*inputs, weight=[1 - weight, weight], preset=preset).report
        assert report.inputs[1].mean_weight == pytest.approx(weight, rel=0.01)


@pytest.mark.parametrize("preset", load_menu("dense"))
def test_nothing_jumps_where_an_input_becomes_faint(merge, preset):
    inputs = [{"x.weight": tensor} for tensor in relatives(3, 12, 20, spread=1)]
    above, below = (merge(*inputs, weight=[1, 1, w], preset=preset) for w in (0.1, 0.09999))
    assert_near(below["x.weight"], above["x.weight"], 1e-3)


@pytest.mark.parametrize("method", ["components", "delta", "spectral"])
@pytest.mark.parametrize("weights", [(FAINT, 1), (1, FAINT)])
def test_a_faint_loras_direct_changes_fade(merge, method, weights):
    inputs = [
        lora({"x": pair(seed=i)}) | {"norm.diff": noise(8, seed=i), f"own{i}.diff": noise(8, 6)}
        for i in range(2)
    ]
    merged, full = merge(*inputs, weight=weights, method=method), weights.index(1)
    assert_near(merged["norm.diff"], inputs[full]["norm.diff"], 1e-4)
    assert_near(merged[f"own{full}.diff"], noise(8, 6), 1e-4)
    assert merged[f"own{1 - full}.diff"].norm() < 1e-4


def test_a_faint_dora_does_not_displace_the_other_input(merge):
    dora, plain = lora({"x": pair()}) | {"x.dora_scale": noise(8, 1)}, lora({"x": pair(seed=1)})
    shared = lora({"y": pair()})
    merged = merge(dora | shared, plain | shared, weight=[FAINT, 1], method="components")
    torch.testing.assert_close(merged.tensors, plain | shared)


def test_markers_follow_the_input_that_counts_and_exclude_keeps_model_as(merge):
    a, b = ({"x.weight": t, "y.weight": t} for t in relatives(2, 4, 6))
    marker, options = {"v_pred": torch.zeros(0)}, {"weight": [0.01, 1], "exclude": ["^y"]}
    assert "v_pred" not in merge(a | marker, b, **options).tensors
    merged = merge(a, b | marker, **options)
    assert "v_pred" in merged.tensors
    assert torch.equal(merged["y.weight"], a["y.weight"])
