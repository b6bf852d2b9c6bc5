"""What the workers of one process share, and how they turn a stored job into a job spec."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import StudioError
from engine.files.references import scheme_of
from engine.files.source import Location
from engine.jobs.deployment import Deployment, read_input_setting
from engine.jobs.paths import KEPT_WITH_JOB, JobPaths
from engine.jobs.record import Job
from engine.jobs.spec import JobSpec, Operations, parse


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
        settings = self.operations[operation].default_settings
        inputs = {name: read_input_setting(setting) for name, setting in settings.items()}
        return {name: location for name, location in inputs.items() if location}

    def spec(
        self, operation: str, locations: Mapping[Location, Location], **fields: Any
    ) -> JobSpec:
        """Complete a spec with the default inputs, and the folders that messages leave out."""
        defaults = self.default_inputs(operation)
        kept = [path for given, path in locations.items() if scheme_of(given) in KEPT_WITH_JOB]
        hidden = [path.parent for path in (*kept, *defaults.values()) if isinstance(path, Path)]
        hidden += filter(None, [self.paths.data, self.paths.models])
        if not fields["models"]:
            hidden.append(fields["root"])
        return JobSpec(
            operation=operation, locations=locations, defaults=defaults, hidden=hidden, **fields
        )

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
        token = (self.tokens or {}).pop(job.id, None)
        if job.needs_token and not token:
            raise StudioError(
                "The app has restarted, and Hub tokens are never stored. "
                "Enter yours again, and run the job again."
            )
        return self.spec(
            job.operation,
            locations,
            options=job.options,
            token=token or (False if job.shared else None),
            root=paths.result_root(job),
            models=paths.models if job.shelf else None,
            reports=paths.reports(job),
            downloads=paths.downloads(job) if job.shared else None,
        )
