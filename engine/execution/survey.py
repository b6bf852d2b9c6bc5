"""Looking at the inputs' values before a result's header can be laid out."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from threadpoolctl import threadpool_limits

from engine.execution.devices import cpu_processor
from engine.execution.executor import count_cores
from engine.execution.workspace import Workspace
from engine.files.reader import Reader
from engine.progress import Progress, Watcher

Item = TypeVar("Item")
Finding = TypeVar("Finding")

_POLL_S = 0.1


def survey(
    stage: str,
    look: Callable[[Item, Workspace], Finding],
    items: Sequence[Item],
    watch: Watcher,
    max_threads: int,
) -> list[Finding]:
    """Call `look` for each item, on several threads, with a workspace that has no outputs."""
    processor = cpu_processor()
    spaces: dict[int, Workspace] = {}

    def run(item: Item) -> Finding:
        thread = threading.get_ident()
        if thread not in spaces:
            spaces[thread] = Workspace(Reader({}), [], processor)
        return look(item, spaces[thread])

    pool = ThreadPoolExecutor(min(count_cores(), max_threads))
    with threadpool_limits(1, "blas"):
        try:
            findings: list[Finding] = []
            for future in [pool.submit(run, item) for item in items]:
                while wait([future], _POLL_S).not_done:
                    watch(Progress(stage, len(findings), len(items), "steps"))
                findings.append(future.result())
            return findings
        finally:
            pool.shutdown(cancel_futures=True)
            for space in spaces.values():
                space.close()
