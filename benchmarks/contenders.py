"""Runs one merger in this process and prints its times and peak memory as JSON.

It is run as a script, also by the other mergers' interpreter, so all imports are local.
"""

import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.floors import FLOORS, files_of


def studio(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """Plan, run and report."""
    from engine.execution.executor import execute
    from engine.operations.merge.planner import plan_merge
    from engine.operations.merge.request import MergeRequest

    given = {"inputs": inputs, "output": str(out), **options}
    if given.pop("last_is_base", False):
        given |= {"inputs": inputs[:-1], "base": inputs[-1]}
    request = MergeRequest.model_validate(given)
    execute(plan_merge(request))


def bake(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    from engine.execution.executor import execute
    from engine.operations.bake.plan import plan_bake
    from engine.operations.bake.request import BakeRequest

    output = f"{out.parent}/out" + "/" * Path(inputs[0]).is_dir()
    execute(plan_bake(BakeRequest.model_validate({"inputs": inputs, "output": output})))


def merges(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """One merge for each list of ratios in `jobs`."""
    from engine.operations.merge.ratios import merge_task
    from engine.operations.merge.request import MergeRequest
    from engine.progress import unwatched

    for number, ratios in enumerate(options["jobs"]):
        given = {"inputs": inputs, "output": f"{out.parent}/{number}", "method": options["method"]}
        merge_task(MergeRequest.model_validate(given | {"ratio": ratios})).run(unwatched)


def extract(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    from engine.execution.executor import execute
    from engine.operations.extract.plan import plan_extract
    from engine.operations.extract.request import ExtractRequest

    given = {"inputs": inputs[:1], "base": inputs[1], "output": str(out), **options}
    execute(plan_extract(ExtractRequest.model_validate(given)))


def mergekit_extract(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """`mergekit-extract-lora` with its default options."""
    from mergekit.scripts.extract_lora import main

    models = ["--model", inputs[0], "--base-model", inputs[1]]
    result = ["--out-path", str(out.with_suffix("")), "--max-rank", str(options["rank"])]
    main([*models, *result, "--quiet"], standalone_mode=False)


def peft_bake(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """Load, merge and save, in the stored dtype."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model: Any = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(inputs[0]), inputs[1]
    )
    model.merge_and_unload().save_pretrained(out.with_suffix(""))


def coalesce(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    from engine.execution.executor import execute
    from engine.operations.coalesce.plan import plan_coalesce
    from engine.operations.coalesce.request import CoalesceRequest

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


def mergekit(inputs: list[str], out: Path, options: dict[str, Any]) -> None:
    """`mergekit-pytorch` with its default options, and by default the `linear` method."""
    from mergekit.scripts.merge_raw_pytorch import main

    method = options.get("method", "linear")
    settings: dict[str, Any] = {"merge_method": method, "parameters": {"weight": 1}}
    if options.get("last_is_base"):
        *inputs, settings["base_model"] = inputs
        settings["parameters"]["density"] = 0.5
    elif method == "slerp":
        settings |= {"base_model": inputs[0], "parameters": {"t": 0.5}}
    recipe = out.with_name("recipe.yml")
    recipe.write_text(json.dumps({**settings, "models": [{"model": path} for path in inputs]}))
    main([str(recipe), str(out.with_suffix("")), "--quiet"], standalone_mode=False)


def sd_mecha(inputs: list[str], out: Path, _: dict[str, Any]) -> None:
    """`weighted_sum` of two, in FP32."""
    import sd_mecha
    import torch

    recipe = sd_mecha.weighted_sum(*map(sd_mecha.model, inputs))
    sd_mecha.merge(recipe, output=out, output_dtype=torch.bfloat16)


_OURS = studio, merges, bake, coalesce, split, extract
CONTENDERS: dict[str, Callable[[list[str], Path, dict[str, Any]], None]] = {
    function.__name__: function
    for group in (FLOORS, _OURS, (copy, mergekit, mergekit_extract, sd_mecha, peft_bake))
    for function in group
}


def _time(job: dict[str, Any], inputs: list[str]) -> float:
    name, folder, options = job["name"], Path(job["folder"]), job["options"]
    folder.mkdir()
    os.sync()
    for path in (file for item in inputs for file in files_of(item)) if job["cold"] else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    CONTENDERS[name](inputs, folder / "out.safetensors", options)
    for path in folder.rglob("*.safetensors"):
        with path.open("r+b") as result:
            os.fsync(result.fileno())
    seconds = time.perf_counter() - started
    if job["keep"] and inputs == job["inputs"]:
        shutil.copytree(folder, job["keep"])
    shutil.rmtree(folder)
    return seconds


def peak_mb() -> float:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6


def main() -> None:
    job = json.loads(sys.argv[1])
    if CONTENDERS[job["name"]] in _OURS:
        from engine.execution.devices import collect_rarely

        collect_rarely()  # as the command and the workers do

    def best(inputs: list[str], repeats: int) -> float:
        return min(_time(job, inputs) for _ in range(repeats))

    # A run on tiny files first takes imports and the loading of kernels out of the times.
    best(job["tiny"], 1)
    times = {"synced_s": best(job["inputs"], job["repeats"])}
    times["unsynced_s"] = math.nan
    if not job["cold"] and not job["once"]:
        with mock.patch("os.fsync"):
            times["unsynced_s"] = best(job["inputs"], job["repeats"])
    print("\n" + json.dumps({**times, "peak_mb": peak_mb()}))


if __name__ == "__main__":
    main()
