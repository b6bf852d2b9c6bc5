"""What the workers of one process share, and how they turn a stored job into a job spec."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from engine.errors import StudioError
from engine.files.hub import Token
from engine.files.references import parse_location, scheme_of
from engine.files.source import Location
from engine.jobs.deployment import Deployment
from engine.jobs.paths import KEPT_WITH_JOB, JobPaths
from engine.jobs.record import Job
from engine.jobs.spec import JobSpec, Operations, parse


def hub_token(given: str, *, shared: bool) -> Token:
    """The visitor's token. Without one, only a private deployment uses the host's."""
    if not (given.isascii() and given.isprintable()):
        raise StudioError("The Hub token has characters that no token has. Paste it again.")
    return given or (False if shared else None)


@dataclass
class WorkerContext:
    """`tokens` has the visitors' Hub tokens by job id. Only the app's own process has any."""

    deployment: Deployment
    operations: Operations
    child_module: str
    tokens: dict[str, str] | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.deployment.data_dir, self.deployment.models_dir)

    def default_inputs(self, operation: str) -> dict[str, Location]:
        """The inputs that this deployment has set for an operation, by field of its request."""
        inputs: dict[str, Location] = {}
        for name, variable in self.operations[operation].default_settings.items():
            if os.environ.get(variable):
                location = parse_location(os.environ[variable])
                inputs[name] = location.absolute() if isinstance(location, Path) else location
        return inputs

    def spec(self, job: Job, locations: Mapping[Location, Location], token: str) -> JobSpec:
        defaults, hub = self.default_inputs(job.operation), hub_token(token, shared=job.shared)
        return JobSpec(job=job, paths=self.paths, locations=locations, defaults=defaults, token=hub)

    def spec_for(self, job: Job) -> JobSpec:
        """The spec that runs a stored job on this machine. It uses up the job's token."""
        paths = self.paths
        if not paths.folder(job).is_dir():
            raise StudioError(
                "The worker cannot see this job's files. Give every machine the same storage as "
                "CONSENSUS_DATA_DIR."
            )
        if job.operation not in self.operations:
            raise StudioError(f"The worker has no job named {job.operation!r}. Upgrade it.")
        locations = {}
        for reference in parse(self.operations[job.operation], job.options).paths():
            if scheme_of(reference) in KEPT_WITH_JOB:
                locations[reference] = paths.kept_input(job, reference)
            elif scheme_of(reference) == "models":
                locations[reference] = paths.in_models(reference)
        token = (self.tokens or {}).pop(job.id, "")
        if job.needs_token and not token:
            raise StudioError(
                "The app has restarted, and Hub tokens are never stored. "
                "Enter yours again, and run the job again."
            )
        return self.spec(job, locations, token)
