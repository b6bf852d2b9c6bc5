"""The commands that write: one for each kind of job."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.errors import StudioError
from engine.files.hub import HubClient
from engine.files.names import folded
from engine.files.publish import Destination, write_file
from engine.files.source import Location, input_path, resolve
from engine.operations.configuration import load_recipe
from engine.operations.outputs import user_path
from engine.reports.render import RENDERERS
from engine.tasks import Operation, Request
from ui.cli.console import complain, progress_bar, say, show
from ui.cli.options import add_options, read_request
from ui.operations import OPERATIONS
from ui.recipes import RunRequest, request_for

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


def _carry_out(
    operation: Operation[Any],
    request: Request,
    read: Sequence[Path],
    reports: Sequence[Path],
    *,
    dry_run: bool,
) -> None:
    """Run or only show a job, save its reports, and print the outcome."""
    paths = [user_path(path) for path in reports]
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


def command_for(operation: Operation[Any]) -> Callable[..., None]:
    def command(
        context: typer.Context, *, dry_run: DryRun = False, report: Reports = None, **options: Any
    ) -> None:
        request, read = read_request(operation.request_type, context, options)
        _carry_out(operation, request, read, report or (), dry_run=dry_run)

    add_options(command, operation.request_type)
    return command


def run_recipe(
    context: typer.Context, *, dry_run: DryRun = False, report: Reports = None, **options: Any
) -> None:
    run, _ = read_request(RunRequest, context, options)
    hub = HubClient()

    def exists(location: Location) -> bool:
        try:
            input_path(resolve(location, hub))
        except StudioError:
            return False
        return True

    recipe = load_recipe(resolve(run.recipe, hub))
    request = request_for(run, recipe, exists)
    read = [run.recipe] if isinstance(run.recipe, Path) else []
    _carry_out(OPERATIONS[recipe.operation], request, read, report or (), dry_run=dry_run)


add_options(run_recipe, RunRequest)
