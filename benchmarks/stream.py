"""A streamed merge beside a bare download of its inputs, from a Hub on loopback that is slowed."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Bench, print_heading, print_row
from benchmarks.inputs import transformer
from tests.mock_hub import COMMIT, MockHub

_BLOCKS_IN_1_GB = 10
_BYTES_PER_S, _LATENCY_S = 100e6, 0.05

# Each runs in a process of its own, and prints its peak memory last.
_DOWNLOAD = """
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

def fetch(url):
    with urlopen(url) as response:
        while response.read(1 << 20):
            pass

with ThreadPoolExecutor() as pool:
    list(pool.map(fetch, sys.argv[1:]))
"""
_COMMAND = "from ui.cli.main import main; main()"
_PEAK = (
    "import atexit, sys; from benchmarks.contenders import peak_mb; "
    "atexit.register(lambda: print(peak_mb()))\n"
)


def _run(program: str, arguments: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """The seconds and the peak megabytes of a whole process."""
    command, started = [sys.executable, "-c", _PEAK + program, *arguments], time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, float(done.stdout.split()[-1])


def streaming(bench: Bench) -> None:
    columns = ["Command", "Seconds", "x bare", "Requests", "Peak MB"]
    print_heading("Streaming two 1 GB models, at 100 MB/s and 50 ms a request", columns)
    merge = ["merge", "-o", str(bench.scratch / "streamed"), "--overwrite", "--stream"]
    with bench.models(transformer(_BLOCKS_IN_1_GB), "BF16", 2) as models, MockHub() as hub:
        files = [Path(name) for name in models.full]
        hub.publish("me/models", *files)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(bench.scratch / "hub")}
        urls = [f"{hub.url}/me/models/resolve/{COMMIT}/{file.name}" for file in files]
        references = [f"hf://me/models/{file.name}" for file in files]
        # This compiles the kernels, and has the mock hash its files.
        _run(_COMMAND, [*merge, *references], variables)
        hub.bytes_per_s, hub.latency_s = _BYTES_PER_S, _LATENCY_S
        bare_s, peak = min(_run(_DOWNLOAD, urls, variables) for _ in range(bench.repeats))
        print_row("bare download", f"{bare_s:.1f}", "1.00", str(len(urls)), f"{peak:.0f}")
        hub.ranges.clear()
        runs = (_run(_COMMAND, [*merge, *references], variables) for _ in range(bench.repeats))
        seconds, peak = min(runs)
        requests = str(len(hub.ranges) // bench.repeats)
        print_row(
            "merge --stream", f"{seconds:.1f}", f"{seconds / bare_s:.2f}", requests, f"{peak:.0f}"
        )
