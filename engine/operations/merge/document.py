"""A report as the sections that people read."""

import math

from engine.methods.registry import METHODS
from engine.operations.merge.blocks import block_sections
from engine.operations.merge.embedding.document import embedding_overview, embedding_section
from engine.operations.merge.lora.document import lora_overview, lora_sections, share_sections
from engine.operations.merge.report import InputSummary, Report, TensorSummary
from engine.operations.rules import rule_sections
from engine.reports.section import (
    MOST_LISTED,
    Document,
    Section,
    format_number,
    listing_note,
    settings_section,
)
from engine.units import count_of, format_bytes, format_shape, format_share, some_of

_NOTABLE_LEAN = 0.05


def _headline(report: Report) -> str:
    what = f"{report.output} ({format_bytes(report.output_bytes)})"
    settings = report.preset or "a custom configuration"
    how = METHODS[report.method].verb + (f" with {settings}" if report.settings else "")
    blended = f"{format_share(report.blended_share)} of its parameters {how}"
    if joined := next((found for found in report.embeddings if found.stopped), None):
        rows, joins = count_of(len(joined.rows), "row"), count_of(len(joined.joins), "join")
        blended = f"{rows}, after {joins} with {settings}"
    shares = ", ".join(
        f"{format_share(item.share)} {item.letter}"
        for item in report.inputs
        if item.share is not None
    )
    if shares and len(report.inputs) > 1:
        return f"{report.wrote(what)}: {shares}; {blended}."
    return f"{report.wrote(what)}: {blended}."


def _letters(report: Report) -> list[str]:
    return [item.letter for item in report.inputs]


def _kind(item: InputSummary) -> str:
    named = item.family and not item.family.startswith("another")
    return f"{item.kind}, {item.family}" if named else item.kind


def _lean(report: Report) -> list[str]:
    """Say so where the weights that came out are not those that were asked for."""
    inputs, total = report.inputs, sum(item.prior for item in report.inputs)
    found = [item.mean_weight or 0 for item in inputs]
    if report.rules:
        return []
    if report.lora or not math.isclose(sum(found), 1, abs_tol=1e-3):  # not the same rows for all
        return []
    if all(
        abs(w - item.prior / total) < _NOTABLE_LEAN for w, item in zip(found, inputs, strict=True)
    ):
        return []
    asked = "/".join(f"{100 * item.prior / total:.0f}" for item in inputs)
    got = "/".join(f"{100 * weight:.0f}" for weight in found)
    return [
        f"In the blended rows, weights of {asked} came out as {got}: each row is weighed against "
        "the consensus, which lies nearer to longer rows. A share also counts the lengths, and "
        "the rows that only one input has. --weight shifts the balance."
    ]


def _inputs(report: Report) -> Section:
    inputs, lora = report.inputs, report.lora
    columns = {"Input": _letters(report), "Name": [item.name for item in inputs]}
    if any(item.share is not None for item in inputs):
        columns["Share"] = [format_share(item.share or 0) for item in inputs]
    if lora and lora.fidelity:
        columns["Real strength"] = [format_number(s, 2) for s in lora.fidelity.strengths]
    if lora and lora.strengths:
        columns["Strength"] = [f"{lora.strengths[item.letter]:g}" for item in inputs]
    columns["Weight"] = [f"{item.prior:g}" for item in inputs]
    if any(item.mean_weight is not None for item in inputs):
        columns["Mean weight"] = [format_number(item.mean_weight) for item in inputs]
        columns["Mean similarity"] = [format_number(item.mean_similarity) for item in inputs]
    columns["Kind"] = [_kind(item) for item in inputs]
    columns["Parameters"] = [f"{item.parameters:,}" for item in inputs]
    return Section("Inputs", _lean(report), [list(columns), *zip(*columns.values(), strict=True)])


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
    if report.run is None:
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
    if not (report.settings or retried or rows.not_finite):
        return []
    shown = [(label, f"{count:,}") for label, count in counts.items() if count or report.settings]
    return [Section("Rows and fallbacks", lines if retried else (), [("Rows", "Count"), *shown])]


def _unblended(report: Report) -> list[Section]:
    tensors = [tensor for tensor in report.tensors if tensor.action != "blended"]
    table = [("Tensor", "Shape", "Action", "Why")]
    for t in tensors[:MOST_LISTED]:
        action = f"{t.action} from {t.sources[0]}" if t.sources else t.action
        table.append((t.name, format_shape(t.shape), action, t.reason))
    return [Section("Not blended", listing_note(len(tensors)), table)] if tensors else []


def describe_merge(report: Report) -> Document:
    lora, letters = report.lora, _letters(report)
    settings = {"method": report.method, **report.method_options, **dict(report.settings or {})}
    overview = [
        _inputs(report),
        *([lora_overview(lora, letters)] if lora else []),
        *map(embedding_overview, report.embeddings),
        _actions(report),
        *rule_sections(report.rules),
    ]
    details = [
        *(share_sections(lora, letters) if lora else []),
        *([] if report.embeddings else block_sections(report)),
        *_rows(report),
        *(lora_sections(lora, letters) if lora else []),
        *map(embedding_section, report.embeddings),
        *_unblended(report),
        settings_section("Settings", settings | {"device": report.device}),
    ]
    return Document("Merge report", _headline(report), report, overview, details)
