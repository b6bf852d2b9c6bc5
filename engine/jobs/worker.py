"""Workers: huey's consumer polls a queue, runs the threads and stops them.

This adds what huey lacks: a lease, by which a job whose worker has died is seen to have failed,
and a child process for each thread, which can be killed.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huey import Huey
from huey.consumer import Consumer
from huey.storage import BlackHoleStorage

from engine.errors import CancelledError, StudioError
from engine.files.publish import clear_abandoned
from engine.files.references import scheme_of
from engine.files.source import Location
from engine.jobs.child import Child, Follower
from engine.jobs.deployment import Deployment
from engine.jobs.orders import Operations, Order, parse
from engine.jobs.places import KEPT_WITH_JOB, Places
from engine.jobs.record import Beat, Job, Outcome, Queue, lane_of
from engine.jobs.store import Store, StoreError
from engine.reports.render import printable
from engine.units import format_duration

# Runs an order, as `Child.call` does.
Runner = Callable[[str, Any, Follower], Any]

_POLL_S = 0.05
_RENEW_S = 0.3
_RETRY_S = 2  # after the store has not answered
_KEEP_GPU_S = 15 * 60  # then other programs get the card's memory back

_log = logging.getLogger(__name__)


@dataclass
class Site:
    """What the workers of one process share. Only the app's has `tokens`, by job."""

    deployment: Deployment
    operations: Operations
    child_module: str
    tokens: MutableMapping[str, str] | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    @property
    def places(self) -> Places:
        return Places(self.deployment.data_dir, self.deployment.models_dir)

    def order(self, operation: str, places: Mapping[Location, Location], **fields: Any) -> Order:
        """`places` are those of the references that have one."""
        chosen = {"model": self.deployment.edit_model, "lora": self.deployment.edit_lora}
        defaults = {
            name: path.absolute() if isinstance(path, Path) else path
            for name, path in chosen.items()
            if path and operation == "edit"
        }
        kept = [path for ref, path in places.items() if scheme_of(ref) in KEPT_WITH_JOB]
        hidden = [path.parent for path in (*kept, *defaults.values()) if isinstance(path, Path)]
        hidden += filter(None, [self.places.data, self.places.models])
        hidden += [fields["root"]] * (not fields.get("models"))
        return Order(operation=operation, places=places, defaults=defaults, hidden=hidden, **fields)

    def order_for(self, job: Job) -> Order:
        places, where = {}, self.places
        if not where.folder(job).is_dir():
            raise StudioError(
                "The worker cannot see this job's files. Give every machine the same storage as "
                "CONSENSUS_DATA_DIR."
            )
        if job.operation not in self.operations:
            raise StudioError(f"The worker has no job named {job.operation!r}. Upgrade it.")
        for reference in parse(self.operations[job.operation], job.options).paths():
            if scheme_of(reference) in KEPT_WITH_JOB:
                places[reference] = where.kept_input(job, reference)
            elif scheme_of(reference) == "models":
                places[reference] = where.in_models(reference)
        token = (self.tokens or {}).pop(job.id, None)
        if job.needs_token and not token:
            raise StudioError(
                "The app has restarted, and Hub tokens are never stored. "
                "Enter yours again, and run the job again."
            )
        return self.order(
            job.operation,
            places,
            options=job.options,
            token=token or (False if job.shared else None),
            root=where.result_root(job),
            models=where.models if job.shelf else None,
            reports=where.reports(job),
            downloads=where.downloads(job) if job.shared else None,
        )


def clear_stages(places: Places, job: Job) -> None:
    """Safe even while the job runs, because a stage that is in use is locked."""
    clear_abandoned(places.reports(job))
    with suppress(StudioError, OSError):
        target = places.result_root(job) / job.options["output"]
        for folder in (target, target.parent):
            clear_abandoned(folder)


def clear_leftovers(places: Places, job: Job) -> None:
    shutil.rmtree(places.downloads(job), ignore_errors=True)
    clear_stages(places, job)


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

    def __init__(self, site: Site, store: Store, job: Job) -> None:
        self._site, self._store, self._job = site, store, job
        self._text = "Starting"
        self._share: float | None = None
        self._deadline = time.monotonic() + job.limit_s
        self._cancelled = False

    def lease(self) -> Beat:
        ends = time.time() + self._site.deployment.lease_s
        return Beat(lease_ends=ends, text=self._text, share=self._share)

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
        if self._site.stopping.is_set():
            raise StudioError("Interrupted: its worker was stopped. Run it again.")
        if time.monotonic() > self._deadline:
            raise StudioError(
                f"Stopped at the limit of {format_duration(self._job.limit_s)}. "
                "Choose a smaller job, or raise CONSENSUS_MAX_MINUTES."
            )


