"""The part of the typed report that only embeddings have. Rows are counted from 0."""

from typing import Literal

from pydantic import BaseModel

RowKind = Literal["boundary", "prefix", "blended", "single"]


class OutputRow(BaseModel):
    """`sources` gives, by each input's letter, its rows that went into this one."""

    kind: RowKind
    sources: dict[str, list[int]]


class InputRows(BaseModel):
    """Unmatched and trimmed rows are not in the result."""

    letter: str
    rows: int
    unmatched: list[int]
    trimmed: list[int] = []
    not_finite: list[int]  # in either half; kept only where no input has a finite one
    boundary_rows: tuple[int, int] | None = None
    boundary_cosines: tuple[float, float] | None = None


class Join(BaseModel):
    """Two places among the body rows that were left at the time."""

    rows: tuple[int, int]
    cosine: float


class RowMap(BaseModel):
    """One tensor, or SDXL's two, which share their rows."""

    tensors: list[str]
    inputs: list[InputRows]
    rows: list[OutputRow]
    joins: list[Join]
    stopped: str | None  # why coalescing ended
