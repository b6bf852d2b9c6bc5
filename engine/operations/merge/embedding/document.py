"""The sections that only an embedding's report has."""

from collections.abc import Sequence
from itertools import groupby

from engine.operations.merge.report.embedding import InputRows, RowMap
from engine.reports.chart import Chart
from engine.reports.section import MOST_LISTED, Section, listing_note
from engine.units import count_of, some_of


def _runs(rows: Sequence[int]) -> str:
    """Row numbers as runs, such as `0-3, 7`."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda x: x[1] - x[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return some_of(texts, 12) or "-"


def _boundaries(item: InputRows) -> str:
    found = zip(item.boundary_rows or (), item.boundary_cosines or (), strict=True)
    return ", ".join(f"row {row}: {cosine:.4f}" for row, cosine in found) or "-"


def embedding_overview(found: RowMap) -> Section:
    counts = ", ".join(f"{item.letter} {item.rows:,}" for item in found.inputs)
    lines = [f"Rows in: {counts}. Rows out: {len(found.rows):,}."]
    if found.stopped:
        lines.append(f"After {count_of(len(found.joins), 'join')}, {found.stopped}.")
    lines += [
        f"Rows of {item.letter} that are not finite: {_runs(item.not_finite)}."
        for item in found.inputs
        if item.not_finite
    ]
    table = [("Input", "Unmatched rows", "Trimmed rows", "Boundary cosines")]
    table += [
        (i.letter, _runs(i.unmatched), _runs(i.trimmed), _boundaries(i)) for i in found.inputs
    ]
    notable = any(item.unmatched or item.boundary_rows for item in found.inputs)
    return Section(f"Rows of {' and '.join(found.tensors)}", lines, table if notable else ())


def embedding_section(found: RowMap) -> Section:
    table = [("Row", "Kind", *(f"From {item.letter}" for item in found.inputs))]
    for number, row in enumerate(found.rows[:MOST_LISTED]):
        sources = [_runs(row.sources.get(item.letter, ())) for item in found.inputs]
        table.append((str(number), row.kind, *sources))
    series = {
        item.letter: [
            (source, number)
            for number, row in enumerate(found.rows)
            for source in row.sources.get(item.letter, ())
        ]
        for item in found.inputs
    }
    chart = Chart("The row of the result that each row went into", "Row of the input", series)
    title = f"Sources of {' and '.join(found.tensors)}"
    return Section(title, listing_note(len(found.rows)), table, [chart])
