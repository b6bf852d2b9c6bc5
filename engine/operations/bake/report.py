"""The report of a bake."""

from typing import Literal

from pydantic import BaseModel

from engine.families.experts import Expert
from engine.operations.rules import Reach, rule_sections
from engine.reports.report import JobReport
from engine.reports.section import MOST_LISTED, Document, Section, listing_note
from engine.units import count_of, format_bytes


class BakedLora(BaseModel):
    """`left_out` gives the reason for each layer or tensor that was not applied."""

    name: str
    strength: float  # where no pattern sets another
    applied: int
    at_zero: int
    left_out: dict[str, str]
    expert: Expert | None = None  # of a folder that has two


class BakeReport(JobReport):
    kind: Literal["bake"] = "bake"
    model: str
    output: str
    output_bytes: int
    loras: list[BakedLora]
    changed: list[str]
    copied: int
    rules: list[Reach] = []


def describe_bake(report: BakeReport) -> Document:
    verb = report.wrote(f"{report.output} ({format_bytes(report.output_bytes)})")
    changed = f"{count_of(len(report.changed), 'tensor')} changed and {report.copied:,} copied"
    table = [("LoRA", "Strength", "Layers applied", "At strength 0", "Left out")]
    table += [
        (x.name, f"{x.strength:g}", f"{x.applied:,}", f"{x.at_zero:,}", f"{len(x.left_out):,}")
        for x in report.loras
    ]
    rows = [(lora.name, *item) for lora in report.loras for item in lora.left_out.items()]
    left = Section(
        "Left out", listing_note(len(rows)), [("LoRA", "Layer", "Why"), *rows[:MOST_LISTED]]
    )
    experts = [f" {x.name} is in the {x.expert}-noise expert." for x in report.loras if x.expert]
    headline = f"{verb}: {report.model}, with {changed}.{''.join(experts)}"
    overview = [Section("Inputs", table=table), *rule_sections(report.rules)]
    return Document("Bake report", headline, report, overview, [left] if rows else [])
