"""Runs one merger in this process and prints its times and peak memory as JSON.

It is run as a script, also by the other mergers' interpreter, so all imports are local.
"""

import itertools
import json
import math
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


def studio(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Plan, run and report."""
    from engine.merge.executor import execute
    from engine.merge.planner import plan_merge
    from engine.merge.request import MergeRequest

    request = MergeRequest.model_validate({"inputs": inputs, "output": str(out), **options})
    execute(plan_merge(request))


def delta_floor(inputs: list[str], _: Path, options: dict[str, Any]) -> None:
    """The matrix products alone of a `delta` merge, on arrays that are in memory."""
    import numpy as np

    from engine.files.model import open_model

    shapes = [tensor.shape for tensor in open_model(Path(inputs[0])).tensors.values()]
    rank, count, cut = shapes[0][0], len(inputs), options.get("rank")
    pool = np.ones(count * max(map(math.prod, shapes)), np.float32)

    def work(layer: int) -> None:
        down = pool[: count * math.prod(shapes[2 * layer])].reshape(count * rank, -1)
        up = pool[: count * math.prod(shapes[2 * layer + 1])].reshape(-1, count * rank)
        gram = down @ down.T
        for start in range(0, count * rank, rank):
            np.matmul(up[:, start : start + rank], gram[start : start + rank, start:])
        if cut:
            np.matmul(up.T, up)
            np.matmul(up, gram[:, :cut])
            np.matmul(gram[:cut], down)

    _on_all_cores(work, range(len(shapes) // 2))


def bake(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    from engine.merge.bake import plan_bake
    from engine.merge.executor import execute
    from engine.merge.request import BakeRequest

    execute(
        plan_bake(BakeRequest.model_validate({"inputs": inputs, "output": f"{out.parent}/out/"}))
    )


def peft_bake(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """Load, merge and save, in the stored dtype."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model: Any = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(inputs[0]), inputs[1]
    )
    model.merge_and_unload().save_pretrained(out.with_suffix(""))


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
    for function in (
        *(bare, lora_floor, delta_floor, studio, bake, coalesce, split),
        *(copy, mergekit, sd_mecha, peft_bake),
    )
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