def run_job(site: Site, store: Store, job: Job, runner: Runner) -> None:
    """Claim a job, run it and store its outcome. Does nothing if it has been claimed before."""
    running = _RunningJob(site, store, job)
    if not store.claim(job.id, running.lease()):
        return
    with repeating(running.renew, _RENEW_S):
        try:
            order = site.order_for(job).model_dump(mode="json")
            outcome = Outcome.model_validate(runner("run", order, running.follow))
        except CancelledError as error:
            outcome = Outcome(state="cancelled", message=str(error))
        except StudioError as error:
            outcome = Outcome(state="failed", message=printable(str(error)))
        except OSError as error:
            message = f"The worker could not start the job ({error.strerror}). Run it again."
            outcome = Outcome(state="failed", message=message)
        clear_leftovers(site.places, job)
        while True:
            with suppress(StoreError):
                if store.status(job.id):
                    store.end(job.id, outcome)
                return
            if site.stopping.wait(_RETRY_S):
                return


class _Workers(Huey):  # type: ignore[misc]
    """One queue, as huey's consumer sees it. Its messages are bare job ids, never pickles."""

    def __init__(self, site: Site, queue: Queue) -> None:
        # Results and cancellations are in the job's record, so huey stores none of its own.
        super().__init__(queue, results=False, storage_class=BlackHoleStorage)
        self._site, self._queue, self._store = site, queue, Store(site.deployment)
        self._thread = threading.local()  # its child, its lanes, and when its last job ended
        self._notice = ""
        self._job_task = self.task()(self._run)
        self.on_startup()(self._start_thread)
        self.on_shutdown()(self._end_thread)

    def announce(self) -> None:
        """Tell the app that this queue is served, and what this machine lacks."""
        ends = time.time() + self._site.deployment.lease_s
        self._store.announce(self._queue, Beat(lease_ends=ends, text=self._notice))

    def dequeue(self) -> Any:
        """Return the task for the next job of any lane that this process serves, or None."""
        thread = self._thread
        if self._site.stopping.is_set():
            return None
        try:
            thread.lanes.reverse()  # so that neither starves
            for lane in thread.lanes:
                if job_id := self._store.dequeue(lane):
                    return self._job_task.s(job_id)
        except StoreError as error:
            _log.warning("%s", error)
            self._site.stopping.wait(_RETRY_S)
        if self._queue == "gpu" and time.time() > thread.last_job + _KEEP_GPU_S:
            thread.child.close()
        return None

    def _start_thread(self) -> None:
        thread = self._thread
        thread.child, thread.last_job = Child(self._site.child_module), 0.0
        thread.lanes = [lane_of(self._queue, with_token=False)]
        if self._site.tokens is not None:
            thread.lanes.append(lane_of(self._queue, with_token=True))

        def follow(*_: object) -> None:
            if self._site.stopping.is_set():
                thread.child.close()

        try:
            self._notice = thread.child.call("warm_up", self._queue, follow)
        except StudioError as error:
            self._notice = str(error)
        if not self._site.stopping.is_set():
            self.announce()

    def _end_thread(self) -> None:
        self._thread.child.close()

    def _run(self, job_id: str) -> None:
        if status := self._store.status(job_id):
            run_job(self._site, self._store, status.job, self._thread.child.call)
        self._thread.last_job = time.time()


class _Consumer(Consumer):  # type: ignore[misc]
    def _set_signal_handlers(self) -> None:
        """Signals are left to the program, which has several consumers and may serve pages."""


@contextmanager
def working(site: Site, counts: dict[Queue, int]) -> Iterator[None]:
    """Run this many workers for each queue until the block ends, which interrupts their jobs."""
    queues = [_Workers(site, queue) for queue, count in counts.items() if count]
    with ExitStack() as stack:
        for workers in queues:
            count = counts[workers.name]
            consumer = _Consumer(workers, count, initial_delay=_POLL_S, max_delay=_POLL_S)
            consumer.start()
            stack.callback(consumer.stop, graceful=True)
            stack.enter_context(repeating(workers.announce, site.deployment.lease_s / 3))
        stack.callback(site.stopping.set)  # it runs first, or `stop` would wait for the jobs
        yield
