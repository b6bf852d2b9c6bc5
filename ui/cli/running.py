"""What every command that writes does with its plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from engine.errors import StudioError
from engine.files.publish import Destination, write_file
from engine.merge.executor import execute
from engine.merge.outputs import user_path
from engine.merge.plan import Plan
from engine.reports.document import headline, overview
from engine.reports.render import RENDERERS
from ui.cli.console import complain, progress_bar, say, show

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and write no model.")]
ReportPaths = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Save the report as .json, .md or .html."),
]


def _check_reports(
    paths: Sequence[Path], output: Destination, settings_files: Sequence[Path]
) -> None:
    taken = {path.resolve() for path in output.sizes}
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise StudioError(f"{path}: a report's name must end in {', '.join(RENDERERS)}.")
        if path.resolve() in taken:
            raise StudioError(f"{path}: would be written twice. Give the report another name.")
        taken.add(path.resolve())
        Destination(path, {path: 0}, output.overwrite, [*output.inputs, *settings_files]).check()


def run_plan(
    plan: Plan, settings_files: Sequence[Path], *, dry_run: bool, reports: Sequence[Path] | None
) -> None:
    """Run or only show a plan, save the reports, and print the outcome."""
    paths = [user_path(path) for path in reports or ()]
    _check_reports(paths, plan.destination, settings_files)
    if dry_run:
        report = plan.report()
    else:
        with progress_bar() as on_progress:
            report = execute(plan, on_progress=on_progress)
    # Saved first, because printing ends the process if nothing reads the output any more.
    for path in paths:
        text = RENDERERS[path.suffix.lower()](report)
        write_file(path, text.encode(), overwrite=plan.destination.overwrite)
    for warning in report.warnings:
        complain("Warning", warning)
    say(headline(report, str(plan.destination.path)))
    show(overview(report))
