"""Coalescing, beside the plain way of doing it."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from benchmarks.harness import Bench, Models, print_heading, print_row
from engine.execution.executor import execute
from engine.operations.coalesce.plan import plan_coalesce
from engine.operations.coalesce.request import CoalesceRequest

_WIDTH, _KEY = 4096, "qwen3vl_8b"


def write_image_rows(path: Path, count: int) -> str:
    """Rows that resemble their neighbours, as the patches of a picture do."""
    generator = np.random.default_rng(0)
    rows = generator.standard_normal((count, _WIDTH), np.float32)
    for row, novelty in enumerate(generator.uniform(0.1, 0.6, count - 1).tolist(), 1):
        rows[row] = math.sqrt(1 - novelty**2) * rows[row - 1] + novelty * rows[row]
    save_file({_KEY: rows}, path)
    return str(path)


def _recompute(rows: torch.Tensor, target: int, window: float) -> torch.Tensor:
    """`balanced_sim_mean` at threshold 0, computing every cosine again after each join."""
    while (count := len(rows)) > target:
        units = torch.nn.functional.normalize(rows)
        cosines = (units @ units.T).triu(1).tril(int(window * (count - 1) + 1e-9))
        i, j = divmod(int(cosines.argmax()), count)
        pair, middle = rows[[i, j]], (i + j) // 2
        weights = torch.cosine_similarity(pair, pair.mean(0, keepdim=True)) ** 1.5
        rest = torch.cat([rows[:i], rows[i + 1 : j], rows[j + 1 :]])
        rows = torch.cat([rest[:middle], (weights / weights.sum() @ pair)[None], rest[middle:]])
    return rows


def coalescing(bench: Bench) -> None:
    print_heading(
        "Coalescing rows of 4,096 to 128",
        ["Rows", "Method", "Seconds", "x ours", "Peak MB", "Difference"],
    )
    tiny = write_image_rows(bench.scratch / "tiny.safetensors", 160)
    for count, window in ((1024, 0.1), (10_240, 0.1), (10_240, 1)):
        path = write_image_rows(bench.scratch / "rows.safetensors", count)
        limits = {"target": 128, "threshold": 0, "window": window}
        ours = bench.time("coalesce", Models([path], [tiny]), **limits)
        print_row(
            f"{count:,}, window {window}",
            "ours, synced",
            f"{ours.synced_s:.2f}",
            "1",
            f"{ours.peak_mb:.0f}",
            "",
        )
        if count == 1024:
            started = time.perf_counter()
            plain = _recompute(torch.from_numpy(load_file(path)[_KEY]), 128, window).numpy()
            seconds, out = time.perf_counter() - started, bench.scratch / "short.safetensors"
            execute(
                plan_coalesce(
                    CoalesceRequest.model_validate({"inputs": [path], "output": str(out), **limits})
                )
            )
            difference = np.linalg.norm(load_file(out)[_KEY] - plain) / np.linalg.norm(plain)
            print_row(
                "",
                "recomputing every cosine",
                f"{seconds:.2f}",
                f"{seconds / ours.synced_s:.0f}",
                "",
                f"{difference:.0e}",
            )
