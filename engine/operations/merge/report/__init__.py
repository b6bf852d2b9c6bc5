"""The typed report of a merge."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, JsonValue

from engine.methods.cwb.settings import Settings
from engine.operations.merge.report.embedding import RowMap
from engine.operations.merge.report.lora import LoraReport
from engine.operations.rules import Reach
from engine.reports.report import JobReport

Action = Literal["blended", "copied", "dropped"]


class InputSummary(BaseModel):
    """`share` is of the whole result, and the means are over the rows that were weighed."""

    letter: str
    name: str
    kind: str
    family: str | None
    parameters: int
    prior: float
    mean_weight: float | None
    mean_similarity: float | None
    share: float | None = None


@dataclass(slots=True)  # a pydantic model would take a kilobyte more for each
class TensorSummary:
    """The shares and the means have one entry for each letter in `sources`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    action: Action
    reason: str
    sources: list[str]
    mean_weights: tuple[float | None, ...] | None
    mean_similarities: tuple[float | None, ...] | None
    shares: tuple[float, ...] | None = None


class RowCounts(BaseModel):
    """`all_rejected` and `zero_weight` count the two fallbacks to the priors alone."""

    weighed: int
    all_rejected: int
    zero_weight: int
    common_prefix: int
    not_finite: int
    no_usable_input: int


class Report(JobReport):
    kind: str
    output: str
    output_bytes: int
    parameters: int
    blended_share: float
    inputs: list[InputSummary]
    method: str = "cwb"
    method_options: dict[str, JsonValue] = {}  # apart from the twelve settings
    preset: str | None
    settings: Settings | None  # of the methods that are CWB
    device: str
    rows: RowCounts
    lora: LoraReport | None = None
    embeddings: list[RowMap] = []
    rules: list[Reach] = []
    tensors: list[TensorSummary]
