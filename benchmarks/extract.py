"""Extracting a LoRA, beside bare reading, torch's randomised SVD and mergekit."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers
from threadpoolctl import threadpool_limits

from benchmarks.harness import AGAINST_FLOOR, Bench, Models, against_floor, print_heading, print_row
from benchmarks.inputs import write_model
from engine.numerics.truncation import truncate_matrix

_RANK = 32
_WIDTH = 2048
_BLOCKS_IN_2_GB = 15
_BLOCKS_FOR_MERGEKIT = 1  # its full SVDs would take minutes a run on all of them
_MOST_ITERATIONS = 40


def _write_models(folder: Path, width: int, blocks: int) -> list[str]:
    """A Llama and a fine-tune that adds noise to it: the flattest spectrum, and so the slowest."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": blocks}
    config = transformers.AutoConfig.for_model("llama", vocab_size=1024, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    folders = [folder / "tuned", folder / "base"]
    for seed, path in enumerate(folders):
        config.save_pretrained(path)
        write_model(path / "model.safetensors", shapes, "BF16", seed=seed)
    return list(map(str, folders))


def _best_s(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def _layer_row(label: str, matrix: torch.Tensor, repeats: int) -> None:
    best = float(torch.linalg.eigvalsh(matrix.T @ matrix)[-_RANK:].sum())
    ours = partial(truncate_matrix, matrix.numpy(), _RANK)
    ours_s = _best_s(ours, repeats)
    cells = [label, f"{1000 * ours_s:.0f}", f"{ours().kept / best:.1%}"]

    def theirs(iterations: int) -> float:
        torch.manual_seed(0)
        return float(torch.svd_lowrank(matrix, _RANK, iterations)[1].square().sum()) / best

    enough = next((n for n in range(2, _MOST_ITERATIONS, 2) if theirs(n) >= 0.99), _MOST_ITERATIONS)
    for iterations in (2, enough):
        times = _best_s(partial(theirs, iterations), repeats) / ours_s
        cells.append(f"{times:.1f}x, {theirs(iterations):.1%}")
    print_row(*cells, str(enough))


def _layers(repeats: int, width: int) -> None:
    print_heading(
        f"One layer at rank {_RANK} on one core, with the share of a full SVD's energy",
        ["Change", "Ours, ms", "Share", "svd_lowrank", "svd_lowrank to 99%", "Its iterations"],
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with threadpool_limits(1, "blas"):
        for rows in (width, 4 * width):
            flat = torch.randn(rows, width)
            _layer_row(f"{rows} x {width}, flat", flat, repeats)
            decaying = flat * torch.arange(1, width + 1) ** -0.5
            _layer_row(f"{rows} x {width}, energies of 1/n", decaying, repeats)
    torch.set_num_threads(threads)


def extracting(bench: Bench, width: int = _WIDTH) -> None:
    _layers(bench.repeats, width)
    once, folder = replace(bench, repeats=1), bench.scratch / "extract"
    tiny = _write_models(folder / "tiny", 64, 1)
    models = Models(_write_models(folder / "full", width, _BLOCKS_IN_2_GB), tiny)
    print_heading(f"Extracting rank {_RANK} from 2 GB BF16 models", ["Method", *AGAINST_FLOOR])
    floor = once.time("bare", models)
    print_row("bare", *against_floor(floor, floor))
    print_row("consensus extract", *against_floor(once.time("extract", models, rank=_RANK), floor))

    models = Models(_write_models(folder / "full", width, _BLOCKS_FOR_MERGEKIT), tiny)
    print_heading(
        f"The same from {_BLOCKS_FOR_MERGEKIT} of their {_BLOCKS_IN_2_GB} blocks",
        ["Method", "No sync, s", "x ours", "Synced, s", "x ours", "Peak MB"],
    )
    ours = bench.time("extract", models, rank=_RANK)
    print_row("consensus extract", *against_floor(ours, ours))
    theirs = once.time("mergekit_extract", models, rank=_RANK)
    print_row("mergekit-extract-lora", *against_floor(theirs, ours))
    shutil.rmtree(folder)
