"""A report as the sections that people read."""

import math

from engine.methods.registry import METHODS
from engine.operations.merge.blocks import block_sections
from engine.operations.merge.embedding.document import embedding_overview, embedding_section
from engine.operations.merge.lora.document import lora_overview, lora_sections
from engine.operations.merge.report import Report, TensorSummary
from engine.reports.section import (
    MOST_LISTED,
    Document,
    Section,
    format_number,
    listing_note,
    settings_section,
)
from engine.units import count_of, format_bytes, format_shape, format_share, some_of


def _headline(report: Report) -> str:
    what = f"{report.output} ({format_bytes(report.output_bytes)})"
    settings = report.preset or "a custom configuration"
    how = METHODS[report.method].verb + (f" with {settings}" if report.settings else "")
    blended = f"{format_share(report.blended_share)} of its parameters {how}"
    if joined := next((found for found in report.embeddings if found.stopped), None):
        rows, joins = count_of(len(joined.rows), "row"), count_of(len(joined.joins), "join")
        blended = f"{rows}, after {joins} with {settings}"
    return f"{report.wrote(what)}: {blended}."


def _letters(report: Report) -> list[str]:
    return [item.letter for item in report.inputs]


def _inputs(report: Report) -> Section:
    table: list[tuple[str, ...]] = [
        ("Input", "Name", "Kind", "Parameters", "Prior", "Mean weight", "Mean similarity")
    ]
    for item in report.inputs:
        named = item.family and not item.family.startswith("another")
        kind = f"{item.kind}, {item.family}" if named else item.kind
        means = format_number(item.mean_weight), format_number(item.mean_similarity)
        table.append(
            (item.letter, item.name, kind, f"{item.parameters:,}", f"{item.prior:g}", *means)
        )
    if report.lora and (strengths := report.lora.strengths):
        column = ["Strength", *(f"{strengths[item.letter]:g}" for item in report.inputs)]
        table = [(*row[:4], cell, *row[5:]) for row, cell in zip(table, column, strict=True)]
    weighed = report.run and report.settings
    return Section("Inputs", table=table if weighed else [row[:-2] for row in table])


def _actions(report: Report) -> Section:
    groups: dict[tuple[str, str], list[TensorSummary]] = {}
    for tensor in report.tensors:
        groups.setdefault((tensor.action, tensor.reason), []).append(tensor)
    table = [("Action", "Why", "Tensors", "Parameters")]
    for (action, reason), tensors in sorted(groups.items()):
        parameters = sum(math.prod(tensor.shape) for tensor in tensors)
        table.append((action, reason, f"{len(tensors):,}", f"{parameters:,}"))
    return Section("Tensors", table=table)


def _rows(report: Report) -> list[Section]:
    if report.run is None or report.settings is None:
        return []
    rows = report.rows
    counts = {
        "Weighed": rows.weighed,
        "Fell back to the priors: every input was under the threshold": rows.all_rejected,
        "Fell back to the priors: the weights added up to 0": rows.zero_weight,
        "Copied as a common prefix": rows.common_prefix,
        "Left out of their group as not finite": rows.not_finite,
        "Copied because no input was finite": rows.no_usable_input,
    }
    retried = report.run.retried_on_cpu
    lines = [f"{count_of(len(retried), 'layer')} retried on the CPU: {some_of(retried)}."]
    table = [("Rows", "Count"), *((label, f"{count:,}") for label, count in counts.items())]
    return [Section("Rows and fallbacks", lines if retried else (), table)]


def _unblended(report: Report) -> list[Section]:
    tensors = [tensor for tensor in report.tensors if tensor.action != "blended"]
    table = [("Tensor", "Shape", "Action", "Why")]
    for t in tensors[:MOST_LISTED]:
        action = f"{t.action} from {t.sources[0]}" if t.sources else t.action
        table.append((t.name, format_shape(t.shape), action, t.reason))
    return [Section("Not blended", listing_note(len(tensors)), table)] if tensors else []


def describe_merge(report: Report) -> Document:
    lora, letters = report.lora, _letters(report)
    overview = [
        *([lora_overview(lora, letters)] if lora else []),
        *map(embedding_overview, report.embeddings),
        _inputs(report),
        _actions(report),
    ]
    details = [
        *([] if report.embeddings else block_sections(report)),
        *_rows(report),
        *(lora_sections(lora, letters) if lora else []),
        *map(embedding_section, report.embeddings),
        *_unblended(report),
        settings_section("Settings", {**dict(report.settings or {}), "device": report.device}),
    ]
    return Document("Merge report", _headline(report), report, overview, details)
