"""The commands that write: one for each kind of job."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.errors import StudioError
from engine.files.hub import HubClient
from engine.files.names import folded
from engine.files.publish import Destination, write_file
from engine.operations.outputs import user_path
from engine.reports.render import RENDERERS
from engine.tasks import Operation
from ui.cli.console import complain, progress_bar, say, show
from ui.cli.options import add_options, read_request

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and write no result.")]
Reports = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Save the report as .json, .md or .html."),
]


def _check_reports(
    paths: Sequence[Path], output: Destination, settings_files: Sequence[Path]
) -> None:
    taken = {folded(str(path.resolve())) for path in output.sizes}
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise StudioError(f"{path}: a report's name must end in {', '.join(RENDERERS)}.")
        if (place := folded(str(path.resolve()))) in taken:
            raise StudioError(f"{path}: would be written twice. Give the report another name.")
        taken.add(place)
        Destination(path, {path: 0}, output.overwrite, [*output.inputs, *settings_files]).check()


def command_for(operation: Operation[Any]) -> Callable[..., None]:
    """The command that runs or only shows a job, saves its reports, and prints the outcome."""

    def command(
        context: typer.Context, *, dry_run: DryRun = False, report: Reports = None, **options: Any
    ) -> None:
        request, read = read_request(operation.request_type, context, options)
        paths = [user_path(path) for path in report or ()]
        with progress_bar() as watch:
            hub = HubClient()
            task = operation.check(request, hub) if dry_run else operation.plan(request, hub, watch)
            _check_reports(paths, task.destination, read)
            document = task.preview() if dry_run else task.run(watch)
        # Saved first, because printing ends the process if nothing reads the output any more.
        for path in paths:
            pieces = RENDERERS[path.suffix.lower()](document)
            write_file(path, pieces, overwrite=task.destination.overwrite)
        for warning in document.report.warnings:
            complain("Warning", warning)
        say(document.headline)
        show(document.overview)

    add_options(command, operation.request_type)
    return command
