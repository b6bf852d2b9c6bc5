"""The app through its HTTP API and a browser, idle and under load."""

import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from playwright.sync_api import expect, sync_playwright

from benchmarks.harness import Bench, print_heading, print_row
from benchmarks.inputs import transformer
from tests.served import App, Caller

_VISITORS = 20


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _merge(caller: Caller, inputs: list[str]) -> Any:
    return caller.wait(caller("submit", "merge", {"inputs": inputs, "output": "mix"}), ["done"])


def _download(app: App, job: Any) -> None:
    response, buffer = app.get(job["files"]["mix.safetensors"]), bytearray(1 << 20)
    while response.readinto(buffer):
        pass


def _under_load(app: App, inputs: list[str], finished: Any) -> dict[str, list[float]]:
    """Times of answers while large merges and downloads follow each other without a pause."""
    over, merger, asker = threading.Event(), Caller(app.url), Caller(app.url)

    def repeat(action: Callable[[], object]) -> None:
        while not over.is_set():
            action()

    questions: dict[str, Callable[[], object]] = {
        "the page": lambda: app.get("/").read(),
        "a list of jobs": partial(asker, "jobs"),
    }
    times: dict[str, list[float]] = {name: [] for name in questions}
    with ThreadPoolExecutor(2) as pool:
        merging = pool.submit(repeat, lambda: merger("delete", _merge(merger, inputs)["id"]))
        fetching = pool.submit(repeat, partial(_download, app, finished))
        for _ in range(100):
            for name, question in questions.items():
                times[name].append(_seconds(question))
        over.set()
    merging.result()
    fetching.result()
    return times


def _in_browser(app: App, inputs: list[str], repeats: int) -> float:
    """From the click until the download link shows."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(app.url)
        for path in inputs:
            page.get_by_label("Models to merge").fill(path)
            page.keyboard.press("Enter")
        times = []
        for number in range(repeats):
            page.get_by_label("Name of the result").first.fill(f"mix{number}")
            page.keyboard.press("Tab")
            expect(page.locator("#merge-check")).to_contain_text(f"mix{number}")
            started = time.perf_counter()
            page.locator("#merge-start").dispatch_event("click")
            page.wait_for_function(
                f"document.querySelector('a[href$=\"mix{number}.safetensors\"]')"
            )
            times.append(time.perf_counter() - started)
            next(app.data.glob(f"jobs/*/result/mix{number}.safetensors")).unlink()
        return min(times)


def serving(bench: Bench) -> None:
    print_heading("The app", ["Action", "Seconds"])
    with bench.models(transformer(20), "BF16", 2) as models, App(bench.scratch / "app") as app:
        caller = Caller(app.url)
        small, large = caller.upload(*models.tiny), models.full
        finished = _merge(caller, large)
        actions: dict[str, Callable[[], object]] = {
            "API: merge two tiny files, from submitting to finished": partial(
                _merge, caller, small
            ),
            "API: merge two 2 GB files": lambda: caller("delete", _merge(caller, large)["id"]),
            "API: upload 2 GB": partial(caller.upload, large[0]),
            "Download 2 GB": partial(_download, app, finished),
        }
        for label, action in actions.items():
            print_row(label, f"{min(_seconds(action) for _ in range(bench.repeats)):.2f}")
        if shutil.which("chromium"):
            for label, inputs in (("tiny", models.tiny), ("2 GB", large)):
                seconds = _in_browser(app, inputs, bench.repeats)
                print_row(f"Browser: merge two {label} files, from click to link", f"{seconds:.2f}")
        callers = [Caller(app.url) for _ in range(_VISITORS)]
        with ThreadPoolExecutor(_VISITORS) as pool:
            seconds = _seconds(lambda: list(pool.map(partial(_merge, inputs=small), callers)))
        print_row(
            f"API: {_VISITORS} visitors' tiny merges at once, until the last", f"{seconds:.2f}"
        )
        for name, times in _under_load(app, large, finished).items():
            label = f"During 2 GB merges and downloads: {name}, 95th percentile"
            print_row(label, f"{np.percentile(times, 95):.3f}")
    shutil.rmtree(app.data)
