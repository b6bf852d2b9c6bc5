"""What the module makes of the reference's latent, (batch, channels, time, height, width)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, linear, silu

Weights = Mapping[str, Tensor]


def pool(latent: Tensor, width: int) -> Tensor:
    """The descriptor of this width: means, then 2x2 means if there is room, then maxima."""
    frame = latent.mean(2)
    means, maxima = frame.mean((2, 3)), frame.amax((2, 3))
    parts = {
        1: [means],
        2: [means, maxima],
        6: [means, adaptive_avg_pool2d(frame, 2).flatten(1), maxima],
    }
    return torch.cat(parts[width // frame.shape[1]], 1)


def _project(features: Tensor, weights: Weights) -> Tensor:
    if "fc1.weight" in weights:
        features = silu(linear(features, weights["fc1.weight"], weights["fc1.bias"]))
    return linear(features, weights["proj.weight"], weights["proj.bias"])


def adaln_bias(latent: Tensor, weights: Weights) -> Tensor:
    """`ref_adaln_proj`: (batch, 9 x the transformer's width)."""
    first = weights.get("fc1.weight", weights["proj.weight"])
    return _project(pool(latent, first.shape[1]), weights)


def visual_tokens(latent: Tensor, weights: Weights) -> Tensor:
    """`ref_visual_proj`: (batch, tokens, the transformer's width)."""
    frame, places = latent.mean(2), weights["pos_embed"]
    _, count, width = places.shape
    rows = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    cells = adaptive_avg_pool2d(frame, (rows, count // rows)).flatten(2).mT
    whole = torch.cat([frame.mean((2, 3)), frame.std((2, 3), correction=0)], 1)
    tokens = _project(torch.cat([cells, whole[:, None].expand(-1, count, -1)], 2), weights)
    return layer_norm(tokens, (width,), weights["norm.weight"], weights["norm.bias"], 1e-5) + places


def mark_reference(tokens: Tensor, span: slice, table: Tensor, strength: float) -> Tensor:
    """A copy with the role added. An older table has rows for target, reference and guide."""
    marked = tokens.clone()
    marked[:, span] += (strength * table[len(table) // 2]).to(tokens)
    return marked
