"""Dense merges beside bare reading and writing, and beside other mergers."""

from benchmarks.harness import AGAINST_FLOOR, Bench, against_floor, print_heading, print_row
from benchmarks.inputs import Shapes, transformer
from engine.methods.cwb.settings import load_menu

_BLOCKS_IN_2_GB = 20


def presets(bench: Bench) -> None:
    print_heading("Every preset, 2 GB inputs", ["Inputs", "Merge", *AGAINST_FLOOR])
    for dtype in ("BF16", "F16"):
        with bench.models(transformer(_BLOCKS_IN_2_GB), dtype, 3) as models:
            for count in (2, 3):
                floor = bench.time("bare", models.first(count))
                print_row(f"{count} x {dtype}", "bare", *against_floor(floor, floor))
                for preset in load_menu("dense"):
                    timing = bench.time("studio", models.first(count), preset=preset)
                    print_row("", preset, *against_floor(timing, floor))


def rivals(bench: Bench) -> None:
    columns = ["Inputs", "Merger", "No sync, s", "x ours", "Synced, s", "x ours", "Peak MB"]
    print_heading("Other mergers, 2 GB BF16 inputs", columns)
    with bench.models(transformer(_BLOCKS_IN_2_GB), "BF16", 3) as models:
        for count, names in ((2, ("mergekit", "sd_mecha")), (3, ("mergekit",))):
            ours = bench.time("studio", models.first(count))
            print_row(str(count), "Consensus Studio", *against_floor(ours, ours))
            for name in names:
                print_row("", name, *against_floor(bench.time(name, models.first(count)), ours))


def layouts(bench: Bench, real: Shapes) -> None:
    print_heading("Other sizes and shapes", ["Inputs", "Merge", *AGAINST_FLOOR])
    cases: list[tuple[str, Shapes, str, int]] = [
        ("8 GB", transformer(4 * _BLOCKS_IN_2_GB), "BF16", 2),
        (f"a real layout of {len(real):,} tensors", real, "F16", 2),
    ]
    for label, shapes, dtype, count in cases:
        with bench.models(shapes, dtype, count) as models:
            floor = bench.time("bare", models)
            print_row(f"{count} x {label}, {dtype}", "bare", *against_floor(floor, floor))
            for preset in ("balanced_mean", "diverse_medn_rn_dsc_softcb"):
                print_row(
                    "", preset, *against_floor(bench.time("studio", models, preset=preset), floor)
                )
