"""The unit of a document: plain text, which each format escapes in its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.reports.chart import Chart
from engine.reports.report import JobReport

MOST_LISTED = 200


@dataclass(frozen=True)
class Section:
    """Sentences, then a table whose first line is its heading. Only HTML draws the charts."""

    title: str
    lines: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    charts: Sequence[Chart] = ()


@dataclass(frozen=True)
class Document:
    """A report as people read it. `overview` fits on a screen."""

    title: str
    headline: str
    report: JobReport
    overview: Sequence[Section]
    details: Sequence[Section] = ()

    @property
    def sections(self) -> list[Section]:
        warnings = [Section("Warnings", self.report.warnings)] if self.report.warnings else []
        return [Section("Result", [self.headline]), *warnings, *self.overview, *self.details]


def settings_section(title: str, values: Mapping[str, object]) -> Section:
    rows = ((name, format_setting(value)) for name, value in values.items())
    return Section(title, table=[("Setting", "Value"), *rows])


def listing_note(count: int) -> list[str]:
    note = f"The first {MOST_LISTED} of {count:,}. The JSON report lists them all."
    return [note] if count > MOST_LISTED else []


def format_number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def format_setting(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)
