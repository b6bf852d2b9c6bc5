"""`slerp` and the methods on differences from a base, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import StudioError
from engine.execution import executor
from engine.numerics.selection import Threshold
from tests import reference
from tests.support import assert_near, noise, relatives, settings_with

SHAPES = {"w": (9, 40), "conv": (3, 4, 3, 3), "bias": (37,), "scalar": (), "wide": (2, 700)}
WITH_BASE = ["cwb", "add-difference", "ties", "dare", "dare-ties"]


def models(count, dtype=torch.float32, shapes=SHAPES):
    tensors = {name: relatives(count, *shape, dtype=dtype) for name, shape in shapes.items()}
    return [{name: group[i] for name, group in tensors.items()} for i in range(count)]


def differences(inputs, base, name):
    return torch.stack([model[name].double() - base[name].double() for model in inputs])


def by_input(weights, deltas):
    return torch.tensor(weights, dtype=torch.float64).reshape(-1, *[1] * (deltas.ndim - 1))


def elected(deltas, weights):
    """Each input's weight where it has the elected sign."""
    signs = torch.where((by_input(weights, deltas) * deltas).sum(0) >= 0, 1, -1)
    return by_input(weights, deltas) * (deltas.sign() == signs)


def ties(deltas, weights, density):
    trimmed = deltas.clone()
    for i, delta in enumerate(deltas):
        sizes = delta.abs().flatten().sort(descending=True).values
        trimmed[i] = delta * (delta.abs() >= sizes[max(int(density * len(sizes)), 1) - 1])
    votes = elected(trimmed, weights)
    return ((votes * trimmed).sum(0) / votes.sum(0)).nan_to_num()


@pytest.mark.parametrize("weights", [(1, 1), (0.7, 0.3)])
def test_slerp(merge, processor, weights):
    first, second = models(2)
    first["near"], second["near"] = relatives(2, 4, 50, spread=0.01)
    merged = merge(first, second, method="slerp", weight=weights, processor=processor)
    t = weights[1] / sum(weights)
    for name in first:
        a, b = first[name].double(), second[name].double()
        angle = torch.arccos(((a * b).sum() / a.norm() / b.norm()).clamp(-1, 1))
        expected = (((1 - t) * angle).sin() * a + (t * angle).sin() * b) / angle.sin()
        if angle.cos().abs() > 0.9995:
            expected = (1 - t) * a + t * b
        assert_near(merged[name], expected, 2e-6)


@pytest.mark.parametrize("weights", [(), (1, -0.5), (0.5,)])
def test_add_difference(merge, save, processor, weights):
    base, *inputs = models(1 + (len(weights) or 2))
    options = {"base": save(base), "weight": weights, "processor": processor}
    merged = merge(*inputs, method="add-difference", **options)
    for name in base:
        deltas = differences(inputs, base, name)
        expected = base[name] + (by_input(weights or (1, 1), deltas) * deltas).sum(0)
        assert_near(merged[name], expected, 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("weights", "density"), [((1, 1), 0.5), ((2, 1, 4), 0.2), ((0.3, 0.3), 1)])
def test_ties(merge, save, processor, dtype, weights, density):
    base, *inputs = models(1 + len(weights), dtype)
    options = {"base": save(base), "weight": weights, "density": density, "save_dtype": "fp32"}
    merged = merge(*inputs, method="ties", processor=processor, **options)
    for name in base:
        expected = base[name] + ties(differences(inputs, base, name), weights, density)
        assert_near(merged[name], expected, 2e-6)


@given(st.integers(0, 999), st.integers(1, 3000), st.floats(0.001, 1), st.sampled_from([0, 3, 50]))
def test_the_threshold_is_that_of_a_sort(seed, size, share, distinct):
    generator = np.random.default_rng(seed)
    values = (
        generator.integers(-distinct, distinct, size) if distinct else generator.normal(size=size)
    )
    pieces = np.array_split(np.append(values, [np.nan, -np.inf]).astype(np.float32), 3)
    threshold = Threshold(share)
    while threshold.value is None:
        for piece in pieces:
            threshold.look(piece)
        threshold.finish_pass()
    assert threshold.value == np.sort(np.abs(values).astype(np.float32))[-max(int(share * size), 1)]


