"""The typed report. Its JSON form is what programs read."""

from typing import Literal

from pydantic import BaseModel

from engine.cwb.settings import Settings
from engine.reports.embedding_report import RowMap
from engine.reports.lora_report import LoraReport

Action = Literal["blended", "copied", "dropped"]


class InputSummary(BaseModel):
    """The means are over the rows in which the input was weighed."""

    letter: str
    name: str
    kind: str
    family: str | None
    parameters: int
    prior: float
    mean_weight: float | None
    mean_similarity: float | None


class TensorSummary(BaseModel):
    """The means have one entry for each letter in `sources`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Action
    reason: str
    sources: list[str]
    mean_weights: list[float | None] | None
    mean_similarities: list[float | None] | None


class RowCounts(BaseModel):
    """`all_rejected` and `zero_weight` count the two fallbacks to the priors alone."""

    weighed: int
    all_rejected: int
    zero_weight: int
    common_prefix: int
    not_finite: int
    no_usable_input: int


class Run(BaseModel):
    """`seconds` runs from planning until the disk has the result."""

    seconds: float
    retried_on_cpu: list[str] = []


class JobReport(BaseModel):
    """What a job did or, without `run`, what it would do."""

    schema_version: int = 1
    run: Run | None = None
    warnings: list[str]

    def wrote(self, what: str) -> str:
        """How a headline starts."""
        return f"Wrote {what} in {self.run.seconds:.1f} s" if self.run else f"Would write {what}"


class Report(JobReport):
    """Of a merge."""

    kind: str
    output: str
    output_bytes: int
    parameters: int
    blended_share: float
    inputs: list[InputSummary]
    preset: str | None
    settings: Settings | None  # a stack has none
    device: str
    rows: RowCounts
    lora: LoraReport | None = None
    embeddings: list[RowMap] = []
    tensors: list[TensorSummary]
