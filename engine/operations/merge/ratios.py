"""Merging two inputs at one ratio, or at several in one job."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from engine.execution.executor import PlannedTask
from engine.execution.plan import Plan
from engine.execution.together import together
from engine.files.model import open_model
from engine.files.names import is_safetensors
from engine.operations.merge.dense.sharing import sharing_measurements
from engine.operations.merge.document import describe_merge
from engine.operations.merge.planner import plan_merge
from engine.operations.merge.report import Report
from engine.operations.merge.request import MergeRequest
from engine.operations.outputs import user_path, wants_folder
from engine.reports.report import JobReport
from engine.reports.section import Document, Section
from engine.tasks import Task
from engine.units import format_bytes, format_share


class RatioResult(BaseModel):
    ratio: float
    report: Report


class RatiosReport(JobReport):
    """Of a merge at several ratios. `output` is the folder that holds the results."""

    kind: Literal["ratios"] = "ratios"
    output: str
    results: list[RatioResult]


def _output_for(request: MergeRequest, folder: Path, ratio: float) -> str:
    """`mix/mix-0.25`, which is a folder itself where the merge would write one."""
    output = str(folder / f"{folder.resolve().name}-{ratio:g}")
    anchor = request.inputs_at(request.mixture_at(ratio))[0]
    as_folder = wants_folder(request.output) and open_model(anchor, gguf=True).folder
    return output + "/" if as_folder else output


def plan_ratios(request: MergeRequest) -> Plan[RatiosReport]:
    """Plan each ratio as its own merge, and join the plans."""
    folder = user_path(request.output)
    if is_safetensors(request.output):
        folder = folder.with_suffix("")
    plans = {
        ratio: plan_merge(request.at(ratio, _output_for(request, folder, ratio)))
        for ratio in request.ratio
    }

    def report() -> RatiosReport:
        results = [RatioResult(ratio=ratio, report=plan.report()) for ratio, plan in plans.items()]
        warnings = []
        for warning in dict.fromkeys(w for result in results for w in result.report.warnings):
            ratios = [f"{r.ratio:g}" for r in results if warning in r.report.warnings]
            is_common = len(ratios) == len(results)
            warnings.append(warning if is_common else f"At {', '.join(ratios)}: {warning}")
        return RatiosReport(output=folder.resolve().name, results=results, warnings=warnings)

    return together(sharing_measurements(list(plans.values())), folder, report)


def describe_ratios(report: RatiosReport) -> Document:
    table = [("Ratio", "Result", "Size", "Shares", "Blended")]
    details: list[Section] = []
    for result in report.results:
        own = result.report
        own.run = report.run
        shares = [f"{format_share(i.share)} {i.letter}" for i in own.inputs if i.share is not None]
        size, blended = format_bytes(own.output_bytes), format_share(own.blended_share)
        table.append((f"{result.ratio:g}", own.output, size, ", ".join(shares) or "-", blended))
        document = describe_merge(own)
        sections = *document.overview, *document.details
        details += [replace(part, title=f"{part.title} at {result.ratio:g}") for part in sections]
    total = format_bytes(sum(result.report.output_bytes for result in report.results))
    headline = report.wrote(f"{len(report.results)} results into {report.output}/ ({total})") + "."
    return Document("Merge report", headline, report, [Section("Results", table=table)], details)


def merge_task(request: MergeRequest) -> Task:
    """The task for a merge, with any number of ratios."""
    if len(request.ratio) > 1:
        return PlannedTask(plan_ratios(request), describe_ratios)
    if request.ratio:
        request = request.at(request.ratio[0], request.output)
    return PlannedTask(plan_merge(request), describe_merge)
