"""Job records and queues, in huey's storage on SQLite or Redis.

A queue carries only ids, and a job is claimed atomically, so an id may be queued twice.
"""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from huey.storage import RedisStorage, SqliteStorage
from pydantic import BaseModel, ValidationError
from redis import ConnectionPool, RedisError

from engine.errors import StudioError, writing
from engine.jobs.deployment import Deployment
from engine.jobs.record import Job, Lease, Outcome, Queue, Status

Part = TypeVar("Part", bound=BaseModel)

_PARTS = ("job", "beat", "outcome", "cancel")  # "beat" is the lease
# Hub tokens are never stored, so their jobs wait in lanes that only the app's own workers serve.
_LANES = ("cpu", "cpu_token", "gpu", "gpu_token")
_TIMEOUT_S = 10
_DAMAGED = "Its record is damaged, so how it ended is not known. Run it again."

_log = logging.getLogger(__name__)


class StoreError(StudioError):
    """The store did not answer. A later attempt may succeed."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, RedisError) as error:
        cause = error if isinstance(error, sqlite3.Error) else f"Redis: {type(error).__name__}"
        raise StoreError(
            f"The job store does not answer ({cause}). "
            "Check the free disk space and CONSENSUS_REDIS_URL, and try again."
        ) from error


def _read(model: type[Part], data: bytes | None) -> Part | None:
    try:
        return model.model_validate_json(data) if data else None
    except ValidationError:
        return None


@cache
def _warn_once(job_id: str) -> None:
    _log.warning("Job %s is left alone: its record is damaged or from a later release.", job_id)


class _Storage:
    """One of huey's storages, by name. Its methods raise `StoreError` when they fail."""

    @_explained()
    def __init__(self, deployment: Deployment, name: str) -> None:
        if deployment.redis_url:
            url = deployment.redis_url.get_secret_value()
            try:
                pool = ConnectionPool.from_url(url, socket_timeout=_TIMEOUT_S)
            except ValueError:
                raise StudioError("CONSENSUS_REDIS_URL: give redis://HOST:PORT/0.") from None
            self._huey = RedisStorage(f"consensus_{name}", blocking=False, connection_pool=pool)
        else:
            file = str(deployment.data_dir / "jobs.db")
            self._huey = SqliteStorage(name, file, timeout=_TIMEOUT_S)
            # A sync at each renewal would wait behind a job's gigabytes. This cannot corrupt it.
            self._huey.sql("pragma synchronous = normal")

    def __getattr__(self, method: str) -> Any:
        return _explained()(getattr(self._huey, method))


class Store:
    """`_records` has the parts of each job. `_owners` lists all ids, `_open` the unfinished."""

    def __init__(self, deployment: Deployment) -> None:
        with writing(deployment.data_dir):
            deployment.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage = partial(_Storage, deployment)
        self._records, self._owners = storage("records"), storage("owners")
        self._open, self._notices = storage("open"), storage("notices")
        self._lanes = {lane: storage(lane) for lane in _LANES}
        self._open.result_store_size()  # so that a wrong address shows at once

    def add(self, job: Job) -> None:
        # The record comes last: after a kill before it, there is no job, rather than half of one.
        self._owners.put_data(job.id, job.owner.encode())
        self._open.put_data(job.id, job.queue.encode())
        self._records.put_data(f"{job.id}/job", job.model_dump_json().encode())

    def enqueue(self, job: Job) -> None:
        lane = f"{job.queue}_token" if job.needs_token else job.queue
        self._lanes[lane].enqueue(job.id.encode())

    def dequeue(self, lane: str) -> str | None:
        item = self._lanes[lane].dequeue()
        return item.decode(errors="replace") if item else None

    def enqueued(self) -> set[str]:
        items = (item for lane in self._lanes.values() for item in lane.enqueued_items())
        return {item.decode(errors="replace") for item in items}

    def claim(self, job_id: str, lease: Lease) -> bool:
        """Take a job's lease. Returns False if it has ever been taken before."""
        return bool(self._records.put_if_empty(f"{job_id}/beat", lease.model_dump_json().encode()))

    def renew(self, job_id: str, lease: Lease) -> None:
        self._records.put_data(f"{job_id}/beat", lease.model_dump_json().encode())

    def end(self, job_id: str, outcome: Outcome) -> None:
        self._records.put_data(f"{job_id}/outcome", outcome.model_dump_json().encode())
        self._open.delete_data(job_id)

    def ask_to_cancel(self, job_id: str) -> None:
        self._records.put_data(f"{job_id}/cancel", b"1")

    def remove(self, job_id: str) -> None:
        for part in _PARTS:
            self._records.delete_data(f"{job_id}/{part}")
        self._open.delete_data(job_id)
        self._owners.delete_data(job_id)

    def ids(self, owner: str | None = None) -> list[str]:
        owners = self._owners.result_items()
        ids = [key for key in owners if owner is None or owners[key].decode() == owner]
        return sorted(ids, reverse=True)

    def status(self, job_id: str) -> Status | None:
        if not job_id.isalnum():
            return None
        keys = [f"{job_id}/{part}" for part in _PARTS]
        record, lease, outcome, cancel = map(self._records.peek_many(keys).get, keys)
        job = _read(Job, record)
        if job is None or job.id != job_id:
            if record:
                _warn_once(job_id)
            return None
        # A damaged lease counts as lapsed, and a damaged outcome as a failure.
        lapsed = Lease(lease_ends=job.created) if lease else None
        lost = Outcome(state="failed", message=_DAMAGED, ended=job.created) if outcome else None
        return Status(
            job, _read(Lease, lease) or lapsed, _read(Outcome, outcome) or lost, bool(cancel)
        )

    def statuses(self, owner: str | None = None, most: int | None = None) -> list[Status]:
        """One owner's jobs, or all jobs, newest first."""
        return list(filter(None, map(self.status, self.ids(owner)[:most])))

    def unfinished(self) -> list[Status]:
        """Oldest first, and with those whose lease has lapsed."""
        return list(filter(None, map(self.status, sorted(self._open.result_items()))))

    def announce(self, queue: Queue, lease: Lease) -> None:
        """Say that a worker serves this queue, and what its machine can do."""
        self._notices.put_data(queue, lease.model_dump_json().encode())

    def notice(self, queue: Queue) -> Lease | None:
        return _read(Lease, self._notices.peek_many([queue]).get(queue))
