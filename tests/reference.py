"""Consensus-Weighted Blending in float64, one row at a time, sharing no code with the engine."""

import numpy as np


def cosine(x, y):
    return x @ y / (max(np.linalg.norm(x), 1e-8) * max(np.linalg.norm(y), 1e-8))


def consensus(vectors, kind):
    if kind == "median_low":
        return np.sort(vectors, axis=0)[(len(vectors) - 1) // 2]
    return np.mean(vectors, axis=0) if kind == "mean" else np.median(vectors, axis=0)


def similarities(vectors, settings):
    centre = consensus(vectors, settings.consensus_type)
    return np.array([cosine(vector, centre) for vector in vectors])


def weights(vectors, settings, priors):
    s = t = similarities(vectors, settings)
    if settings.dynamic_similarity_contrast and np.ptp(s) > 1e-6:
        t = 0.7 + 0.3 * (s - s.min()) / (np.ptp(s) + 1e-8)
    t = t.clip(0, 1)
    ceiling = 1.5 if settings.soft_comfort_bandpass else 1.001
    w = priors * t**settings.power_alpha * (ceiling - t) ** settings.diversity_beta
    w[s < settings.similarity_threshold] = 0
    return w / w.sum() if w.sum() > 0 else priors / priors.sum()


def blend_group(vectors, settings, priors=None):
    """Without the global scale."""
    vectors = np.asarray(vectors, np.float64)
    if len(vectors) == 1:
        return vectors[0]
    priors = np.ones(len(vectors)) if priors is None else np.asarray(priors, np.float64)
    mixed = weights(vectors, settings, priors) @ vectors
    if settings.rescale_norm and mixed.any():
        length = np.average(np.linalg.norm(vectors, axis=1), weights=priors)
        mixed *= length / np.linalg.norm(mixed)
    return mixed


def is_on_an_edge(vectors, settings):
    """Whether the rule jumps so near this group that float32 may land on the other side."""
    s = similarities(np.asarray(vectors, np.float64), settings)
    near_contrast = settings.dynamic_similarity_contrast and 0.3e-6 < np.ptp(s) < 3e-6
    return near_contrast or any(
        0 < abs(value - settings.similarity_threshold) < 1e-5 for value in s
    )


def common_prefix(matrices):
    rows = 0
    while all(
        rows < len(m) and np.allclose(matrices[0][rows], m[rows], rtol=1e-5, atol=1e-6)
        for m in matrices
    ):
        rows += 1
    return rows


def blend_tensor(tensors, settings, priors=None):
    stack = np.stack([tensor.double().numpy() for tensor in tensors])
    if stack.ndim < 3:
        if settings.consensus_type == "mean":
            return np.average(stack, axis=0, weights=priors) * settings.global_scale
        return consensus(stack, settings.consensus_type) * settings.global_scale
    rows = stack.reshape(*stack.shape[:2], -1)
    out = rows[0].copy()
    for row in range(common_prefix(rows) if settings.preserve_common_prefix else 0, len(out)):
        out[row] = blend_group(rows[:, row], settings, priors) * settings.global_scale
    return out.reshape(stack.shape[1:])
