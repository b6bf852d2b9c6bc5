"""Runs any plan: on all cores, with progress, cancelling, and the retry on the CPU."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import psutil
from threadpoolctl import threadpool_limits

from engine.execution.devices import Processor, cpu_processor, open_processor
from engine.execution.plan import Plan, R, Step, Unit
from engine.execution.workspace import Workspace
from engine.files.publish import Destination, sync_files
from engine.files.reader import Reader, check_unchanged, read_whole
from engine.files.source import Range, local_file
from engine.files.stream import Stream
from engine.progress import Progress, Watcher, unwatched
from engine.reports.report import Run
from engine.reports.section import Document

_POLL_S = 0.1
_WORTH_THREADS_BYTES = 30_000  # written by a step, on average
_STREAMING_THREADS = 4  # outrun any connection, and more would each hold blocks of their own


def count_cores() -> int:
    """The cores that this process may use."""
    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")  # macOS has none
    return len(process.cpu_affinity()) if has_affinity else psutil.cpu_count() or 1


def _ranges(step: Step) -> Iterator[Range]:
    for tensor in filter(None, step.reads):
        yield from tensor.ranges()


class _Crew:
    """Threads that take a plan's units in order."""

    def __init__(self, plan: Plan[Any], processor: Processor, parts: dict[Path, Path]) -> None:
        self._plan, self._processor, self._parts = plan, processor, parts
        self._total = sum(file.size_bytes - len(file.head) for file in plan.files)
        threads = min(count_cores(), processor.max_threads, plan.options.max_threads)
        # Tiny steps are Python's work, and threads that compete for it slow each other down.
        is_tiny = len(plan.steps) > 100 and self._total < _WORTH_THREADS_BYTES * len(plan.steps)
        if is_tiny and not plan.options.computes_much:
            threads = 1
        streams = plan.options.lazy_load and not all(map(local_file, plan.sources))
        self._stream = Stream(map(_ranges, plan.steps) if streams else ())
        sources = self._stream.sources if plan.options.lazy_load else read_whole(plan.sources)
        if streams:
            threads = min(threads, _STREAMING_THREADS)
        places = [(parts[file.path], file.offsets) for file in plan.files]
        self._spaces = [Workspace(Reader(sources), places, processor) for _ in range(threads)]
        self._step_of = dict.fromkeys(self._spaces, 0)
        self._units = self._all_units()
        self._taking, self._stop = threading.Lock(), threading.Event()
        self.retried: set[str] = set()

    def run(self, watch: Watcher) -> None:
        total = self._total
        # Every core has a thread of ours, so matrix products must not start their own.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(len(self._spaces) + 1) as pool:
            try:
                flusher = pool.submit(self._flush)
                running = {flusher, *(pool.submit(self._work, space) for space in self._spaces)}
                while running - {flusher}:
                    finished, running = wait(running, _POLL_S, FIRST_COMPLETED)
                    for future in finished:
                        future.result()
                    done = sum(space.written_bytes for space in self._spaces)
                    watch(
                        Progress("Working" if done < total else "Waiting for the disk", done, total)
                    )
            finally:
                self._stop.set()
                self._stream.close()
        flusher.result()
        if done != total:
            raise RuntimeError(f"the plan has {total} bytes, but its steps wrote {done}")

    def _flush(self) -> None:
        """Keep the disk busy meanwhile. Left alone, it would start only at the final sync."""
        while not self._stop.wait(_POLL_S):
            sync_files(self._parts.values())

    def _all_units(self) -> Iterator[tuple[int, Unit]]:
        for number, step in enumerate(self._plan.steps):
            if self._plan.options.force_clear_cache:
                self._processor.release_memory()
            for unit in step.units(self._processor.tile_bytes):
                yield number, unit

    def _work(self, space: Workspace) -> None:
        with closing(space):
            while not self._stop.is_set():
                with self._taking:
                    taken = next(self._units, None)
                if taken is None:
                    return
                number, unit = taken
                if self._stream.sources:
                    self._step_of[space] = number
                    self._stream.reached(min(self._step_of.values()))
                self._run_unit(self._plan.steps[number].name, unit, space)

    def _run_unit(self, layer: str, unit: Unit, space: Workspace) -> None:
        written = space.written_bytes
        try:
            unit(space)
        except self._processor.out_of_memory:
            pass  # retried below, once the error no longer holds the failed tensors
        else:
            return
        self._processor.release_memory()
        self.retried.add(layer)
        space.processor, space.written_bytes = cpu_processor(), written
        unit(space)
        space.processor = self._processor


def execute(plan: Plan[R], watch: Watcher = unwatched, processor: Processor | None = None) -> R:
    """Write and publish a plan's files. If anything fails, nothing is published."""
    processor = processor or open_processor(plan.options.device)
    if plan.refine:
        plan = plan.refine(watch)
    started = time.perf_counter() - plan.planning_s
    with plan.destination.staged() as parts:
        for file in plan.files:
            with parts[file.path].open("r+b") as part:
                part.write(file.head)
        crew = _Crew(plan, processor, parts)
        crew.run(watch)
        check_unchanged(plan.sources)
        report = plan.report()
        plan.destination.publish(parts)
    run = Run(seconds=time.perf_counter() - started, retried_on_cpu=sorted(crew.retried))
    return report.model_copy(update={"run": run})


@dataclass(frozen=True)
class PlannedTask(Generic[R]):
    """A plan as a task."""

    plan: Plan[R]
    describe: Callable[[R], Document]

    @property
    def destination(self) -> Destination:
        return self.plan.destination

    def preview(self) -> Document:
        return self.describe(self.plan.report())

    def run(self, watch: Watcher) -> Document:
        return self.describe(execute(self.plan, watch))
