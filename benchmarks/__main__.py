"""Make inputs, time everything, and print Markdown tables. Needs Linux and 40 GB of disk."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    dense,
    embedding,
    extract,
    lora,
    lora_changes,
    methods,
    quality,
    stream,
    video,
    web,
    wide,
)
from benchmarks.harness import Bench
from benchmarks.inputs import read_layout, sdxl_unet
from benchmarks.ratios import five_ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", help="run just this suite (repeatable)")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the best of")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / ".work")
    parser.add_argument("--layout", type=Path, help="JSON of name: [dtype, shape], for SDXL's UNet")
    parser.add_argument("--case", default="", help="a pattern for the cases of `interfaces`")
    options = parser.parse_args()
    suites = {
        "presets": dense.presets,
        "rivals": dense.rivals,
        "methods": methods.beside_mergekit,
        "agreement": methods.agreement,
        "layouts": lambda bench: dense.layouts(
            bench, read_layout(options.layout) if options.layout else sdxl_unet()
        ),
        "ratios": five_ratios,
        "lora": lora.components,
        "delta": lora_changes.delta,
        "bake": lora_changes.baking,
        "extract": extract.extracting,
        "quality": quality.shares_kept,
        "coalescing": embedding.coalescing,
        "stream": stream.streaming,
        "split": video.splitting,
        "edit": video.editing,
        "interfaces": lambda bench: wide.interfaces(bench, options.case),
        "first": wide.first_runs,
        "app": web.serving,
    }
    if not set(options.only or ()) <= suites.keys():
        parser.error(f"the suites are {', '.join(suites)}")
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        bench = Bench(Path(scratch), options.work / "rivals", options.repeats)
        for name in options.only or suites:
            suites[name](bench)


if __name__ == "__main__":
    main()
