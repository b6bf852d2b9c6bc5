"""Merges of weight changes beside their matrix products and PEFT's SVD, and baking."""

import shutil
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.harness import AGAINST_FLOOR, Bench, Models, against_floor, print_heading, print_row
from benchmarks.lora import UNRELATED, ltx2

_RANK = 128


def _peft_svd_s(shapes: list[tuple[int, int]]) -> float:
    """`add_weighted_adapter` alone, with the adapters in memory and the thin SVD."""
    layers = torch.nn.ModuleList(torch.nn.Linear(inputs, outputs) for outputs, inputs in shapes)
    config = peft.LoraConfig(r=_RANK, target_modules=r"\d+", init_lora_weights=False)
    model: Any = peft.LoraModel(layers, {"a": config}, "a")
    model.peft_config["b"] = config
    model.inject_adapter(layers, "b")
    started = time.perf_counter()
    model.add_weighted_adapter(["a", "b"], [0.5, 0.5], "mix", "svd", _RANK, svd_full_matrices=False)
    return time.perf_counter() - started


def delta(bench: Bench) -> None:
    columns = ["Merge", "No sync, s", "x products", "Synced, s", "x products", "Peak MB"]
    print_heading("Two LTX-2 LoRAs of rank 128, by their weight changes", columns)
    with bench.models(ltx2(), "BF16", 2, ltx2(1, 256), UNRELATED) as models:
        for cut, label in (({}, ""), ({"rank": _RANK}, f" --rank {_RANK}")):
            for methods in (["spectral"], ["delta", "stack"]):
                floor = bench.time(f"{methods[0]}_products", models, **cut)
                title = f"the matrix products of {methods[0]}{label}"
                print_row(title, *against_floor(floor, floor))
                for method in methods:
                    found = bench.time("studio", models, method=method, **cut)
                    print_row(method + label, *against_floor(found, floor))
    print_heading("One block of them, cut to rank 128", ["Merge", "Seconds", "x ours"])
    with bench.models(block := ltx2(1), "BF16", 2, ltx2(1, 256), UNRELATED) as models:
        ours = bench.time("studio", models, method="delta", rank=_RANK).synced_s
    factors = list(block.values())
    theirs = _peft_svd_s(
        [(up[0], down[1]) for down, up in zip(factors[::2], factors[1::2], strict=True)]
    )
    print_row("delta, from files to a file", f"{ours:.2f}", "1")
    print_row("PEFT's svd, in memory", f"{theirs:.1f}", f"{theirs / ours:.0f}")


def _write_model_and_lora(folder: Path, width: int, blocks: int) -> list[str]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": blocks}
    config = transformers.AutoConfig.for_model("llama", vocab_size=1024, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder / "model")
    adapter = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, adapter).save_pretrained(str(folder / "lora"))
    return [str(folder / "model"), str(folder / "lora")]


def baking(bench: Bench) -> None:
    print_heading(
        "Baking rank 32 into every layer of a 2 GB BF16 model", ["Method", *AGAINST_FLOOR]
    )
    folder = bench.scratch / "bake"
    models = Models(
        _write_model_and_lora(folder / "full", 2048, 15),
        _write_model_and_lora(folder / "tiny", 64, 1),
    )
    floor = bench.time(
        "bare", Models(*([f"{paths[0]}/model.safetensors"] for paths in (models.full, models.tiny)))
    )
    print_row("bare", *against_floor(floor, floor))
    print_row("consensus bake", *against_floor(bench.time("bake", models), floor))
    print_row("PEFT: load, merge, save", *against_floor(bench.time("peft_bake", models), floor))
    shutil.rmtree(folder)
