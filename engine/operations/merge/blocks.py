"""Each input's share, weight and similarity, from the first block of a model to the last."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from engine.families.tables import denoiser_families
from engine.operations.merge.report import Report, TensorSummary
from engine.operations.merge.summary import shares_of
from engine.reports.chart import Chart
from engine.reports.section import MOST_LISTED, Section, format_number, listing_note

_BLOCK = re.compile(r".*?(?<!text_encoder)[._]\d+(?=[._]|$)")


def block_of(name: str) -> str:
    return match[0] if (match := _BLOCK.match(name)) else "other"


def in_order(blocks: Iterable[str], family: str | None) -> list[str]:
    """In the order that the family of this name runs them. Block 2 comes before block 10."""
    ordered = sorted(blocks, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name))
    table = next((table for table in denoiser_families() if table.name == family), None)
    return sorted(ordered, key=table.stack_number) if table else ordered


def block_sections(report: Report) -> list[Section]:
    letters = [item.letter for item in report.inputs]
    # Parameters, and their sums of weights and of similarities.
    sums: dict[str, dict[str, list[float]]] = defaultdict(lambda: {x: [0, 0, 0] for x in letters})
    tensors: dict[str, list[TensorSummary]] = defaultdict(list)
    for tensor in report.tensors:
        tensors[block_of(tensor.name)].append(tensor)
        if tensor.mean_weights and tensor.mean_similarities:
            block, size = sums[block_of(tensor.name)], math.prod(tensor.shape)
            found = zip(tensor.sources, tensor.mean_weights, tensor.mean_similarities, strict=True)
            for letter, weight, similarity in found:
                if weight is not None and similarity is not None:
                    for place, value in enumerate((1, weight, similarity)):
                        block[letter][place] += size * value
    if len(names := in_order(sums, report.inputs[0].family)) < 2:
        return []

    def means(place: int) -> dict[str, list[float | None]]:
        lines = {letter: [sums[name][letter] for name in names] for letter in letters}
        return {x: [s[place] / s[0] if s[0] else None for s in line] for x, line in lines.items()}

    weights, similarities = means(1), means(2)
    measures = {"Weight": weights, "Similarity": similarities}
    charts = [
        Chart.over("Each input's weight", names, weights),
        Chart.over("Its similarity to the consensus", names, similarities),
    ]
    if not report.lora:  # whose shares are in its weight changes, and not in its factors
        lines = zip(*(shares_of(tensors[name], letters) for name in names), strict=True)
        shares = {letter: list(line) for letter, line in zip(letters, lines, strict=True)}
        measures = {"Share": shares, **measures}
        charts.insert(0, Chart.over("Each input's share of the result", names, shares))
    heading = ["Block", *(f"{what} of {letter}" for what in measures for letter in letters)]
    columns = (map(format_number, line) for lines in measures.values() for line in lines.values())
    table = [heading, *map(list, zip(names[:MOST_LISTED], *columns, strict=False))]
    return [Section("By block", listing_note(len(names)), table, charts)]
