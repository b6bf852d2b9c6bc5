"""The commands that concern the app's jobs."""

import time
from collections.abc import Sequence
from contextlib import suppress

from engine.errors import StudioError
from engine.jobs.context import WorkerContext
from engine.jobs.deployment import Deployment
from engine.jobs.paths import JobPaths
from engine.jobs.store import Store
from engine.jobs.sweeper import delete_job
from engine.jobs.worker import working
from engine.reports.section import Section
from ui.cli.console import say, show
from ui.operations import OPERATIONS


def work() -> None:
    deployment = Deployment.load()
    cpu, gpu = deployment.cpu_workers, deployment.gpu_workers
    context = WorkerContext(deployment, OPERATIONS, "ui.child")
    with working(context, {"cpu": cpu, "gpu": gpu}), suppress(KeyboardInterrupt):
        say(f"Waiting for jobs, with {cpu} CPU and {gpu} GPU workers. Ctrl-C stops.")
        while True:
            time.sleep(60)


def manage_jobs(to_delete: Sequence[str]) -> None:
    deployment = Deployment.load()
    store, paths = Store(deployment), JobPaths(deployment.data_dir, deployment.models_dir)
    for job_id in to_delete:
        if not ((status := store.status(job_id)) and status.ending):
            raise StudioError(f"{job_id}: no job with this id has ended. See `consensus jobs`.")
        delete_job(store, paths, status.job)
    table = [("Id", "Submitted", "Job", "Result", "State")]
    for status in store.statuses():
        job = status.job
        submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created))
        table.append((job.id, submitted, job.operation, job.options["output"], status.state))
    show([Section("Jobs", [f"Each has a folder, by its id, in {paths.jobs}."], table)])
