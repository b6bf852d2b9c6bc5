"""The report of an extraction."""

from typing import Literal

from pydantic import BaseModel

from engine.reports.report import JobReport
from engine.reports.section import MOST_LISTED, Document, Section, listing_note
from engine.units import count_of, format_bytes, format_share


class ExtractedLayer(BaseModel):
    name: str
    rank: int
    kept: float | None  # the share of its change's energy


class ExtractReport(JobReport):
    """A dry run reads no values, so it takes every layer as changed, and at its highest rank."""

    kind: Literal["extract"] = "extract"
    tuned: str
    base: str
    output: str
    output_bytes: int
    family: str | None
    names: str
    loads_in: list[str]
    kept: float | None  # the share of the energy, over all pairs
    pairs: list[ExtractedLayer]
    direct_changes: int
    unchanged: int  # tensors
    left_out: dict[str, str]  # the reason for each tensor


def describe_extract(report: ExtractReport) -> Document:
    size = ("" if report.run else "at most ") + format_bytes(report.output_bytes)
    ranks = [pair.rank for pair in report.pairs]
    headline = f"{report.wrote(f'{report.output} ({size})')}: {report.tuned} less {report.base}"
    if ranks:
        headline += f", as {count_of(len(ranks), 'layer')} of rank up to {max(ranks)}"
    if report.kept is not None:
        headline += f" with {format_share(report.kept)} of their change's energy"
    family = f" for {report.family}" if report.family else ""
    lines = [f"Written with {report.names} names{family}."]
    if report.loads_in:
        lines.append(f"Loads in: {', '.join(report.loads_in)}.")
    if report.run:
        lines.append(
            f"It has {count_of(report.direct_changes, 'direct change')} to biases, norms and "
            f"tables. {count_of(report.unchanged, 'tensor')} did not change."
        )
    measured = sorted((x.kept, x.name, x.rank) for x in report.pairs if x.kept is not None)
    lowest = [(name, str(rank), format_share(kept)) for kept, name, rank in measured[:10]]
    details = []
    if lowest:
        table = [("Layer", "Rank", "Energy kept"), *lowest]
        details.append(Section("Layers that lost most", table=table))
    if report.left_out:
        rows = list(report.left_out.items())
        details.append(
            Section("Left out", listing_note(len(rows)), [("Tensor", "Why"), *rows[:MOST_LISTED]])
        )
    return Document("Extraction report", f"{headline}.", report, [Section("LoRA", lines)], details)
