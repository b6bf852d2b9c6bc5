"""The report of a conversion."""

from typing import Literal, Self

from pydantic import BaseModel

from engine.operations.merge.lora.document import describe_names
from engine.operations.merge.report import Report
from engine.operations.merge.report.lora import LoraReport
from engine.operations.rules import Reach, rule_sections
from engine.reports.report import JobReport
from engine.reports.section import MOST_LISTED, Document, Section, listing_note
from engine.units import format_bytes, format_share


class ConvertedModel(BaseModel):
    dtypes: dict[str, int]  # how many tensors have each
    taken: dict[str, int]  # how many are from each other file
    left_out: dict[str, str]  # why each of these tensors is


class ConvertReport(JobReport):
    kind: Literal["convert"] = "convert"
    source: str
    output: str
    output_bytes: int
    lora: LoraReport | None = None
    model: ConvertedModel | None = None
    rules: list[Reach] = []

    @classmethod
    def of(cls, stacked: Report) -> Self:
        return cls(
            source=stacked.inputs[0].name,
            output=stacked.output,
            output_bytes=stacked.output_bytes,
            lora=stacked.lora,
            rules=stacked.rules,
            warnings=stacked.warnings,
        )


def describe_convert(report: ConvertReport) -> Document:
    wrote = report.wrote(f"{report.output} ({format_bytes(report.output_bytes)})")
    headline = f"{wrote}: {report.source}"
    overview, details, lora = [], [], report.lora
    if lora:
        headline += f" at rank {lora.largest_rank}" + ("" if report.run else " at most")
        overview.append(Section("LoRA", [describe_names(lora)]))
        overview += rule_sections(report.rules)
    if lora and lora.cut:
        headline += f", with {format_share(lora.cut.kept)} of the cut layers' energy left"
        rows = [(figure.layer, format_share(figure.value)) for figure in lora.cut.lowest]
        details.append(Section("Layers that lost most", table=[("Layer", "Energy left"), *rows]))
    if model := report.model:
        counts = ", ".join(f"{count:,} in {dtype}" for dtype, count in model.dtypes.items())
        total = sum(model.dtypes.values())
        headline += f", with {total:,} tensors ({counts})"
        headline += "".join(f", {count:,} from {file}" for file, count in model.taken.items())
        if model.left_out:
            headline += f" and {len(model.left_out):,} left out"
            listed = list(model.left_out.items())
            table = [("Tensor", "Why"), *listed[:MOST_LISTED]]
            details.append(Section("Left out", listing_note(len(listed)), table))
    return Document("Conversion report", f"{headline}.", report, overview, details)
