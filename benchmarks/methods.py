"""Each method for whole models, beside bare reading and writing and beside mergekit."""

import shutil
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from benchmarks.harness import AGAINST_FLOOR, Bench, Models, against_floor, print_heading, print_row
from benchmarks.inputs import transformer

# Ours, with mergekit's name for it.
_WITHOUT_BASE = {"linear": "linear", "slerp": "slerp"}
_WITH_BASE = {
    "cwb": None,
    "add-difference": "task_arithmetic",
    "dare": "dare_linear",
    "dare-ties": "dare_ties",
    "ties": "ties",
}
_AGREEING = ("linear", "slerp", "add-difference", "ties")


def _options(method: str, models: Models) -> dict[str, Any]:
    """The third of the models is the base."""
    return {"method": method, "last_is_base": len(models.full) == 3}


def beside_mergekit(bench: Bench) -> None:
    columns = ["Method", *AGAINST_FLOOR, "mergekit, s", "x ours", "Its peak MB"]
    print_heading("Every method, on two 2 GB BF16 models", columns)
    with bench.models(transformer(20), "BF16", 3) as three:
        for models, methods in ((three.first(2), _WITHOUT_BASE), (three, _WITH_BASE)):
            floor = bench.time("bare", models)
            print_row(f"bare, {len(models.full)} files", *against_floor(floor, floor), "", "", "")
            for method, theirs in methods.items():
                ours = bench.time("studio", models, **_options(method, models))
                beside = ["", "", ""]
                if theirs:
                    rival = bench.time("mergekit", models, once=True, **_options(theirs, models))
                    ratio = rival.synced_s / ours.synced_s
                    beside = [f"{rival.synced_s:.1f}", f"{ratio:.1f}", f"{rival.peak_mb:.0f}"]
                print_row(method, *against_floor(ours, floor), *beside)
            if methods is _WITHOUT_BASE:
                fp8 = bench.time("studio", models, method="linear", save_dtype="fp8")
                print_row("linear, saved as FP8", *against_floor(fp8, floor), "", "", "")


def _result(bench: Bench, name: str, models: Models, method: str) -> dict[str, Any]:
    kept = bench.scratch / "kept"
    bench.time(name, models, once=True, keep=str(kept), **_options(method, models))
    [path] = kept.rglob("*.safetensors")
    tensors: dict[str, Any] = load_file(path)
    shutil.rmtree(kept)
    return tensors


def agreement(bench: Bench) -> None:
    print_heading("Agreement with mergekit, in FP32", ["Method", "Largest difference, relative"])
    with bench.models(transformer(1, 128), "F32", 3, spread=0.5) as three:
        for method in _AGREEING:
            models = three if method in _WITH_BASE else three.first(2)
            ours = _result(bench, "studio", models, method)
            theirs = _result(bench, "mergekit", models, str((_WITHOUT_BASE | _WITH_BASE)[method]))
            gaps = [np.abs(ours[n] - theirs[n]).max() / np.abs(theirs[n]).max() for n in theirs]
            print_row(method, f"{max(gaps):.0e}")
