"""Splitting beside copying, and editing beside the stock pipeline."""

import json
import subprocess
import sys

import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.harness import AGAINST_FLOOR, Bench, against_floor, print_heading, print_row
from editanything.shapes import checkpoint_shapes
from tests import ltx

_HEADS, _HEAD, _RANK, _TOKENS = 8, 128, 32, 256
_WIDTH, _HEIGHT, _FRAMES = 256, 192, 49


def splitting(bench: Bench) -> None:
    print_heading("Splitting a 1.8 GB checkpoint", ["Method", *AGAINST_FLOOR])
    real, tiny = (checkpoint_shapes(*size, continuation=True) for size in ((4096, 128), (8, 1)))
    with bench.models(real, "BF16", 1, tiny) as models:
        floor = bench.time("bare", models)
        print_row("bare", *against_floor(floor, floor))
        print_row("shutil.copyfile", *against_floor(bench.time("copy", models), floor))
        print_row("consensus split", *against_floor(bench.time("split", models), floor))


def editing(bench: Bench) -> None:
    folder, width = bench.scratch / "edit", _HEADS * _HEAD
    ltx.random_pipeline(_HEADS, _HEAD, _TOKENS).to(torch.bfloat16).save_pretrained(folder / "model")
    weights = ltx.random_checkpoint(width, _RANK)
    save_file({name: t.bfloat16() for name, t in weights.items()}, folder / "lora.safetensors")
    ltx.write_guide(folder / "guide.mp4", _FRAMES, _WIDTH, _HEIGHT)
    Image.fromarray(ltx.moving_pattern(1, _WIDTH, _HEIGHT)[0]).save(folder / "reference.png")
    print_heading(
        f"Editing {_WIDTH}x{_HEIGHT}x{_FRAMES} in 8 steps, with a model of width {width}",
        ["Pipeline", "First, s", "x ours", "Repeat, s", "x ours", "Peak MB", "Peak MB on the card"],
    )
    results = {}
    for name in ("ours", "stock"):
        command = [sys.executable, "-m", "benchmarks.editors", name, str(folder)]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        own = results[name] = json.loads(output.splitlines()[-1])
        times = (
            text
            for run in ("first_s", "repeat_s")
            for text in (f"{own[run]:.1f}", f"{own[run] / results['ours'][run]:.2f}")
        )
        print_row(name, *times, f"{own['peak_mb']:.0f}", f"{own['card_mb']:.0f}")
