"""All that a visitor can do with jobs. Whose they are is checked here, and nowhere else."""

import hashlib
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

from engine.errors import StudioError, writing
from engine.files.names import SAFETENSORS_SUFFIXES, is_printable
from engine.files.references import is_on_hub, parts_of, scheme_of
from engine.files.source import Location
from engine.jobs import sweeper
from engine.jobs.child import Child
from engine.jobs.context import WorkerContext, hub_token
from engine.jobs.paths import KEPT_WITH_JOB, check_name, hide_folders, inside, link
from engine.jobs.record import Job, Lease, Outcome, Queue, Status
from engine.jobs.spec import Check, JobSpec, parse
from engine.jobs.store import Store
from engine.jobs.worker import Runner, repeating, run_job, working
from engine.tasks import Request

_CHECKERS, _CHECK_S = 3, 120
_MEND_S, _EXPIRE_S = 5, 300


@dataclass(frozen=True)
class Visitor:
    """`owner` is a hash of their login or key, and `token` is their Hub token."""

    owner: str
    token: str = field(default="", repr=False)

    @classmethod
    def of(cls, identity: str, token: str = "") -> "Visitor":
        return cls(hashlib.sha256(identity.encode(errors="replace")).hexdigest(), token.strip())


class Service:
    """`example` writes the example of a name. `in_request` runs GPU jobs in place of workers."""

    def __init__(
        self,
        context: WorkerContext,
        example: Callable[[str], Path | None],
        in_request: Runner | None = None,
    ) -> None:
        self.context, self.deployment, self.paths = context, context.deployment, context.paths
        self.store, self._example, self._in_request = Store(context.deployment), example, in_request
        self._tokens = context.tokens = {}
        self._unqueued = ["gpu"] if in_request else []
        self._submitting = threading.Lock()
        self._children = [Child(context.child_module) for _ in range(_CHECKERS)]
        self._checkers: LifoQueue[Child] = LifoQueue()  # the warmest is used first
        for child in self._children:
            self._checkers.put(child)
        gpu_workers = 0 if in_request else self.deployment.gpu_workers
        self._workers: dict[Queue, int] = {"cpu": self.deployment.cpu_workers, "gpu": gpu_workers}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the workers and the sweeper until the block ends."""
        mend = partial(sweeper.mend, self.store, self.paths, unqueued=self._unqueued)
        expire = partial(sweeper.expire, self.store, self.paths)
        threading.Thread(target=self._warm_up, daemon=True).start()
        with ExitStack() as stack:
            for child in self._children:
                stack.callback(child.close)
            stack.enter_context(repeating(mend, _MEND_S))
            stack.enter_context(repeating(expire, _EXPIRE_S))
            stack.enter_context(working(self.context, self._workers))
            yield

    def _ask(self, name: str, argument: Any) -> Any:
        """Have a child answer at once. This process never opens a visitor's file."""
        child = self._checkers.get()
        deadline = time.monotonic() + _CHECK_S

        def follow(*_: object) -> None:
            if time.monotonic() > deadline:
                raise StudioError(f"The inputs did not answer within {_CHECK_S} s. Try again.")

        try:
            return child.call(name, argument, follow)
        finally:
            self._checkers.put(child)

    def ask_about(self, visitor: Visitor, name: str, reference: Location, **more: Any) -> Any:
        """Have a child look at one of the visitor's inputs."""
        path = self.locate(visitor, reference)
        token = hub_token(visitor.token, shared=self.deployment.shared)
        try:
            return self._ask(name, {"path": str(path), "token": token, **more})
        except StudioError as error:
            folders = [path.parent] if isinstance(path, Path) else []
            raise StudioError(hide_folders(str(error), folders)) from error

    def locate(self, visitor: Visitor, reference: Location) -> Location:
        """Where an input is, if this visitor may name it."""
        scheme, parts = scheme_of(reference), parts_of(reference)
        is_full_path = isinstance(reference, Path) and reference.is_absolute()
        if is_on_hub(reference) or (is_full_path and not self.deployment.shared):
            return reference
        if scheme == "models":
            return self.paths.in_models(reference)
        if scheme == "upload" and len(parts) > 1:
            path = inside(self.paths.uploads, parts)
        elif scheme == "example" and len(parts) == 1:
            path = self._example(parts[0])
        elif scheme == "job" and parts:
            status, name = self.status(visitor, parts[0]), "/".join(parts[1:])
            if any(f"{file}/".startswith(f"{name}/") for file in self.paths.results(status)):
                return self.paths.result_root(status.job) / name
            raise StudioError(f"{reference}: that job has no such result. Choose from the list.")
        else:
            ways = "" if self.deployment.shared else ", a full path"
            raise StudioError(
                f"{reference}: names no input. Upload it, choose from the list, "
                f"or give hf://owner/repo/path{ways}."
            )
        if path is None or not path.exists():
            raise StudioError(
                f"{reference.name}: is not here any more; uploads are kept for "
                f"{sweeper.UPLOAD_HOURS} hours. Add it again."
            )
        return path

    def _draft(
        self, visitor: Visitor, operation: str, options: Mapping[str, Any], like: Job | None = None
    ) -> JobSpec:
        """The spec of a job yet to be checked. `like` is an earlier job with the same inputs."""
        if operation not in self.context.operations:
            known = ", ".join(self.context.operations)
            raise StudioError(f"There is no job named {operation!r}. Choose one of: {known}.")
        request = parse(self.context.operations[operation], options)
        self._admit(request)
        locations: dict[Location, Location] = {}
        for reference in request.paths():
            if like and scheme_of(reference) in KEPT_WITH_JOB:
                locations[reference] = self.paths.kept_input(like, reference)
            else:
                locations[reference] = self.locate(visitor, reference)
        keep_hours = self.deployment.keep_hours
        job = Job(
            owner=visitor.owner,
            operation=operation,
            options=request.serialised(),
            shared=self.deployment.shared,
            limit_s=60 * self.deployment.max_minutes,
            keep_s=keep_hours and 3600 * keep_hours,
        )
        return self.context.spec(job, locations, visitor.token)

    def check(self, visitor: Visitor, operation: str, options: Mapping[str, Any]) -> Check:
        try:
            return self._check(self._draft(visitor, operation, options))
        except StudioError as error:
            return Check(refusal=str(error))

    def submit(
        self, visitor: Visitor, operation: str, options: Mapping[str, Any], like: Job | None = None
    ) -> Job:
        self._require_room(visitor)
        spec = self._draft(visitor, operation, options, like)
        found = self._check(spec)
        if found.refusal:
            raise StudioError(found.refusal)
        fields = spec.job.model_dump(exclude={"id", "created"})  # its age counts from now
        fields["options"]["output"] = found.output
        fields["needs_token"] = bool(visitor.token and found.uses_hub)
        job = Job(**fields | {"queue": found.queue, "shelf": found.shelf})
        if job.needs_token and not (self._workers[job.queue] or job.queue in self._unqueued):
            raise StudioError(
                "This job would run on another machine, and Hub tokens never leave this one. "
                "Clear the token, and use public or uploaded inputs."
            )
        self._accept(visitor, job, spec)
        return job

    def attend(self, job: Job) -> None:
        """Run a job in this thread, if it is one that only its visitor's request can run."""
        if self._in_request and job.queue in self._unqueued:
            run_job(self.context, self.store, job, self._in_request)

    def again(self, visitor: Visitor, job_id: str) -> Job:
        job = self.status(visitor, job_id).job
        return self.submit(visitor, job.operation, job.options, like=job)

    def find(self, visitor: Visitor, job_id: str) -> Status | None:
        status = self.store.status(job_id)
        return status if status and status.job.owner == visitor.owner else None

    def status(self, visitor: Visitor, job_id: str) -> Status:
        if status := self.find(visitor, job_id):
            return status
        raise StudioError("You have no such job. It may have expired or been deleted.")

    def jobs(self, visitor: Visitor, most: int | None = None) -> list[Status]:
        return self.store.statuses(visitor.owner, most)

    def references(self, status: Status, suffix: str = ".safetensors") -> list[str]:
        """References to a job's results. A folder with a configuration counts as one."""
        files = self.paths.results(status)
        endings = SAFETENSORS_SUFFIXES if suffix in SAFETENSORS_SUFFIXES else suffix
        names = [name for name in files if name.lower().endswith(endings)]
        if names and (configs := [name for name in files if name.endswith(".json")]):
            depth = min(name.count("/") for name in configs)
            names = sorted({n.rpartition("/")[0] for n in configs if n.count("/") == depth})
        return [f"job://{status.job.id}/{name}" for name in names]

    def opened_by(self, key: str) -> Status | None:
        """The job whose downloads this key opens, for anyone who has it."""
        job_id, _, secret = key.partition("-")
        status = self.store.status(job_id)
        right = status and secrets.compare_digest(secret.encode(), status.job.secret.encode())
        return status if right else None

    def position(self, job: Job) -> int:
        """Its place among the waiting jobs of its queue, from 1."""
        waiting = (status.job for status in self.store.unfinished() if status.state == "waiting")
        return 1 + sum(other.queue == job.queue and other.id < job.id for other in waiting)

    def notice(self, queue: Queue) -> str:
        """Why this queue's jobs may not run, or nothing."""
        if queue in self._unqueued:
            return ""
        lease = self.store.notice(queue)
        if self._workers[queue] or (lease and lease.lease_ends > time.time()):
            return lease.text if lease else ""
        return f"No worker takes {queue.upper()} jobs now. They wait for `consensus worker`."

    def cancel(self, visitor: Visitor, job_id: str) -> None:
        if self.status(visitor, job_id).ending:
            return
        if self.store.claim(job_id, Lease(lease_ends=time.time() + self.deployment.lease_s)):
            self._tokens.pop(job_id, None)
            self.store.end(job_id, Outcome(state="cancelled", message="Cancelled."))
        else:
            self.store.ask_to_cancel(job_id)

    def delete(self, visitor: Visitor, job_id: str) -> None:
        status = self.status(visitor, job_id)
        if not status.ending:
            raise StudioError("This job has not ended. Cancel it first.")
        sweeper.delete_job(self.store, self.paths, status.job)

    def _check(self, spec: JobSpec) -> Check:
        return Check.model_validate(self._ask("check", spec.model_dump(mode="json")))

    def _admit(self, request: Request) -> None:
        check_name(request.output)
        for name, value in request.fixed_when_shared.items():
            if self.deployment.shared and request.options()[name] != value:
                raise StudioError(f"{name}: cannot be set on a shared deployment. Leave it out.")
        for text in map(str, request.paths()):
            if not is_printable(text):
                raise StudioError(f"{text!r}: has control characters. Type it again.")

    def _require_room(self, visitor: Visitor) -> None:
        owners = [status.job.owner for status in self.store.unfinished() if not status.ending]
        each, total = self.deployment.max_jobs, self.deployment.max_queue
        if owners.count(visitor.owner) >= each:
            raise StudioError(f"You have {each} unfinished jobs, which is the limit. Wait for one.")
        if len(owners) >= total:
            raise StudioError(f"The queue is at its limit of {total} jobs. Try again later.")

    def _accept(self, visitor: Visitor, job: Job, spec: JobSpec) -> None:
        folder = self.paths.folder(job)
        try:
            with writing(Path(job.options["output"])):
                folder.mkdir(parents=True)
            for reference, path in spec.locations.items():
                if scheme_of(reference) in KEPT_WITH_JOB and isinstance(path, Path):
                    link(path, self.paths.kept_input(job, reference))
            with self._submitting:
                self._require_room(visitor)
                if job.needs_token:
                    self._tokens[job.id] = visitor.token
                self.store.add(job)
        except StudioError:
            self._tokens.pop(job.id, None)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if job.queue not in self._unqueued:
            self.store.enqueue(job)

    def _warm_up(self) -> None:
        with suppress(StudioError):
            self._ask("warm_up", "check")
