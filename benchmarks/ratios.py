"""Five ratios in one job, beside five jobs."""

from benchmarks.harness import Bench, against_floor, print_heading, print_row
from benchmarks.inputs import transformer

_BLOCKS_IN_2_GB = 20
_RATIOS = [0.1, 0.3, 0.5, 0.7, 0.9]


def five_ratios(bench: Bench, blocks: int = _BLOCKS_IN_2_GB) -> None:
    columns = ["Method", "Run", "No sync, s", "x five jobs", "Synced, s", "x five jobs", "Peak MB"]
    print_heading("Five ratios, 2 GB BF16 inputs", columns)
    with bench.models(transformer(blocks), "BF16", 2) as models:
        for method in ("cwb", "linear", "slerp"):
            separate, together = (
                bench.time("merges", models, method=method, jobs=jobs)
                for jobs in ([[ratio] for ratio in _RATIOS], [_RATIOS])
            )
            print_row(method, "five jobs", *against_floor(separate, separate))
            print_row("", "one job", *against_floor(together, separate))
