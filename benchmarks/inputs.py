"""Synthetic models: seeded noise around a shared base, as fine-tunes of one model are."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.files.header import TensorSpec, lay_out

Shapes = dict[str, tuple[int, ...]]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_POOL_VALUES = (1 << 24) + 1  # odd, so that rows differ wherever the pool repeats


def transformer(blocks: int, width: int = 2048) -> Shapes:
    """Twenty blocks of the default width take 2.0 GB in 16 bits."""
    layers = {f"attn.to_{part}": (width, width) for part in ("q", "k", "v", "out")}
    layers |= {"ff.up": (4 * width, width), "ff.down": (width, 4 * width)}
    shapes: Shapes = {}
    for block in range(blocks):
        for layer, shape in layers.items():
            shapes[f"blocks.{block}.{layer}.weight"] = shape
            shapes[f"blocks.{block}.{layer}.bias"] = shape[:1]
    return shapes


def _unet(**configuration: Any) -> Shapes:
    import diffusers

    with torch.device("meta"):
        unet: Any = diffusers.UNet2DConditionModel(**configuration)  # type: ignore[no-untyped-call]
    return {name: tuple(tensor.shape) for name, tensor in unet.state_dict().items()}


def sd15_unet() -> Shapes:
    """686 tensors, with two thirds of the parameters in convolutions."""
    return _unet(cross_attention_dim=768)


def sdxl_unet() -> Shapes:
    """SDXL's UNet: 1,680 tensors, many of them small or with short rows."""
    return _unet(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def read_layout(path: Path) -> Shapes:
    """Read JSON that maps each tensor's name to [dtype, shape]."""
    return {name: tuple(shape) for name, (_, shape) in json.loads(path.read_bytes()).items()}


def write_model(path: Path, shapes: Shapes, dtype: str, *, seed: int, spread: float = 0.1) -> Path:
    """`spread` is the size of this model's own noise beside that of the base."""
    tensors = [TensorSpec(name, dtype, shape) for name, shape in shapes.items()]
    remaining = sum(tensor.size for tensor in tensors)
    base, noise = (
        np.random.default_rng(key).standard_normal(min(_POOL_VALUES, remaining), np.float32)
        for key in (0, 1 + seed)
    )
    pool = torch.from_numpy(0.02 * (base + spread * noise)).to(_DTYPES[dtype])
    with path.open("wb") as file:
        file.write(lay_out(tensors, {"format": "pt"})[0])
        while remaining > 0:
            file.write(pool[:remaining].view(torch.uint8).numpy().data)
            remaining -= len(pool)
    return path
