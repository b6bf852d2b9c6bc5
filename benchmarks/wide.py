"""Each case in the engine, beside its floor, and then through each interface."""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.cases import Case, all_cases
from benchmarks.harness import Bench, Models, print_heading, print_row
from tests.served import App, Caller

_TABS = {"bake": "Bake LoRAs", "split": "Split LoRA", "coalesce": "Coalesce embeddings"}


def _field(case: Case) -> str:
    return "checkpoint" if case.operation == "split" else "inputs"


def _through_api(app: App, case: Case, inputs: list[str]) -> float:
    inputs, options = case.apart(inputs)
    caller, given = Caller(app.url), inputs[0] if case.operation == "split" else inputs
    options, started = {_field(case): given, "output": "out", **options}, time.perf_counter()
    caller.wait(caller("submit", case.operation, options), ["done"])
    return time.perf_counter() - started


def _through_browser(app: App, page: Page, case: Case, inputs: list[str]) -> float:
    """From the click until the download shows."""
    page.add_init_script("localStorage.clear()")
    page.goto(app.url)
    page.wait_for_function("localStorage.consensusKey")
    page.get_by_role("tab", name=_TABS.get(case.operation, "Merge")).click()
    inputs, options = case.apart(inputs)
    for path in inputs:
        page.locator(f"#{case.operation}-{_field(case)} input").first.fill(path)
        page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    for value in case.options.values():
        page.get_by_role("radio", name=value, exact=True).check()
    if "base" in options:
        page.locator("#merge-base input").first.fill(options["base"])
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    expect(page.locator(f"#{case.operation}-check")).to_contain_text("Would write", timeout=60_000)
    page.wait_for_timeout(500)
    started = time.perf_counter()
    page.locator(f"#{case.operation}-start").dispatch_event("click")
    page.wait_for_function(
        f"document.querySelector('#{case.operation}-job a.main')", timeout=300_000
    )
    return time.perf_counter() - started


def _arguments(case: Case, inputs: list[str], output: Path) -> list[str]:
    inputs, options = case.apart(inputs)
    words = (word for name, value in options.items() for word in (f"--{name}", value))
    return [case.operation, *inputs, "-o", str(output / "out"), *words]


def _measure(bench: Bench, app: App, page: Page, case: Case, models: Models) -> list[str]:
    def best(action: Callable[[], float], leftovers: Path) -> str:
        times = []
        for _ in range(bench.repeats):
            times.append(action())
            for result in leftovers.rglob("*.safetensors"):
                result.unlink()
        return f"{min(times):.2f}"

    name, out = "studio" if case.operation == "merge" else case.operation, bench.scratch / "command"
    options = case.options | ({"last_is_base": True} if case.last_is_base else {})
    floor, ours = bench.time(case.floor, models), bench.time(name, models, **options)
    cold = bench.time(name, models, cold=True, **options).synced_s
    arguments = _arguments(case, models.full, out)
    return [
        *(f"{seconds:.3f}" for seconds in (floor.synced_s, ours.synced_s)),
        f"{ours.synced_s / floor.synced_s:.1f}",
        f"{ours.peak_mb:.0f}",
        f"{cold / bench.time(case.floor, models, cold=True).synced_s:.1f}",
        best(lambda: bench.time_command(*arguments), out),
        best(lambda: _through_api(app, case, models.full), app.data),
        best(lambda: _through_browser(app, page, case, models.full), app.data),
    ]


def _written(case: Case, folder: Path) -> Models:
    shutil.rmtree(folder, ignore_errors=True)
    for size in ("full", "tiny"):
        (folder / size).mkdir(parents=True)
    return Models(case.write(folder / "full", False), case.write(folder / "tiny", True))


def interfaces(bench: Bench, label: str = "") -> None:
    """`label` is a regular expression that chooses cases."""
    columns = ["Floor, s", "Engine, s", "x floor", "Peak MB", "Cold, x floor"]
    print_heading(
        "Every operation and interface", ["Case", *columns, "Command, s", "API, s", "Browser, s"]
    )
    with App(bench.scratch / "wide", cpu_workers=1) as app, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for case in all_cases():
            if not re.search(label, case.label):
                continue
            models = _written(case, bench.scratch / "inputs")
            print_row(case.label, *_measure(bench, app, page, case, models))
    shutil.rmtree(bench.scratch / "inputs")


def first_runs(bench: Bench) -> None:
    print_heading("The first command after installing", ["Case", "First, s", "Second, s"])
    for number, case in enumerate(all_cases()):
        if case.label.endswith((": tiny", ": 16 rows")):
            inputs = _written(case, bench.scratch / "inputs").full
            arguments = _arguments(case, inputs, bench.scratch / "command")
            kernels = str(bench.scratch / f"kernels{number}")
            times = (
                bench.time_command(*arguments, "--overwrite", NUMBA_CACHE_DIR=kernels) for _ in "12"
            )
            print_row(case.label, *(f"{seconds:.2f}" for seconds in times))
