"""Workers: huey's consumer polls a queue, runs the threads and stops them.

This adds what huey lacks: a lease, by which a job whose worker has died is seen to have failed,
and a child process for each thread, which can be killed.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from huey import Huey
from huey.consumer import Consumer
from huey.storage import BlackHoleStorage

from engine.errors import CancelledError, StudioError
from engine.jobs.child import Child, Follower
from engine.jobs.context import WorkerContext
from engine.jobs.record import Job, Lease, Outcome, Queue
from engine.jobs.store import Store, StoreError
from engine.jobs.sweeper import clear_leftovers
from engine.reports.render import printable
from engine.units import format_duration

# Runs a job spec, as `Child.call` does.
Runner = Callable[[str, Any, Follower], Any]

_POLL_S = 0.05
_RENEW_S = 0.3
_RETRY_S = 2  # after the store has not answered
_KEEP_GPU_S = 15 * 60  # then other programs get the card's memory back

_log = logging.getLogger(__name__)


@contextmanager
def repeating(action: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `action` in another thread, at once and then at intervals, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while True:
            try:
                action()
            except (StoreError, OSError) as error:
                _log.warning("%s", error)
            if ended.wait(interval_s):
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _RunningJob:
    """Carries a job's progress to the store, and a reason to stop it back to its child."""

    def __init__(self, context: WorkerContext, store: Store, job: Job) -> None:
        self._context, self._store, self._job = context, store, job
        self._text = "Starting"
        self._share: float | None = None
        self._deadline = time.monotonic() + job.limit_s
        self._cancelled = False

    def lease(self) -> Lease:
        ends = time.time() + self._context.deployment.lease_s
        return Lease(lease_ends=ends, text=self._text, share=self._share)

    def renew(self) -> None:
        with suppress(StoreError):  # the lease outlasts a short outage
            status = self._store.status(self._job.id)
            self._cancelled = status is None or status.cancelling
            if status:
                self._store.renew(self._job.id, self.lease())

    def follow(self, text: str, share: float | None) -> None:
        self._text, self._share = text, share
        if self._cancelled:
            raise CancelledError("Cancelled.")
        if self._context.stopping.is_set():
            raise StudioError("Interrupted: its worker was stopped. Run it again.")
        if time.monotonic() > self._deadline:
            raise StudioError(
                f"Stopped at the limit of {format_duration(self._job.limit_s)}. "
                "Choose a smaller job, or raise CONSENSUS_MAX_MINUTES."
            )


def _attempt(context: WorkerContext, job: Job, runner: Runner, follow: Follower) -> Outcome:
    spec = None
    try:
        spec = context.spec_for(job)
        return Outcome.model_validate(runner("run", spec.model_dump(mode="json"), follow))
    except CancelledError as error:
        return Outcome(state="cancelled", message=str(error))
    except StudioError as error:
        message = spec.hide(str(error)) if spec else str(error)
    except OSError as error:
        message = f"The worker could not start the job ({error.strerror}). Run it again."
    return Outcome(state="failed", message=printable(message))


def run_job(context: WorkerContext, store: Store, job: Job, runner: Runner) -> None:
    """Claim a job, run it and store its outcome. Does nothing if it has been claimed before."""
    running = _RunningJob(context, store, job)
    if not store.claim(job.id, running.lease()):
        return
    with repeating(running.renew, _RENEW_S):
        outcome = _attempt(context, job, runner, running.follow)
        clear_leftovers(context.paths, job)
        while True:
            with suppress(StoreError):
                if store.status(job.id):
                    store.end(job.id, outcome)
                return
            if context.stopping.wait(_RETRY_S):
                return


class _Workers(Huey):  # type: ignore[misc]
    """One queue, as huey's consumer sees it. Its messages are bare job ids, never pickles."""

    def __init__(self, context: WorkerContext, queue: Queue) -> None:
        # Results and cancellations are in the job's record, so huey stores none of its own.
        super().__init__(queue, results=False, storage_class=BlackHoleStorage)
        self._context, self._queue, self._store = context, queue, Store(context.deployment)
        self._thread = threading.local()  # its child, and when its last job ended
        self._lanes = [queue] if context.tokens is None else [queue, f"{queue}_token"]
        self._notice = ""
        self._job_task = self.task()(self._run)
        self.on_startup()(self._start_thread)
        self.on_shutdown()(self._end_thread)

    def announce(self) -> None:
        """Tell the app that this queue is served, and what this machine lacks."""
        ends = time.time() + self._context.deployment.lease_s
        self._store.announce(self._queue, Lease(lease_ends=ends, text=self._notice))

    def dequeue(self) -> Any:
        """Return the task for the next job of any lane that this process serves, or None."""
        if self._context.stopping.is_set():
            return None
        try:
            for lane in random.sample(self._lanes, len(self._lanes)):  # so that neither starves
                if job_id := self._store.dequeue(lane):
                    return self._job_task.s(job_id)
        except StoreError as error:
            _log.warning("%s", error)
            self._context.stopping.wait(_RETRY_S)
        if self._queue == "gpu" and time.time() > self._thread.last_job + _KEEP_GPU_S:
            self._thread.child.close()
        return None

    def _start_thread(self) -> None:
        thread = self._thread
        thread.child, thread.last_job = Child(self._context.child_module), 0.0

        def follow(*_: object) -> None:
            if self._context.stopping.is_set():
                thread.child.close()

        try:
            self._notice = thread.child.call("warm_up", self._queue, follow)
        except StudioError as error:
            self._notice = str(error)
        if not self._context.stopping.is_set():
            self.announce()

    def _end_thread(self) -> None:
        self._thread.child.close()

    def _run(self, job_id: str) -> None:
        if status := self._store.status(job_id):
            run_job(self._context, self._store, status.job, self._thread.child.call)
        self._thread.last_job = time.time()


class _Consumer(Consumer):  # type: ignore[misc]
    def _set_signal_handlers(self) -> None:
        """Signals are left to the program, which has several consumers and may serve pages."""


@contextmanager
def working(context: WorkerContext, counts: dict[Queue, int]) -> Iterator[None]:
    """Run this many workers for each queue until the block ends, which interrupts their jobs."""
    queues = [_Workers(context, queue) for queue, count in counts.items() if count]
    with ExitStack() as stack:
        for workers in queues:
            count = counts[workers.name]
            consumer = _Consumer(workers, count, initial_delay=_POLL_S, max_delay=_POLL_S)
            consumer.start()
            stack.callback(consumer.stop, graceful=True)
            stack.enter_context(repeating(workers.announce, context.deployment.lease_s / 3))
        stack.callback(context.stopping.set)  # it runs first, or `stop` would wait for the jobs
        yield
