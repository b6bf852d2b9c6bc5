"""A weak change survives 16 bits, and a strong one gets no more noise than it must."""

import numpy as np
import pytest
import torch

from engine.numerics.rounding import keep_change
from tests.loras import change, lora, pair
from tests.support import noise

FORMATS = {"BF16": torch.bfloat16, "F16": torch.float16}


def baked(bake, dtype, size, **options):
    """The weights, the change that was asked for at `size` of theirs, and the result."""
    weights, (down, up) = 0.02 * noise(256, 2048, seed=9, dtype=dtype), pair(256, 2048, rank=16)
    up *= 0.02 * size / 4
    result = bake({"net.x.weight": weights}, lora({"net.x": (down, up)}), **options)
    return weights.double(), change(down, up), result["net.x.weight"].double()


def share_kept(weights, wanted, result):
    return float(((result - weights) * wanted).sum() / wanted.square().sum())


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 5e-4), (torch.float16, 6e-5)])
def test_a_weak_lora_is_kept_whole(bake, dtype, size):
    weights, wanted, result = baked(bake, dtype, size)
    assert share_kept(weights, wanted, (weights + wanted).to(dtype)) < 0.35
    assert share_kept(weights, wanted, result) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("dtype", FORMATS.values())
def test_a_strong_lora_is_rounded_to_the_nearest(bake, dtype):
    weights, wanted, result = baked(bake, dtype, 0.1)
    # The sum is taken in FP32, which may fall on the other side of a tie.
    assert (result != (weights + wanted).to(dtype)).double().mean() < 1e-3


def test_the_bytes_do_not_depend_on_the_tiles(bake, monkeypatch):
    inputs = {"x.weight": noise(64, 99, dtype=torch.bfloat16)}, {"x.diff": 1e-3 * noise(64, 99)}
    whole = bake(*inputs)["x.weight"]
    monkeypatch.setattr("engine.numerics.deltas._TILE_VALUES", 500)
    assert torch.equal(bake(*inputs)["x.weight"], whole)


def test_baking_a_weak_lora_again_adds_it_again(bake):
    weights, wanted = noise(256, 2048, dtype=torch.bfloat16), 5e-4 * noise(256, 2048, seed=1)
    once = bake({"x.weight": weights}, {"x.diff": wanted})
    twice = bake(once.path, {"x.diff": wanted})["x.weight"]
    assert share_kept(weights.double(), wanted, twice.double()) == pytest.approx(2, abs=0.04)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [1.0, -1.0, 0.75, 2.0**-20])
def test_a_value_goes_to_one_of_its_two_neighbours_in_proportion(name, value):
    start = torch.tensor(value, dtype=FORMATS[name])
    neighbour = float(torch.nextafter(start, start.new_tensor(torch.inf)))
    before = np.full((40_000, 1), value, np.float32)
    after = before + np.float32((neighbour - value) / 4)
    keep_change(before, after, 0, name)
    assert set(after.ravel().tolist()) == {value, neighbour}
    assert (after == neighbour).mean() == pytest.approx(0.25, abs=0.01)


def test_what_is_unchanged_or_not_finite_stays():
    before = np.array([[np.nan, np.inf, -np.inf, -0.0, 1e-38, 1]], np.float32)
    after = before.copy()
    after[0, -1] += 1e-4
    keep_change(before, after, 0, "BF16")
    assert after[0, :-1].tobytes() == before[0, :-1].tobytes()
