"""The work that no merger can avoid. Imports are local, as they are in `contenders.py`."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

_TILE_BYTES = 1 << 20


def files_of(model: str) -> list[Path]:
    return sorted(Path(model).glob("*.safetensors")) or [Path(model)]


def bare(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Read every input and write as much as the first holds, on all cores, with no arithmetic."""
    for number, shards in enumerate(zip(*map(files_of, inputs), strict=True)):
        size = shards[0].stat().st_size * options.get("growth", 1)
        _read_and_write(shards, out.with_stem(f"{number}"), size)


def _read_and_write(inputs: Sequence[Path], out: Path, size: int) -> None:
    tiles = itertools.count()
    with out.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)

        def work() -> None:
            sources = [os.open(path, os.O_RDONLY) for path in inputs]
            buffers = [memoryview(bytearray(_TILE_BYTES)) for _ in inputs]
            while (start := next(tiles) * _TILE_BYTES) < size:
                for source, buffer in zip(sources, buffers, strict=True):
                    os.preadv(source, [buffer], start)
                os.pwrite(file.fileno(), buffers[0][: size - start], start)
            for source in sources:
                os.close(source)

        cores = len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(cores) as pool:
            running = {pool.submit(work) for _ in range(cores)}
            while wait(running, 0.1).not_done:
                os.fsync(file.fileno())  # as the executor does while it works
            for future in running:
                future.result()


def lora_floor(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Bare reading and writing, and one similarity product per factor of each further input."""
    import numpy as np

    from engine.files.header import read_header

    bare(inputs, out, options)
    shapes = [sorted(tensor.shape) for tensor in read_header(Path(inputs[0])).tensors]
    factors = {(rank, n): np.ones((2, rank, n), np.float32) for rank, n in set(map(tuple, shapes))}
    pairs = [factors[rank, n] for rank, n in shapes] * (len(inputs) - 1)
    cores = len(os.sched_getaffinity(0))

    def work(first: int) -> None:
        for reference, source in pairs[first::cores]:
            np.matmul(reference, source.T)

    _on_all_cores(work, range(cores))


def _on_all_cores(work: Callable[[int], None], items: range) -> None:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(work, items))


def stack_floor(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    bare(inputs, out, {"growth": len(inputs)})


def gram_floor(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Bare reading and writing, and the dot product of every row with every other."""
    from safetensors.numpy import load_file

    bare(inputs, out, options)
    for rows in load_file(inputs[0]).values():
        rows @ rows.T


def delta_floor(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    stack_floor(inputs, out, options)
    delta_products(inputs, out, options)


def _on_each_layer(inputs: list[str], work: Callable[[Any, Any], None]) -> None:
    """Call `work` with arrays in the shapes of the inputs' `up` and `down`, side by side."""
    import numpy as np

    from engine.files.model import open_model

    shapes = [tensor.shape for tensor in open_model(Path(inputs[0])).tensors.values()]
    rank, count = shapes[0][0], len(inputs)
    pool = np.ones(count * max(map(math.prod, shapes)), np.float32)

    def on_layer(layer: int) -> None:
        down = pool[: count * math.prod(shapes[2 * layer])].reshape(count * rank, -1)
        up = pool[: count * math.prod(shapes[2 * layer + 1])].reshape(-1, count * rank)
        work(up, down)

    _on_all_cores(on_layer, range(len(shapes) // 2))


def delta_products(inputs: list[str], _: Path, options: dict[str, Any]) -> None:
    """The matrix products alone of a `delta` merge, on arrays that are in memory."""

    def work(up: Any, down: Any) -> None:
        gram, rank = down @ down.T, len(down) // len(inputs)
        for start in range(0, len(down), rank):
            up[:, start : start + rank] @ gram[start : start + rank, start:]
        if cut := options.get("rank"):
            up.T @ up
            up @ gram[:, :cut]
            gram[:cut] @ down

    _on_each_layer(inputs, work)


def spectral_products(inputs: list[str], _: Path, options: dict[str, Any]) -> None:
    """Those of `spectral` that have a factor in them. Those of the summed rank are left out."""

    def work(up: Any, down: Any) -> None:
        gram = down @ down.T
        up.T @ up
        up @ gram
        if cut := options.get("rank"):
            down @ down.T
            up.T @ up
            up @ gram[:, :cut]
            gram[:cut] @ down

    _on_each_layer(inputs, work)


FLOORS = (bare, lora_floor, stack_floor, gram_floor, delta_floor, delta_products, spectral_products)
