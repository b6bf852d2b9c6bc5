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


def slices(priors, floor):
    """Cut the priors horizontally. Those under the floor are drawn as wide as it, and shorter."""
    widths = np.maximum(priors, floor * priors.max())
    heights, below = (priors / widths).round(12), 0
    for height in np.unique(heights):
        inside = heights >= height
        yield inside, widths[inside], (height - below) * widths[inside].sum() / priors.sum()
        below = height


def blend_group(vectors, settings, priors=None):
    """Without the global scale."""
    vectors = np.asarray(vectors, np.float64)
    priors = np.ones(len(vectors)) if priors is None else np.asarray(priors, np.float64)
    return sum(
        area * blend_equals(vectors[inside], settings, widths)
        for inside, widths, area in slices(priors, 0.1)
    )


def blend_equals(vectors, settings, priors):
    """Of inputs that all count in the consensus."""
    if len(vectors) == 1:
        return vectors[0]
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
        priors = np.ones(len(stack)) if priors is None else np.array(priors)
        return settings.global_scale * sum(
            area * consensus(stack[inside], settings.consensus_type)
            for inside, _, area in slices(priors, 1)
        )
    rows = stack.reshape(*stack.shape[:2], -1)
    out = rows[0].copy()
    for row in range(common_prefix(rows) if settings.preserve_common_prefix else 0, len(out)):
        out[row] = blend_group(rows[:, row], settings, priors) * settings.global_scale
    return out.reshape(stack.shape[1:])


def greedy_pairs(cosines, settings):
    """Return {reference row: source row}."""
    rows, columns = cosines.shape
    if settings.alignment_method == "index":
        return {i: i for i in range(columns)}
    p = settings.position_weight
    gaps = np.linspace(0, 1, rows)[:, None] - np.linspace(0, 1, columns)
    width = max(1 - p, 1 / max(rows, columns, 1))
    scores = (1 - p) * cosines + p * np.exp(-0.5 * (gaps / width) ** 2)
    scores[cosines < settings.alignment_threshold] = -np.inf
    pairs = {}
    while scores.size and scores.max() > -np.inf:
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        pairs[row] = column
        scores[row] = scores[:, column] = -np.inf
    return pairs


def cosine_table(rows, columns):
    return np.array([[cosine(x, y) for y in columns] for x in rows]).reshape(
        len(rows), len(columns)
    )


def component_groups(pairs, settings):
    """For each output component, {input: (down row, up column)}."""
    factors = [(down.double().numpy(), up.double().numpy().T) for down, up in pairs]
    best = max(range(len(factors)), key=lambda i: len(factors[i][0]))
    groups = [{} for _ in factors[best][0]]
    for i, (down, up) in enumerate(factors):
        a, b = cosine_table(factors[best][0], down), cosine_table(factors[best][1], up)
        matches = {r: r for r in range(len(down))} if i == best else greedy_pairs(a * b, settings)
        for row, own in matches.items():
            flips = (
                settings.alignment_method == "similarity" and a[row, own] < 0 and b[row, own] < 0
            )
            groups[row][i] = (-down[own], -up[own]) if flips else (down[own], up[own])
    return groups


def blend_pairs(pairs, settings, priors=None):
    priors = np.ones(len(pairs)) if priors is None else np.array(priors)
    down, up = (
        np.array(
            [
                blend_group(
                    [vectors[factor] for vectors in group.values()], settings, priors[list(group)]
                )
                for group in component_groups(pairs, settings)
            ]
        )
        for factor in (0, 1)
    )
    return down, up.T * settings.global_scale


def mean_cosines(ours, theirs):
    return np.mean([cosine_table(a, b) for a, b in zip(ours, theirs, strict=True)], axis=0)


def blend_embeddings(inputs, settings):
    """Each input is a list of halves."""
    inputs = [[half.double().numpy() for half in halves] for halves in inputs]
    longest = max(inputs, key=lambda halves: len(halves[0]))
    groups = [[] for _ in longest[0]]
    for halves in inputs:
        own = dict(enumerate(range(len(groups))))
        pairs = own if halves is longest else greedy_pairs(mean_cosines(longest, halves), settings)
        for row, source in pairs.items():
            groups[row].append([half[source] for half in halves])
    return [
        np.array([blend_group([rows[half] for rows in group], settings) for group in groups])
        * settings.global_scale
        for half in range(len(longest))
    ]


def coalesce(halves, settings, target, threshold, window):
    """Recomputes every cosine after each join. Returns the halves and the joined pairs."""
    halves, pairs = [list(half.double().numpy()) for half in halves], []
    while (count := len(halves[0])) > max(target, 1):
        cosines = mean_cosines(halves, halves)
        near = [
            (i, j)
            for i in range(count)
            for j in range(i + 1, count)
            if j - i <= window * (count - 1)
        ]
        i, j = max(near, key=cosines.__getitem__, default=(0, 0))
        if i == j or cosines[i, j] < threshold:
            break
        for rows in halves:
            second, first = rows.pop(j), rows.pop(i)
            rows.insert((i + j) // 2, blend_group([first, second], settings))
        pairs.append((i, j))
    return [np.array(rows) * settings.global_scale for rows in halves], pairs
