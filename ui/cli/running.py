"""What every command that writes does with its plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from engine.errors import StudioError
from engine.files.publish import Destination, write_file
from engine.merge.executor import execute
from engine.merge.plan import Plan
from engine.reports.document import headline, overview
from engine.reports.render import RENDERERS
from ui.cli.console import complain, progress_bar, say, show

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the plan, from headers alone, and write no model.")
]
ReportPaths = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Save the report as .json, .md or .html."),
]


def _check_reports(paths: Sequence[Path], output: Destination) -> None:
    taken = {path.resolve() for path in output.sizes}
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise StudioError(f"{path}: a report's name must end in {', '.join(RENDERERS)}.")
        if path.resolve() in taken:
            raise StudioError(f"{path}: would be written twice. Give the report another name.")
        taken.add(path.resolve())
        Destination(path, {path: 0}, output.overwrite, output.inputs).check()


def run_plan(plan: Plan, *, dry_run: bool, reports: Sequence[Path]) -> None:
    """Run or only show a plan, print the outcome, and save the reports."""
    _check_reports(reports, plan.destination)
    if dry_run:
        report = plan.report()
    else:
        with progress_bar() as on_progress:
            report = execute(plan, on_progress=on_progress)
    for warning in report.warnings:
        complain("Warning", warning)
    say(headline(report, str(plan.destination.path)))
    show(overview(report))
    for path in reports:
        text = RENDERERS[path.suffix.lower()](report)
        write_file(path, text.encode(), overwrite=plan.destination.overwrite)
