"""Making inputs, timing contenders in processes of their own, and printing tables."""

import json
import os
import subprocess
import sys
import time
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.inputs import Shapes, transformer, write_model
from tests.served import COMMAND

_RIVALS = ("torch==2.13.0", "mergekit==0.1.5", "sd-mecha==1.1.8")


@dataclass(frozen=True)
class Timing:
    """The best of several runs, with every sync switched off and with all of them."""

    unsynced_s: float
    synced_s: float
    peak_mb: float


@dataclass(frozen=True)
class Models:
    """Full-size inputs, and tiny ones of the same sort to warm up on."""

    full: list[str]
    tiny: list[str]

    def first(self, count: int) -> "Models":
        return Models(self.full[:count], self.tiny[:count])


@dataclass(frozen=True)
class Bench:
    """One run of the benchmarks."""

    scratch: Path
    rivals: Path  # their virtual environment
    repeats: int

    @contextmanager
    def models(
        self,
        shapes: Shapes,
        dtype: str,
        count: int,
        tiny: Shapes | None = None,
        spread: float = 0.1,
    ) -> Iterator[Models]:
        full, small = (
            [
                write_model(
                    self.scratch / f"{label}{i}.safetensors", layout, dtype, seed=i, spread=spread
                )
                for i in range(count)
            ]
            for label, layout in (("full", shapes), ("tiny", tiny or transformer(1, 64)))
        )
        yield Models(list(map(str, full)), list(map(str, small)))
        for path in (*full, *small):
            path.unlink()

    def time(self, name: str, models: Models, **options: Any) -> Timing:
        """With `cold`, the inputs leave the page cache before each run, and every run is synced.

        With `once` there is one run, which is synced. `keep` names a folder for its result."""
        is_rival = name in {"mergekit", "mergekit_extract", "sd_mecha"}
        python = self._rival_python() if is_rival else sys.executable
        run = {key: options.pop(key, None) for key in ("cold", "once", "keep")}
        run |= {"folder": str(self.scratch / "out"), "repeats": 1 if run["once"] else self.repeats}
        job = {"name": name, "inputs": models.full, "tiny": models.tiny, "options": options, **run}
        command = [str(python), "-m", "benchmarks.contenders", json.dumps(job)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
        return Timing(**json.loads(done.stdout.splitlines()[-1]))

    def time_command(self, *arguments: str, **variables: str) -> float:
        """One run of `consensus`, as a whole process."""
        started = time.perf_counter()
        subprocess.run(
            [COMMAND, *arguments], capture_output=True, check=True, env=os.environ | variables
        )
        return time.perf_counter() - started

    def _rival_python(self) -> Path:
        python, ready = self.rivals / "bin" / "python", self.rivals / "ready"
        if not ready.exists():
            venv.create(self.rivals, with_pip=True)
            subprocess.run(
                [python, "-m", "pip", "install", "-q", *_RIVALS], check=True, stdout=sys.stderr
            )
            ready.touch()
        return python


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


AGAINST_FLOOR = ("No sync, s", "x bare", "Synced, s", "x bare", "Peak MB")


def against_floor(timing: Timing, floor: Timing) -> list[str]:
    return [
        f"{timing.unsynced_s:.2f}",
        f"{timing.unsynced_s / floor.unsynced_s:.2f}",
        f"{timing.synced_s:.2f}",
        f"{timing.synced_s / floor.synced_s:.2f}",
        f"{timing.peak_mb:.0f}",
    ]
