"""Every operation on inputs of many sizes and layouts."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.embedding import write_image_rows
from benchmarks.inputs import Shapes, sd15_unet, transformer, write_model
from benchmarks.lora import UNRELATED, factors, ltx2
from editanything.shapes import checkpoint_shapes

Writer = Callable[[Path, bool], list[str]]  # given a folder, and whether to write a tiny stand-in


@dataclass(frozen=True)
class Case:
    """`floor` is the contender that does only the work which nothing can avoid."""

    label: str
    write: Writer
    operation: str = "merge"
    floor: str = "bare"
    options: dict[str, Any] = field(default_factory=dict)
    last_is_base: bool = False

    def apart(self, files: list[str]) -> tuple[list[str], dict[str, Any]]:
        """The inputs and the options, with any base among the options."""
        if self.last_is_base:
            return files[:-1], self.options | {"base": files[-1]}
        return files, self.options


def _files(
    shapes: Shapes, dtypes: list[str], small: Shapes | None = None, spread: float = 0.1
) -> Writer:
    def write(folder: Path, tiny: bool) -> list[str]:
        layout = (small or transformer(1, 64)) if tiny else shapes
        return [
            str(write_model(folder / f"{i}.safetensors", layout, dtype, seed=i, spread=spread))
            for i, dtype in enumerate(dtypes)
        ]

    return write


def _sharded(folder: Path, tiny: bool) -> list[str]:
    items = list((transformer(1, 64) if tiny else transformer(10)).items())
    for seed in range(2):
        (folder / str(seed)).mkdir()
        places: dict[str, str] = {}
        for shard in range(4):
            name, own = f"model-{shard + 1:05}-of-00004.safetensors", dict(items[shard::4])
            write_model(folder / str(seed) / name, own, "BF16", seed=seed)
            places |= dict.fromkeys(own, name)
        index = folder / str(seed) / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": places}))
    return [str(folder / str(seed)) for seed in range(2)]


def _model_and_lora(blocks: int, width: int, folder: Path, tiny: bool) -> list[str]:
    model = transformer(1, 64) if tiny else transformer(blocks, width)
    layers = {name.removesuffix(".weight"): s for name, s in model.items() if len(s) == 2}
    files = {"model": model, "lora": factors("diffusion_model.", layers, 16)}
    return [
        str(write_model(folder / f"{n}.safetensors", s, "BF16", seed=0)) for n, s in files.items()
    ]


def _embedding(rows: int, folder: Path, tiny: bool) -> list[str]:
    return [write_image_rows(folder / "rows.safetensors", 16 if tiny else rows)]


def _dense() -> Iterator[Case]:
    two, unet = ["BF16"] * 2, sd15_unet()
    yield Case("merge: tiny", _files(transformer(1, 64), two))
    yield Case("merge: 1 GB", _files(transformer(10), two))
    yield Case("merge: 10 GB", _files(transformer(100), two))
    yield Case("merge: SD1.5's UNet, FP16", _files(unet, ["F16"] * 2))
    yield Case("merge: the same, FP32", _files(unet, ["F32"] * 2))
    yield Case("merge: the same, FP32 + FP16 + BF16", _files(unet, ["F32", "F16", "BF16"]))
    yield Case("merge: 1 GB in four shards", _sharded)
    yield Case("merge: one tensor of 1 GB", _files({"pos_embed.weight": (8, 1 << 26)}, two))
    yield Case("merge: eight of 1 GB", _files(transformer(10), ["BF16"] * 8))
    for count in (5_000, 50_000):
        shapes: Shapes = {f"layers.{i}.weight": (16, 32) if i % 2 else (32,) for i in range(count)}
        yield Case(f"merge: {count:,} tiny tensors", _files(shapes, two))


def _methods() -> Iterator[Case]:
    sizes = {
        "tiny": (transformer(1, 64), "BF16"),
        "SD1.5's UNet, FP16": (sd15_unet(), "F16"),
    }
    for method in ("slerp", "add-difference", "dare", "ties"):
        with_base = method != "slerp"
        for size, (shapes, dtype) in sizes.items():
            write = _files(shapes, [dtype] * (3 if with_base else 2))
            options = {"method": method}
            yield Case(f"{method}: {size}", write, options=options, last_is_base=with_base)


def all_cases() -> Iterator[Case]:
    yield from _dense()
    yield from _methods()
    small, floors = (
        ltx2(1, 64, 4),
        {"components": "lora_floor", "delta": "delta_floor", "stack": "stack_floor"},
    )
    sizes = {"tiny": small, "0.2 GB": ltx2(12, rank=64), "1.6 GB": ltx2(120, rank=64)}
    for method, floor in floors.items():
        for size, shapes in sizes.items():
            write = _files(shapes, ["BF16"] * 2, small, UNRELATED)
            yield Case(f"{method}: {size}", write, floor=floor, options={"method": method})
    for size, shape in {"tiny": (1, 64), "1 GB": (10, 2048), "10 GB": (100, 2048)}.items():
        yield Case(f"bake: {size}", partial(_model_and_lora, *shape), "bake")
    halves = partial(checkpoint_shapes, continuation=True)
    for size, shape in {"tiny": (8, 1), "0.2 GB": (4096, 13), "1.8 GB": (4096, 128)}.items():
        yield Case(f"split: {size}", _files(halves(*shape), ["BF16"], halves(8, 1)), "split")
    for rows in (16, 1024, 10_240):
        yield Case(f"coalesce: {rows:,} rows", partial(_embedding, rows), "coalesce", "gram_floor")
