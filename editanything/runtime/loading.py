"""Loading the transformer one tensor at a time: read, add the LoRA, round, and place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from editanything.base_model import BaseModelFiles
from editanything.placement import Placement
from editanything.runtime.transformer import VideoTransformer
from engine.errors import StudioError
from engine.execution.devices import cpu_processor
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor
from engine.files.reader import Reader
from engine.lora.patches import Patch
from engine.numerics.deltas import Factored
from engine.operations.deltas import read_delta
from engine.progress import Progress, Watcher

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}

_FP8 = torch.float8_e4m3fn


class Fp8Linear(nn.Module):
    """Keeps its weight in FP8, scaled by row. Unscaled, most weights would be subnormal there."""

    weight: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        largest = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-20)
        # A power of two, so that widening rounds nothing.
        scale = (largest / torch.finfo(_FP8).max).log2().ceil().exp2()
        self.register_buffer("weight", (weight / scale).to(_FP8))
        self.register_buffer("scale", scale.to(dtype))
        self.bias: nn.Parameter | None = None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype).mul_(self.scale), self.bias)


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turn a library's failure to load a part of the model into a message."""
    try:
        yield
    except Exception as error:  # they raise every kind, the tokenizer's even the bare one
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise StudioError(
            f"{folder}: cannot be loaded ({cause}). Download it again, under its own file names."
        ) from error


def load_part(stock: Any, folder: Path, used: str = "", **options: object) -> Any:
    """The libraries make up what a file lacks. That is refused, for names that hold `used`."""
    with loading(folder):
        part, found = stock.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    missing = [name for name in found["missing_keys"] if used in name]
    if missing:
        raise StudioError(f"{folder}: has no {min(missing)}. Download the model again.")
    return part


def read_tensor(reader: Reader, stored: StoredTensor) -> Tensor:
    if stored.dtype not in DTYPES:
        raise StudioError(
            f"{stored.path}: {stored.name} is {stored.dtype}. Use the BF16 version of this file."
        )
    content = torch.empty(stored.size_bytes, dtype=torch.uint8)
    reader.read(stored.path, stored.offset, content.numpy())
    return content.view(DTYPES[stored.dtype]).view(stored.shape)


def read_finite(reader: Reader, stored: StoredTensor, device: str) -> Tensor:
    values = read_tensor(reader, stored).to(device, torch.float32)
    if not values.sum().isfinite():
        raise StudioError(
            f"{stored.path}: {stored.name} holds NaN or infinity. Download or save it again."
        )
    return values


def _fused(space: Workspace, weight: Tensor, patches: Sequence[Patch], strength: float) -> Tensor:
    """Add deltas in FP32, on the weight's device. After rounding to FP8 they would be lost."""
    for patch in patches:
        weight, delta = weight.float(), read_delta(patch, space, "patch", strength)
        if isinstance(delta, Factored):
            weight.addmm_(weight.new_tensor(delta.up), weight.new_tensor(delta.down))
        else:
            weight.add_(weight.new_tensor(delta.rows(slice(None))).view_as(weight))
    return weight


def _empty_transformer(base: BaseModelFiles) -> VideoTransformer:
    stock: Any = diffusers.LTX2VideoTransformer3DModel
    with loading(base.folder / "transformer"), torch.device("meta"):
        transformer = VideoTransformer(stock.from_config(base.config))
    for name, slot in transformer.state_dict().items():
        if name not in base.weights or base.weights[name].shape != slot.shape:
            raise StudioError(
                f"{base.model.path}: the transformer's {name} is missing, or does not fit its "
                "config.json. Download the model again."
            )
    return transformer


def load_transformer(
    base: BaseModelFiles,
    changes: Mapping[str, Sequence[Patch]],
    strength: float,
    placement: Placement,
    device: str,
    watch: Watcher,
) -> VideoTransformer:
    transformer, dtype = _empty_transformer(base), DTYPES[base.dtype_on(device)]
    waiting = tuple(f"transformer_blocks.{n}." for n in range(placement.offloaded_blocks))
    names = list(transformer.state_dict())
    done, total = 0, sum(base.weights[name].size_bytes for name in names)
    with closing(Workspace(Reader({}), [], cpu_processor())) as space:
        for name in names:
            weight = read_tensor(space.reader, base.weights[name]).to(device)
            weight = _fused(space, weight, changes.get(name, ()) if strength else (), strength)
            home = "cpu" if name.startswith(waiting) else device
            owner, _, leaf = name.rpartition(".")
            is_large = name.startswith("transformer_blocks.") and "gate_logits" not in name
            if placement.storage == "fp8" and is_large and leaf == "weight" and weight.ndim == 2:
                transformer.set_submodule(owner, Fp8Linear(weight, dtype).to(home))
            else:
                value = nn.Parameter(weight.to(home, dtype), requires_grad=False)
                setattr(transformer.get_submodule(owner), leaf, value)
            done += base.weights[name].size_bytes
            watch(Progress("Loading the model", done, total))
    transformer.offloaded = placement.offloaded_blocks
    return transformer.eval()


def move_blocks(transformer: VideoTransformer, offloaded: int, device: str) -> None:
    for number, block in enumerate(transformer.transformer_blocks):
        block.to("cpu" if number < offloaded else device)
    transformer.offloaded = offloaded
