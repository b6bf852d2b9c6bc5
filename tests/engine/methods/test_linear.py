"""The weighted mean, against float64."""

import numpy as np
import pytest
import torch

from engine.errors import StudioError
from tests.support import assert_near, noise, relatives


def mean_of(tensors, weights):
    return np.average([tensor.double().numpy() for tensor in tensors], axis=0, weights=weights)


@pytest.mark.parametrize("shape", [(), (37,), (9, 21), (3, 4, 3, 3), (2, 700)])
@pytest.mark.parametrize("weights", [(1, 1), (0.7, 0.3), (5, 1e-3, 2)])
def test_it_is_the_weighted_mean_whatever_the_tiles(merge, processor, shape, weights):
    tensors = relatives(len(weights), *shape)
    inputs = [{"w": tensor, "x": noise(2, 2)} for tensor in tensors]
    options = {"method": "linear", "weight": weights, "processor": processor}
    merged = merge(*inputs, **options)
    assert_near(merged["w"], mean_of(tensors, weights), 1e-6)
    assert torch.equal(merge(*inputs, tile_bytes=256, **options)["w"], merged["w"])


@pytest.mark.parametrize("tile_bytes", [None, 16])
def test_what_is_not_finite_is_made_of_the_other_inputs(merge, tile_bytes):
    matrices, biases = relatives(3, 4, 6), relatives(3, 5)
    expected, expected_bias = mean_of(matrices, (1, 2, 3)), mean_of(biases, (1, 2, 3))
    expected[1] = mean_of(matrices[1:], (2, 3))[1]
    expected_bias[4] = mean_of(biases[:2], (1, 2))[4]
    matrices[0][1, 2], biases[2][4] = torch.nan, torch.inf
    inputs = [{"w": matrix, "b": bias} for matrix, bias in zip(matrices, biases, strict=True)]
    merged = merge(*inputs, method="linear", weight=(1, 2, 3), tile_bytes=tile_bytes)
    assert_near(merged["w"], expected)
    assert_near(merged["b"], expected_bias)
    assert merged.report.rows.not_finite == 2
    with pytest.raises(StudioError, match="holds NaN or infinity"):
        merge(*inputs, method="linear", mismatch="error")


def test_an_overflow_is_an_error(merge):
    huge = {"w": torch.full((2, 2), 1e6)}
    with pytest.raises(StudioError, match="too large for F16"):
        merge(huge, huge, method="linear", save_dtype="fp16", override_dtype=True)


def test_its_report_gives_the_shares_by_block(merge):
    inputs = [{f"blocks.{i}.w": sign * noise(4, 6) for i in range(3)} for sign in (1, -1)]
    merged = merge(*inputs, method="linear", weight=(7, 3))
    assert "70.0% A, 30.0% B; 100.0% of its parameters averaged" in merged.markdown
    assert "| blocks.2 | 0.7000 | 0.3000 |" in merged.markdown


def test_it_takes_no_preset(merge):
    with pytest.raises(ValueError, match="--preset is not for --method linear; use --method cwb"):
        merge({"w": noise(2, 2)}, {"w": noise(2, 2)}, method="linear", preset="robust_medn")
