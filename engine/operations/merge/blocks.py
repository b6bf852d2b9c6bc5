"""Each input's share, weight and similarity, from the first block of a model to the last."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from engine.families.tables import denoiser_families
from engine.operations.merge.report import Report, TensorSummary
from engine.operations.merge.summary import shares_of
from engine.reports.chart import Chart
from engine.reports.section import MOST_LISTED, Section, format_number, listing_note

_BLOCK = re.compile(r".*?(?<!text_encoder)[._]\d+(?=[._]|$)")
_TITLES = {
    "Share": "Each input's share of the result",
    "Weight": "Each input's weight",
    "Similarity": "Its similarity to the consensus",
}


def block_of(name: str) -> str:
    return match[0] if (match := _BLOCK.match(name)) else "other"


def in_order(blocks: Iterable[str], family: str | None) -> list[str]:
    """In the order that the family of this name runs them. Block 2 comes before block 10."""
    ordered = sorted(blocks, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name))
    table = next((table for table in denoiser_families() if table.name == family), None)
    return sorted(ordered, key=table.stack_number) if table else ordered


def _mean_by_input(
    tensors: Sequence[TensorSummary], measure: str, letters: Sequence[str]
) -> list[float | None]:
    """The mean of one of the tensors' measures for each input, every parameter counting alike."""
    sums, sizes = dict.fromkeys(letters, 0.0), dict.fromkeys(letters, 0)
    for tensor in tensors:
        size = math.prod(tensor.shape)
        for letter, value in zip(tensor.sources, getattr(tensor, measure) or (), strict=False):
            if value is not None:
                sums[letter] += size * value
                sizes[letter] += size
    return [sums[letter] / sizes[letter] if sizes[letter] else None for letter in letters]


def block_sections(report: Report) -> list[Section]:
    letters = [item.letter for item in report.inputs]
    tensors: dict[str, list[TensorSummary]] = defaultdict(list)
    for tensor in report.tensors:
        tensors[block_of(tensor.name)].append(tensor)
    merged = [
        name
        for name, group in tensors.items()
        if any(tensor.action == "blended" and len(tensor.shape) > 1 for tensor in group)
    ]
    names = in_order(merged, report.inputs[0].family)
    groups = [tensors[name] for name in names]
    measures = {
        # A LoRA's shares are in its weight changes, and not in its factors.
        "Share": [] if report.lora else [shares_of(group, letters) for group in groups],
        "Weight": [_mean_by_input(group, "mean_weights", letters) for group in groups],
        "Similarity": [_mean_by_input(group, "mean_similarities", letters) for group in groups],
    }
    columns: dict[str, Sequence[str]] = {"Block": names[:MOST_LISTED]}
    charts = []
    for measure, by_block in measures.items():
        if any(map(any, by_block)):
            by_input = dict(zip(letters, zip(*by_block, strict=True), strict=True))
            charts.append(Chart.over(_TITLES[measure], names, by_input))
            for letter, values in by_input.items():
                columns[f"{measure} of {letter}"] = list(map(format_number, values[:MOST_LISTED]))
    if len(names) < 2 or not charts:
        return []
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return [Section("By block", listing_note(len(names)), [list(columns), *rows], charts)]
