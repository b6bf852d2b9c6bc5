"""What is stored of a job. Each part is written by one side only, and the state is derived."""

import secrets
import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, field_validator

from engine.files.names import is_printable
from engine.recipes import Recipe

Queue = Literal["cpu", "gpu"]
Ending = Literal["done", "failed", "cancelled"]
State = Ending | Literal["waiting", "running"]

_Word = Annotated[str, Field(pattern=r"^\w{1,64}$")]  # it names a folder
_Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]


def _new_id() -> str:
    """Ids sort by age."""
    return f"{time.time_ns() // 1000:013x}{secrets.token_hex(3)}"


class Job(Recipe):
    """A job as submitted. `options` are its request's fields, with references in place of paths.

    The limits are those in force when it was submitted, so that a later change of the deployment
    cannot expire an earlier result."""

    id: _Word = Field(default_factory=_new_id)
    secret: str = Field(default_factory=lambda: secrets.token_hex(16))  # opens its downloads
    created: float = Field(default_factory=time.time, ge=0, le=1e10)
    owner: str
    queue: Queue = "cpu"
    shelf: _Word | None = None  # the category of the models folder that takes the result
    shared: bool
    needs_token: bool = False
    limit_s: float
    keep_s: float | None

    @field_validator("options")
    @classmethod
    def _names_its_result(cls, options: dict[str, Any]) -> dict[str, Any]:
        output = options.get("output")
        if not isinstance(output, str) or not is_printable(output):
            raise ValueError("it has no output")
        return options


class Lease(BaseModel):
    """A worker's claim on a job, which it renews while the job runs."""

    lease_ends: FiniteFloat
    text: str = "Starting"
    share: FiniteFloat | None = None


class Outcome(BaseModel):
    """How a job ended. `shelved` maps its files in the models folder to their mtimes."""

    state: Ending
    message: str
    ended: FiniteFloat = Field(default_factory=time.time)
    shelved: dict[_Name, int] = {}


@dataclass(frozen=True)
class Status:
    job: Job
    lease: Lease | None = None
    outcome: Outcome | None = None
    cancelling: bool = False

    @property
    def ending(self) -> Outcome | None:
        """The outcome, or a failure while the lease has lapsed (a sleeping laptop may renew it)."""
        if self.outcome or not self.lease or self.lease.lease_ends > time.time():
            return self.outcome
        return Outcome(
            state="failed",
            message="Interrupted: its worker was killed or lost its connection. Run it again.",
            ended=self.lease.lease_ends,
        )

    @property
    def state(self) -> State:
        if ending := self.ending:
            return ending.state
        return "running" if self.lease else "waiting"
