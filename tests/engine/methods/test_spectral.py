"""`spectral`, against its formula on whole matrices in float64, and against its promises."""

from itertools import product

import numpy as np
import pytest
import torch

from engine.errors import StudioError
from engine.methods.spectral_layer import mix_factors
from tests.loras import LYCORIS, change, changes, lora, pair
from tests.support import assert_near, noise

X, Y = "diffusion_model.x", "diffusion_model.y"


def strengths_in(result, deltas):
    columns = np.stack([np.ravel(delta) for delta in deltas], 1)
    sizes = np.linalg.norm(columns, axis=0).clip(1e-30)
    return np.linalg.lstsq(columns / sizes, np.ravel(result), rcond=1e-6)[0] / sizes


def nearest_within(result, deltas, least, most):
    """Tries each input free and at either bound."""
    found, options = strengths_in(result, deltas), []
    inside = np.tensordot(found, deltas, 1)
    for bounds in product(*zip(least, most, [np.nan] * len(deltas), strict=True)):
        free, chosen = np.isnan(bounds), np.nan_to_num(bounds)
        if free.any():
            chosen[free] = strengths_in(inside - np.tensordot(chosen, deltas, 1), deltas[free])
        if (least <= chosen).all() and (chosen <= most).all():
            options.append(np.tensordot(chosen - found, deltas, 1))
    return result + min(options, key=np.linalg.norm)


def reference(pairs, weights):
    deltas, weights = np.array([change(*p) for p in pairs]), np.divide(weights, max(weights))
    sizes = np.linalg.norm(deltas, axis=(1, 2))
    counts = weights * np.minimum(4 * sizes / max(weights * sizes), 1)
    ranks = [np.linalg.matrix_rank(delta, rtol=1e-5) for delta in deltas]
    svds = [
        (u[:, :rank], s[:rank], vt[:rank].T)
        for (u, s, vt), rank in zip(map(np.linalg.svd, deltas), ranks, strict=True)
    ]
    owner, sides = np.repeat(range(len(pairs)), ranks), []
    for side in (0, 2):
        vectors = np.hstack([svd[side] for svd in svds]) * np.sqrt(counts[owner])
        values, turn = np.linalg.eigh(vectors.T @ vectors + np.diag(1 - counts[owner]))
        sides.append(vectors @ (turn / np.sqrt(values.clip(0.5))) @ turn.T / np.sqrt(counts[owner]))

    def joined(spectra):
        return sides[0] * weights[owner] * np.concatenate(spectra) @ sides[1].T

    least, spectra = weights / max(counts.sum(), 1), [svd[1] for svd in svds]
    typical = np.linalg.norm(weights * sizes) / np.sqrt(max(weights @ counts, 1))
    typical = max(typical, np.linalg.norm(np.tensordot(least, deltas, 1)))
    scale = min(typical / np.linalg.norm(joined(spectra)), 1) ** 0.8
    wanted = sizes * np.clip(scale * typical / sizes, scale**1.5, scale**0.5)
    flattened = [
        np.minimum(s, size * s**scale**0.7 / np.linalg.norm(s**scale**0.7))
        for s, size in zip(spectra, wanted, strict=True)
    ]
    return nearest_within(joined(flattened), deltas, least, weights)


def factors_of(pairs, weights):
    down, up = (torch.cat([p[side] for p in pairs], side).numpy() for side in (0, 1))
    ranks, weights = [len(p[0]) for p in pairs], np.divide(weights, max(weights))
    return up @ mix_factors(up.T @ up, down @ down.T, ranks, weights)[0], down


def spectral(pairs, weights):
    return np.matmul(*factors_of(pairs, weights), dtype=np.float64)


def trained(seed, rank=4, size=1.0, shape=(48, 40)):
    """With components of falling size."""
    down, up = pair(*shape, rank, seed)
    return down, up * size * 0.6 ** torch.arange(rank)


