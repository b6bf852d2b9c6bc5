"""Reports tell each input's real share, and an input that would mostly be left out is refused."""

import numpy as np
import pytest
import torch

from engine.errors import StudioError
from engine.operations.merge.document import describe_merge
from tests.loras import changes, lora, pair
from tests.support import assert_near, noise, relatives

KEY = "emb_params"


def shares(merged):
    return [item.share for item in merged.report.inputs]


def test_a_longer_row_has_the_larger_share_and_the_lean_is_told(merge):
    merged = merge({KEY: 2 * torch.eye(8)[:1]}, {KEY: torch.eye(8)[1:2]})
    assert_near(shares(merged), merged[KEY][0, :2] / merged[KEY].sum())
    assert ": 85.0% A, 15.0% B; " in describe_merge(merged.report).headline
    assert "weights of 50/50 came out as 74/26" in merged.markdown


def test_rows_that_one_input_has_are_all_its_own(merge):
    rows = noise(4, 16)
    assert_near(shares(merge({KEY: rows[:1]}, {KEY: rows})), [1 / 8, 7 / 8])


def test_shares_follow_the_rows_through_their_joins(coalesce):
    units = torch.eye(8)
    merged = coalesce({KEY: units[:4]}, {KEY: 3 * units[4:6]}, target=2)
    parts = merged[KEY][:, :4], merged[KEY][:, 4:]
    lengths = torch.stack([part.sum(dim=1) for part in parts], 1)
    assert_near(shares(merged), (lengths / lengths.sum(dim=1, keepdim=True)).mean(dim=0))


def test_dense_shares_count_copies_by_their_parameters(merge):
    a, b = ({f"net.{n}.weight": t for n in range(3)} for t in relatives(2, 10, 500, spread=0.01))
    merged = merge(a | {"net.3.weight": noise(10, 500)}, b, weight=[0.6, 0.4])
    assert_near(shares(merged), [0.7, 0.3], 1e-3)
    assert "came out as" not in merged.markdown
    [by_block, *_] = describe_merge(merged.report).details
    assert by_block.charts[0].series["B"][0] == pytest.approx((0, 0.4), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "components", "weight": [1, 0.05]},
        {"method": "delta", "strength": [1, -0.5]},
        {"method": "stack", "strength": [0.8, -0.5]},
    ],
)
def test_a_loras_strengths_are_those_of_least_squares_on_the_written_file(merge, options):
    inputs = [
        lora({root: pair(20, 30, 2 + 3 * i, 10 * i + j) for j, root in enumerate(("x", "y", own))})
        for i, own in enumerate("ab")
    ]
    merged = merge(*inputs, **options)
    *sources, result = (
        np.concatenate([changes(t).get(root, torch.zeros(20, 30)).flatten() for root in "xyab"])
        for t in (*inputs, merged.tensors)
    )
    strengths = np.linalg.lstsq(np.transpose(sources), result)[0]
    sizes = np.abs(strengths) * np.linalg.norm(sources, axis=1)
    assert_near(merged.report.lora.fidelity.strengths, strengths, 1e-3)
    assert_near(shares(merged), sizes / sizes.sum(), 1e-3)
    assert "Real strength" in merged.markdown


@pytest.mark.parametrize("first", [0, 1])
def test_components_refuses_layers_that_are_mostly_copied_whole(merge, first):
    plain, dora = (lora({f"x{n}": pair(seed=i) for n in range(9)}) for i in range(2))
    dora |= {f"x{n}.dora_scale": noise(8, 1) for n in range(8)}
    inputs = (plain, dora) if first else (dora, plain)
    with pytest.raises(
        StudioError, match=r"in1\.safetensors: 8 of its 9 layers would take no part"
    ):
        merge(*inputs, method="components")
    for asked in ({"force": True}, {"exclude": ["x[0-7]"]}, {"discard": ["x[0-7]"]}):
        assert merge(*inputs, method="components", **asked).report.blended_share > 0


@pytest.mark.parametrize("as_lora", [True, False])
def test_a_third_input_that_lacks_most_layers_does_not_silence_the_second(merge, as_lora):
    def file(layers, seed):
        if as_lora:
            return lora({f"x{n}": pair(seed=seed) for n in range(layers)})
        return {f"x{n}.weight": noise(4, 6, seed=seed) for n in range(layers)}

    inputs, options = (file(4, 0), file(4, 1), file(1, 2)), {"method": "cwb"}
    with pytest.raises(StudioError, match=r"in1\.safetensors: .* take no part \(missing from C\)"):
        merge(*inputs, **options)
    assert shares(merge(*inputs, force=True, **options))[0] > 0.7


@pytest.mark.parametrize("coalescing", [True, False])
@pytest.mark.parametrize("alike", [0, 1])
def test_unrelated_embeddings_keep_their_rows_or_are_refused(merge, coalescing, alike):
    x, y = noise(8, 768), noise(8, 768, seed=1)
    y[:alike] = x[:alike]
    inputs, options = ({KEY: x}, {KEY: y}), {"coalescing": coalescing}
    merged = merge(*inputs, **options)
    assert merged.report.embeddings[0].inputs[1].unmatched == []
    assert_near(shares(merged), [0.5, 0.5], 0.05)
    cause = "7 of its 8 rows would take no part" if alike else "no row found a partner"
    with pytest.raises(StudioError, match=f"{cause}.*--preset balanced_idx_mean"):
        merge(*inputs, preset="balanced_sim_mean", **options)
