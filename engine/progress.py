"""How far a job is."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from engine.units import format_bytes, format_duration


@dataclass(frozen=True)
class Progress:
    """`done` of `total` within one stage. A total of 0 is not known."""

    stage: str
    done: int = 0
    total: int = 0
    unit: Literal["bytes", "steps", "frames"] = "bytes"


# Called often while a job runs. It cancels the job by raising `CancelledError`.
Watcher = Callable[[Progress], None]


def unwatched(_: Progress) -> None:
    """The watcher for a job that nobody follows."""


class Pace:
    """Puts progress into words, with the rate and the time left since its stage began."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._first, self._started = clock, Progress(""), 0.0

    def describe(self, progress: Progress) -> str:
        if progress.stage != self._first.stage or progress.done < self._first.done:
            self._first, self._started = progress, self._clock()
        if progress.done >= progress.total:
            return progress.stage
        in_bytes = progress.unit == "bytes"
        done, total = map(format_bytes if in_bytes else str, (progress.done, progress.total))
        text = f"{progress.stage}: {done} of {total}" + ("" if in_bytes else f" {progress.unit}")
        if progress.done > self._first.done and (spent_s := self._clock() - self._started):
            rate = (progress.done - self._first.done) / spent_s
            text += f", {format_bytes(rate)}/s" if in_bytes else ""
            text += f", {format_duration((progress.total - progress.done) / rate)} left"
        return text