def relative_of(first, kind, seed):
    (down, up), (other_down, other_up) = first, trained(seed, len(first[0]))
    step = 10 ** -(0.5 + seed % 5 / 2)
    return {
        "unrelated": (other_down, other_up),
        "snapshot": (down + step * other_down, up + step * other_up),
        "grown": (down + step * other_down, (1 + seed % 3) * up + step * other_up),
        "same start": (down, other_up),
        "overlapping": (down + other_down, up + other_up),
        "opposed": (down + step * other_down, -up),
        "padded": (other_down, other_up * (torch.arange(len(down)) < 2)),
        "repeated rows": (other_down[torch.arange(len(down)) // 2], other_up),
    }[kind]


KINDS = ["unrelated", "same start", "overlapping", "padded", "repeated rows"]
NEAR_COPIES = ["snapshot", "grown", "opposed"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("weights", "size"), [((1, 1), 1), ((7, 3), 2), ((1, 1, 1), 0.05), ((1, 2, 3, 2, 1), 9)]
)
def test_the_default_follows_the_formula(merge, kind, weights, size):
    first = trained(0)
    others = [relative_of(first, kind, seed) for seed in range(1, len(weights))]
    pairs = [(first[0], size * first[1]), *others]
    merged = merge(*(lora({X: p}) for p in pairs), weight=weights)
    expected = reference(pairs, weights)
    assert_near(changes(merged.tensors)[X], expected, 1e-3)
    result = torch.from_numpy(expected).flatten()
    cosines = [float(torch.cosine_similarity(change(*p).flatten(), result, 0)) for p in pairs]
    assert merged.report.method == "spectral"
    assert merged.report.lora.fidelity.cosines == pytest.approx(cosines, abs=1e-3)


@pytest.mark.parametrize("weights", [(1, 1), (7, 3), (1, 1, 1), (5, 1, 2, 1, 1)])
@pytest.mark.parametrize("kind", ["unrelated", "padded", "repeated rows", "wide", "steep"])
def test_copies_give_the_lora_back_however_they_are_factored(weights, kind):
    special = {"wide": pair(5, 7, 9), "steep": trained(0, 24)}
    down, up = special.get(kind) or relative_of(trained(0), kind, 1)
    turns = [torch.linalg.qr(noise(len(down), len(down), seed=i))[0] for i in range(len(weights))]
    copies = [(turn @ down * 10**i, up @ turn.T / 10**i) for i, turn in enumerate(turns)]
    assert_near(spectral(copies, weights), change(down, up))


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("kind", KINDS + NEAR_COPIES)
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_an_input_fades_with_its_weight(count, kind, size):
    pairs, weights = [trained(seed) for seed in range(count - 1)], [1, 0.5, 1, 0.7][: count - 1]
    down, up = relative_of(pairs[0], kind, 9)
    without = spectral(pairs, weights)
    for weight in (1e-5, 1e-7):
        found = spectral([(down, size * up), *pairs], [weight, *weights])
        assert_near(found, without, 1e-5 + 10 * weight * max(size, 1))


def assert_none_stronger(pairs, weights):
    deltas, result = [change(*p) for p in pairs], spectral(pairs, weights)
    rounding = 5e-5 * np.linalg.norm(result) / np.linalg.norm(deltas, axis=(1, 2))
    assert (abs(strengths_in(result, deltas)) <= 1.01 + rounding).all()


@pytest.mark.parametrize("kind", KINDS + NEAR_COPIES)
def test_neither_of_two_is_made_stronger(kind):
    for seed, size, weight in product(range(1, 6), [1e-3, 0.1, 1, 3, 100], [0.1, 1, 2]):
        down, up = relative_of(trained(0), kind, seed)
        assert_none_stronger([trained(0), (down, size * up)], [1, weight])


@pytest.mark.parametrize(
    ("kinds", "sizes"), [(KINDS, [1e-3, 0.1, 1, 100]), (["unrelated", "snapshot"], [0.5, 1, 2])]
)
def test_none_of_many_is_made_stronger(kinds, sizes):
    random = np.random.default_rng(0)
    for count in [3, 5] * 40:
        pairs = [trained(0)]
        for seed in random.choice(99, count - 1, replace=False).tolist():
            down, up = relative_of(pairs[0], random.choice(kinds), 1 + seed)
            pairs.append((down, float(random.choice(sizes)) * up))
        assert_none_stronger(pairs, random.choice([0.3, 1], count))


@pytest.mark.parametrize("step", [0.1, 0.01, 1e-3])
def test_snapshots_are_averaged(step):
    (down, up), (more_down, more_up) = trained(0), trained(1)
    pairs = [(down + i * step * more_down, up + i * step * more_up) for i in range(3)]
    mean = sum(change(*p) for p in pairs) / 3
    assert_near(spectral(pairs, [1, 1, 1]), mean, 0.5 * step)


@pytest.mark.parametrize("size", [0.3, 1, 3])
@pytest.mark.parametrize("rank", [None, 8])
def test_70_to_30_is_70_to_30(merge, size, rank):
    pairs = trained(0, shape=(200, 300)), trained(1, size=size, shape=(200, 300))
    merged = merge(*(lora({X: p}) for p in pairs), weight=[70, 30], rank=rank)
    found = strengths_in(changes(merged.tensors)[X], [change(*p) for p in pairs])
    assert found[0] / found.sum() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize(("weights", "share"), [((1, 1), 1), ((1, 3), 1), ((4, 1), 0.25)])
def test_a_layer_of_one_input_follows_its_weight(merge, weights, share):
    own, untrained = trained(2), trained(3, size=0)
    for extra in ({}, {Y: untrained}):
        merged = merge(lora({X: trained(0)} | extra), lora({X: trained(1), Y: own}), weight=weights)
        assert_near(changes(merged.tensors)[Y], share * change(*own))


def test_layers_of_zeros_stay_zero(merge):
    zeros = lora({X: trained(0, size=0), Y: (torch.zeros(2, 6), torch.zeros(8, 2))})
    assert not any(delta.any() for delta in changes(merge(zeros, zeros).tensors).values())


def test_strengths_are_signed_weights_that_also_scale(merge):
    first, (down, up) = trained(0), trained(1)
    merged = merge(lora({X: first}), lora({X: (down, up)}), method="spectral", strength=[0.5, -0.2])
    assert_near(changes(merged.tensors)[X], 0.5 * reference([first, (down, -up)], [5, 2]), 1e-3)


@pytest.mark.parametrize("rank", [None, 2])
def test_vectors_and_tables_are_averaged(merge, rank):
    shapes = {f"{X}.diff_b": (48,), f"{Y}.diff": (8,), "diffusion_model.z.diff": (1, 6, 8)}
    first, second = (
        lora({X: trained(seed)}) | {name: noise(*size, seed=seed) for name, size in shapes.items()}
        for seed in (0, 1)
    )
    merged = merge(first, second, weight=[3, 1], rank=rank)
    for name in shapes:
        assert_near(merged[name], 0.75 * first[name] + 0.25 * second[name])


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_layers_come_back(merge, kind):
    tensors, expanded = LYCORIS[kind](X)
    assert_near(changes(merge(tensors, tensors).tensors)[X], expanded.flatten(1), 1e-4)


@pytest.mark.parametrize("weight", [1, 1e-6])
def test_a_direct_change_is_averaged_with_the_merge_of_the_pairs(merge, weight):
    pairs, direct = [trained(0), trained(1)], noise(48, 40)
    merged = merge(*(lora({X: p}) for p in pairs), {f"{X}.diff": direct}, weight=[1, 1, weight])
    expected = (torch.from_numpy(reference(pairs, [1, 1])) + weight * direct) / (1 + weight)
    assert_near(merged[f"{X}.diff"], expected, 1e-3)
    deltas = [*(change(*p) for p in pairs), direct]
    cosines = [float(torch.cosine_similarity(d.flatten(), expected.flatten(), 0)) for d in deltas]
    assert merged.report.lora.fidelity.cosines == pytest.approx(cosines, abs=1e-3)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
def test_16_bits_hold_the_result_of_unevenly_scaled_factors(merge, dtype, error):
    (down, up), (other_down, other_up) = trained(0, size=1e-3), trained(1, size=1e-3)
    pairs = [
        (down.to(dtype), up.to(dtype)),
        ((other_down / 999).to(dtype), (other_up * 999).to(dtype)),
    ]
    merged = merge(*(lora({X: p}) for p in pairs))
    assert merged[f"{X}.lora_B.weight"].dtype == dtype
    assert_near(changes(merged.tensors)[X], reference(pairs, [1, 1]), error)


def test_a_change_too_large_to_measure_is_refused(merge):
    with pytest.raises(StudioError, match="lora_B"):
        merge(lora({X: trained(0)}), lora({X: trained(1, size=1e25)}))