def test_dare_drops_at_random_and_enlarges_the_rest(merge, save, processor):
    shapes = {"w": (300, 333), "v": (300, 333)}
    base, first, second = models(3, shapes=shapes)
    options = {"base": save(base), "density": 0.3, "processor": processor, "seed": 5}
    # With one input equal to the base, the result shows which of the other's differences were kept.
    alone = [merge(*pair, method="dare", **options) for pair in ((first, base), (base, second))]
    masks = {name: torch.stack([one[name] != base[name] for one in alone]) for name in shapes}
    kept = masks["w"].double()
    assert kept.mean() == pytest.approx(0.3, abs=0.005)
    other_seed = merge(first, base, method="dare", **options | {"seed": 6})["w"] != base["w"]
    others = (kept[1], masks["v"][0], other_seed, kept[0].roll(1, 0), kept[0].roll(1, 1))
    for other in others:
        assert (kept[0] * other).mean() == pytest.approx(0.09, abs=0.005)
    deltas = differences([first, second], base, "w") * kept / 0.3
    merged = merge(first, second, method="dare", **options)
    assert_near(merged["w"], base["w"] + deltas.mean(0), 2e-6)
    merged = merge(first, second, method="dare-ties", weight=(0.6, 0.3), **options)
    assert_near(merged["w"], base["w"] + (elected(deltas, (0.6, 0.3)) * deltas).sum(0), 2e-6)


@pytest.mark.parametrize("preset", ["balanced_mean", "diverse_medn_rn_dsc_softcb"])
def test_cwb_on_differences(merge, save, processor, preset):
    base, *inputs = models(4)
    merged = merge(*inputs, base=save(base), preset=preset, processor=processor)
    for name in base:
        blend = reference.blend_tensor(differences(inputs, base, name), settings_with(preset))
        assert_near(merged[name], base[name].numpy() + blend)


@pytest.mark.parametrize("method", ["slerp", *WITH_BASE])
def test_bytes_do_not_depend_on_tiles_or_threads(merge, save, monkeypatch, method):
    shapes = {"w": (90, 41), "bias": (3701,), "wide": (4, 9001)}
    base, *inputs = models(3, torch.bfloat16, shapes)
    options = {"method": method} | ({} if method == "slerp" else {"base": save(base)})
    usual = merge(*inputs, **options).tensors
    monkeypatch.setattr(executor, "count_cores", lambda: 3)
    small = merge(*inputs, tile_bytes=402, **options).tensors
    assert all(torch.equal(small[name], usual[name]) for name in shapes)


@pytest.mark.parametrize("method", WITH_BASE)
def test_rows_that_are_not_finite(merge, save, method):
    base, first, second = models(3, shapes={"w": (4, 6)})
    first["w"][1, 0], base["w"][2, 0] = torch.nan, torch.inf
    density = {} if method in {"cwb", "add-difference"} else {"density": 1}
    merged = merge(first, second, method=method, base=save(base), weight=(1, 1), **density)
    assert_near(merged["w"][1], second["w"][1])
    assert torch.equal(merged["w"][2], first["w"][2])
    assert merged["w"].isfinite().all()


def test_what_the_base_lacks_is_model_as_and_what_only_it_has_is_left_out(merge, save):
    base, first, second = models(3)
    base["extra"] = base.pop("bias")
    options = {"method": "ties", "base": save(base, "origin.safetensors")}
    merged = merge(first, second, **options)
    assert torch.equal(merged["bias"], first["bias"])
    assert merged.tensors.keys() == first.keys()
    assert merged.report.method_options == {"base": "origin.safetensors", "density": 0.5}
    with pytest.raises(StudioError, match="bias is missing from the base"):
        merge(first, second, mismatch="error", **options)
    with pytest.raises(StudioError, match="is an input"):
        merge(first, second, output=options["base"], overwrite=True, **options)


@pytest.mark.parametrize("channels", [8, 9])
def test_an_inpainting_model_keeps_its_extra_channels(merge, save, channels):
    name = "model.diffusion_model.input_blocks.0.0.weight"
    base, painter, tuned = models(
        3, shapes={name: (6, 4, 3, 3), "model.diffusion_model.net": (50, 50)}
    )
    painter[name] = noise(6, channels, 3, 3)
    merged = merge(painter, tuned, method="add-difference", base=save(base), tile_bytes=64)
    assert_near(merged[name][:, :4], painter[name][:, :4] + tuned[name] - base[name])
    assert torch.equal(merged[name][:, 4:], painter[name][:, 4:])
    mean = merge(painter, tuned, method="linear")[name]
    assert_near(mean[:, :4], (painter[name][:, :4] + tuned[name]) / 2)
    with pytest.raises(StudioError, match=r"inpainting or edit model.*Swap them"):
        merge(tuned, painter)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (2, {"method": "ties"}, "ties needs --base"),
        (3, {"method": "slerp"}, "give 2 inputs, not 3"),
        (2, {"density": 0.3}, "use --method ties or dare or dare-ties"),
        (2, {"weight": (1, -1)}, "under 0 is not for --method cwb; use --method add-difference"),
    ],
)
def test_refusals(merge, count, options, cause):
    with pytest.raises((StudioError, ValueError), match=cause):
        merge(*models(count), **options)
