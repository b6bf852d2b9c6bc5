"""Small files of random numbers, with which anyone can try the app. They make no pictures."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from editanything.shapes import checkpoint_shapes
from engine.files.header import TensorSpec, lay_out
from engine.files.publish import write_file

Tensors = dict[str, NDArray[np.float64]]

_BLOCKS, _WIDTH, _RANK = 12, 96, 8
_LAYERS = [
    f"transformer_blocks.{block}.attn.to_{part}" for block in range(_BLOCKS) for part in "qkv"
]
_writing = threading.Lock()


def _relative(shapes: Mapping[str, tuple[int, ...]], seed: int) -> Tensors:
    """A common ancestor, from which each relative drifts further in later layers."""
    common, own = np.random.default_rng(0), np.random.default_rng(seed)
    drifts = np.linspace(0.1, 0.4 * seed, len(shapes))
    return {
        name: 0.05 * (common.standard_normal(shape) + drift * own.standard_normal(shape))
        for (name, shape), drift in zip(shapes.items(), drifts, strict=True)
    }


def _model(seed: int) -> Tensors:
    return _relative({f"{layer}.weight": (_WIDTH, _WIDTH) for layer in _LAYERS}, seed)


def _lora(seed: int) -> Tensors:
    factors = {"A": (_RANK, _WIDTH), "B": (_WIDTH, _RANK)}
    names = ((layer, factor) for layer in _LAYERS for factor in factors)
    return _relative({f"diffusion_model.{x}.lora_{f}.weight": factors[f] for x, f in names}, seed)


def _embedding() -> Tensors:
    """Runs of rows that resemble each other, as the patches of a picture do."""
    generator = np.random.default_rng(0)
    rows = np.repeat(generator.standard_normal((16, 768)), generator.integers(1, 8, 16), axis=0)
    return {"emb_params": 0.02 * (rows + 0.15 * generator.standard_normal(rows.shape))}


_MAKERS: dict[str, Callable[[], Tensors]] = {
    "synthetic_model_a.safetensors": partial(_model, 1),
    "synthetic_model_b.safetensors": partial(_model, 2),
    "synthetic_model_c.safetensors": partial(_model, 3),
    "synthetic_lora_a.safetensors": partial(_lora, 1),
    "synthetic_lora_b.safetensors": partial(_lora, 2),
    "synthetic_embedding.safetensors": _embedding,
    "synthetic_edit_anything.safetensors": lambda: _relative(
        checkpoint_shapes(32, 4, continuation=True), 1
    ),
}


def write_example(folder: Path, name: str) -> Path | None:
    """Make the example of this name in `folder`, unless it is there already."""
    if name not in _MAKERS:
        return None
    with _writing:
        if not (path := folder / name).exists():
            tensors = _MAKERS[name]()
            specs = (TensorSpec(key, "F16", values.shape) for key, values in tensors.items())
            head, _ = lay_out(specs, {"format": "pt", "description": "Synthetic: random numbers."})
            body = b"".join(values.astype("<f2").tobytes() for values in tensors.values())
            write_file(path, [head, body], overwrite=True)
    return path
