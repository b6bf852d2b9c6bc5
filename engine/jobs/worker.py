"""Workers take jobs from a queue, hold their lease, and have a child process do the work."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import CancelledError, StudioError
from engine.files.hub import is_on_hub, scheme_of
from engine.files.publish import clear_abandoned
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

_POLL_S, _BEAT_S = 0.2, 0.3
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
    arrivals: threading.Condition = field(default_factory=threading.Condition)

    @property
    def places(self) -> Places:
        return Places(self.deployment.data_dir, self.deployment.models_dir)

    def order(self, operation: str, places: dict[Path, Path], **fields: Any) -> Order:
        """`places` are those of the references that have one."""
        chosen = {"model": self.deployment.edit_model, "lora": self.deployment.edit_lora}
        defaults = {
            name: path if is_on_hub(path) else path.absolute()
            for name, path in chosen.items()
            if path and operation == "edit"
        }
        hidden = [path.parent for ref, path in places.items() if scheme_of(ref) in KEPT_WITH_JOB]
        hidden += [path.parent for path in defaults.values() if not is_on_hub(path)]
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


class _Lease:
    """Renewed by a thread of its own, so that it lapses only when this process is gone."""

    def __init__(self, site: Site, store: Store, job: Job) -> None:
        self._site, self._store, self._job = site, store, job
        self._progress: tuple[str, float | None] = "Starting", None
        self._deadline, self._cancelled = time.monotonic() + job.limit_s, False

    def beat(self) -> Beat:
        ends = time.time() + self._site.deployment.lease_s
        return Beat(lease_ends=ends, text=self._progress[0], share=self._progress[1])

    def follow(self, text: str, share: float | None) -> None:
        self._progress = text, share
        if self._cancelled:
            raise CancelledError("Cancelled.")
        if self._site.stopping.is_set():
            raise StudioError("Interrupted: its worker was stopped. Run it again.")
        if time.monotonic() > self._deadline:
            raise StudioError(
                f"Stopped at the limit of {format_duration(self._job.limit_s)}. "
                "Choose a smaller job, or raise CONSENSUS_MAX_MINUTES."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        over = threading.Event()

        def renew() -> None:
            while not over.wait(_BEAT_S):
                with suppress(StoreError):
                    status = self._store.status(self._job.id)
                    self._cancelled = status is None or status.cancelling
                    if status:
                        self._store.renew(self._job.id, self.beat())
                    _announce(self._site, self._store, self._job.queue)

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()


def _announce(site: Site, store: Store, queue: Queue, text: str | None = None) -> None:
    now, lease_s, last = time.time(), site.deployment.lease_s, store.notice(queue)
    if text is not None or not last or last.lease_ends < now + lease_s / 2:
        text = (last.text if last else "") if text is None else text
        store.announce(queue, Beat(lease_ends=now + lease_s, text=text))


def attend(site: Site, store: Store, job: Job, runner: Runner) -> None:
    """Run a job to its end, unless someone else has claimed it."""
    lease = _Lease(site, store, job)
    if not store.claim(job.id, lease.beat()):
        return
    with lease.held():
        try:
            order = site.order_for(job).model_dump(mode="json")
            outcome = Outcome.model_validate(runner("run", order, lease.follow))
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
            if site.stopping.wait(1):
                return


class Worker(threading.Thread):
    def __init__(self, site: Site, queue: Queue) -> None:
        super().__init__(daemon=True)
        self._site, self._queue, self._store = site, queue, Store(site.deployment)
        kinds = (False,) if site.tokens is None else (True, False)
        self._lanes = [lane_of(queue, with_token=kind) for kind in kinds]
        self._child, self._last_job = Child(site.child_module), 0.0

    def run(self) -> None:
        with closing(self._child):
            notice: str | None = self._warm_up()
            while not self._site.stopping.is_set():
                try:
                    _announce(self._site, self._store, self._queue, notice)
                    notice = None
                    if not self._take_job():
                        self._idle()
                except StoreError as error:
                    _log.warning("%s", error)
                    self._site.stopping.wait(2)

    def _warm_up(self) -> str:
        """Load what jobs will need, and learn what this machine lacks."""

        def follow(*_: object) -> None:
            if self._site.stopping.is_set():
                self._child.close()

        try:
            return str(self._child.call("warm_up", self._queue, follow))
        except StudioError as error:
            return str(error)

    def _take_job(self) -> bool:
        for lane in self._lanes:
            if job_id := self._store.dequeue(lane):
                if status := self._store.status(job_id):
                    attend(self._site, self._store, status.job, self._child.call)
                self._last_job = time.time()
                self._lanes.reverse()  # so that neither lane starves
                return True
        return False

    def _idle(self) -> None:
        if self._queue == "gpu" and time.time() > self._last_job + _KEEP_GPU_S:
            self._child.close()
        with self._site.arrivals:
            self._site.arrivals.wait(_POLL_S)


@contextmanager
def working(site: Site, counts: dict[Queue, int]) -> Iterator[None]:
    """Workers run within the block. What they are doing when it ends is interrupted."""
    workers = [Worker(site, queue) for queue, count in counts.items() for _ in range(count)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        site.stopping.set()
        for worker in workers:
            worker.join()
