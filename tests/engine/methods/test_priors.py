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
        inputs = [{"layer.weight": matrix, "layer.bias": matrix[5]} for matrix in matrices]
        faint, without = with_and_without(merge, inputs, weights, fading, config=config)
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
        inputs = [lora({"layer": factors}) for factors in pairs]
        faint, without = (
            changes(merged.tensors)
            for merged in with_and_without(
                merge, inputs, weights, fading, method=method, config=config
            )
        )
        assert_near(faint["layer"], without["layer"], 1e-3)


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
