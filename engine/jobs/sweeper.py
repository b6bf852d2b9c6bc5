"""Recovery after a crash, and the deletion of expired jobs and uploads."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from engine.errors import StudioError
from engine.files.publish import clear_abandoned
from engine.jobs.paths import JobPaths
from engine.jobs.record import Job
from engine.jobs.store import Store

UPLOAD_HOURS = 24
_HOUR_S = 3600


def clear_stages(paths: JobPaths, job: Job) -> None:
    """Remove half-written files. Safe while the job runs, because those in use are locked."""
    clear_abandoned(paths.reports(job))
    with suppress(StudioError, OSError):
        target = paths.result_root(job) / job.options["output"]
        for folder in (target, target.parent):
            clear_abandoned(folder)


def clear_leftovers(paths: JobPaths, job: Job) -> None:
    shutil.rmtree(paths.downloads(job), ignore_errors=True)
    clear_stages(paths, job)


def delete_job(store: Store, paths: JobPaths, job: Job) -> None:
    """Delete a job's folder and record. Its files in the models folder stay."""
    clear_leftovers(paths, job)
    folder = paths.folder(job)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        raise StudioError("This job's files are in use. Wait for its downloads, and try again.")
    store.remove(job.id)


def _clear_older(folder: Path, age_s: float) -> None:
    for entry in folder.glob("*"):
        with suppress(OSError):
            # The same file uploaded again lands in the same folder, and renews only itself.
            newest = max(path.stat().st_mtime for path in (entry, *entry.glob("*")))
            if newest < time.time() - age_s:
                remove = shutil.rmtree if entry.is_dir() else Path.unlink
                remove(entry)


def mend(store: Store, paths: JobPaths, *, unqueued: Collection[str] = ()) -> None:
    """Queue lost jobs again, and clear up after jobs whose worker has died.

    Jobs of the `unqueued` queues are left to the web request that submitted them."""
    unfinished, enqueued = store.unfinished(), store.enqueued()
    for status in unfinished:
        job, ending = status.job, status.ending
        if status.state == "waiting" and job.id not in enqueued and job.queue not in unqueued:
            store.enqueue(job)  # a worker died between taking and claiming it
        elif ending and (status.outcome or ending.ended < time.time() - _HOUR_S):
            clear_leftovers(paths, job)
            store.end(job.id, ending)
        elif ending:
            clear_stages(paths, job)


def _clear_unrecorded(store: Store, paths: JobPaths) -> None:
    """A kill while a job was being accepted leaves links to its inputs, and no record.

    A folder with anything else in it stays: the store may have lost the record of a result."""
    known = set(store.ids())
    for folder in paths.jobs.glob("*"):
        with suppress(OSError):
            if folder.name in known or folder.stat().st_mtime > time.time() - _HOUR_S:
                continue
            if all(entry.name == "inputs" for entry in folder.iterdir()):
                shutil.rmtree(folder)


def expire(store: Store, paths: JobPaths) -> None:
    for status in store.statuses():
        job, ending = status.job, status.ending
        if job.keep_s and ending and ending.ended + job.keep_s < time.time():
            with suppress(StudioError):
                delete_job(store, paths, job)
    _clear_unrecorded(store, paths)
    _clear_older(paths.uploads, UPLOAD_HOURS * _HOUR_S)
    _clear_older(paths.incoming, _HOUR_S)
