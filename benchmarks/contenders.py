"""Runs one merger in this process and prints its times and peak memory as JSON.

It is run as a script, also by the other mergers' interpreter, so all imports are local.
"""

import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

_TILE_BYTES = 1 << 20


def bare(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """Read every input and write as much as the first holds, on all cores, with no arithmetic."""
    size, tiles = Path(inputs[0]).stat().st_size, itertools.count()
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
    from threadpoolctl import threadpool_limits

    from engine.files.header import read_header

    bare(inputs, out, options)
    shapes = [sorted(tensor.shape) for tensor in read_header(Path(inputs[0])).tensors]
    factors = {(rank, n): np.ones((2, rank, n), np.float32) for rank, n in set(map(tuple, shapes))}
    pairs = [factors[rank, n] for rank, n in shapes] * (len(inputs) - 1)
    cores = len(os.sched_getaffinity(0))

    def work(first: int) -> None:
        for reference, source in pairs[first::cores]:
            np.matmul(reference, source.T)

    with threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(cores)))


def studio(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Plan, run and report."""
    from engine.merge.executor import execute
    from engine.merge.planner import plan_merge
    from engine.merge.request import MergeRequest

    request = MergeRequest.model_validate({"inputs": inputs, "output": str(out), **options})
    execute(plan_merge(request))


def coalesce(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    from engine.merge.executor import execute
    from engine.merge.planner import plan_coalesce
    from engine.merge.request import CoalesceRequest

    execute(
        plan_coalesce(
            CoalesceRequest.model_validate({"inputs": inputs, "output": str(out), **options})
        )
    )


def split(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    from editanything.split import SplitRequest, plan_split
    from engine.progress import unwatched

    plan_split(SplitRequest(checkpoint=Path(inputs[0]), output=str(out.parent))).run(unwatched)


def copy(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    shutil.copyfile(inputs[0], out)


def mergekit(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """`mergekit-pytorch` with the `linear` method and its default options."""
    from mergekit.scripts.merge_raw_pytorch import main

    models = [{"model": path, "parameters": {"weight": 1}} for path in inputs]
    recipe = out.with_name("recipe.yml")
    recipe.write_text(json.dumps({"merge_method": "linear", "models": models}))
    main([str(recipe), str(out.with_suffix("")), "--quiet"], standalone_mode=False)


def sd_mecha(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """`weighted_sum` of two, in FP32."""
    import sd_mecha
    import torch

    recipe = sd_mecha.weighted_sum(*map(sd_mecha.model, inputs))
    sd_mecha.merge(recipe, output=out, output_dtype=torch.bfloat16)


CONTENDERS: dict[str, Callable[[list[str], Path, dict[str, Any]], None]] = {
    function.__name__: function
    for function in (bare, lora_floor, studio, coalesce, split, copy, mergekit, sd_mecha)
}


def _time(name: str, inputs: list[str], folder: Path, options: dict[str, Any]) -> float:
    folder.mkdir()
    os.sync()
    started = time.perf_counter()
    CONTENDERS[name](inputs, folder / "out.safetensors", options)
    for path in folder.rglob("*.safetensors"):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    shutil.rmtree(folder)
    return seconds


def peak_mb() -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6


def main() -> None:
    job = json.loads(sys.argv[1])

    def best(inputs: list[str], repeats: int) -> float:
        arguments = job["name"], inputs, Path(job["folder"]), job["options"]
        return min(_time(*arguments) for _ in range(repeats))

    # A run on tiny files first takes imports and the loading of kernels out of the times.
    best(job["tiny"], 1)
    times = {"synced_s": best(job["inputs"], job["repeats"])}
    with mock.patch("os.fsync"):
        times["unsynced_s"] = best(job["inputs"], job["repeats"])
    print("\n" + json.dumps({**times, "peak_mb": peak_mb()}))


if __name__ == "__main__":
    main()
