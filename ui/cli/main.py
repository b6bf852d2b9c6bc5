"""The commands."""

import signal
import sys
from contextlib import suppress
from typing import Annotated, get_args

import typer

from editanything.contents import inspect_file
from engine import VERSION
from engine.errors import OUT_OF_MEMORY, StudioError
from engine.execution.devices import collect_rarely
from engine.files.hub import HubClient
from engine.files.references import parse_location
from engine.files.source import resolve
from engine.methods.cwb.settings import Menu, Settings, load_menu
from engine.operations.configuration import format_config
from engine.reports.section import Section, format_setting
from ui.cli.console import complain, show
from ui.cli.running import command_for, run_recipe
from ui.manual import PAGES, read_page
from ui.operations import OPERATIONS

app = typer.Typer(
    help="Merge diffusion models by Consensus-Weighted Blending.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"consensus-studio {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


for _name, _operation in OPERATIONS.items():
    app.command(_name)(command_for(_operation))
app.command("run")(run_recipe)


@app.command()
def inspect(
    file: Annotated[
        str, typer.Argument(help="A file, shard index, model folder or hf:// reference.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a model is and how it was merged, from its headers."""
    inspection = inspect_file(resolve(parse_location(file), HubClient()))
    if as_json:
        typer.echo(inspection.model_dump_json(indent=1, ensure_ascii=True))
    else:
        show(inspection.sections())


def _menu_section(menu: Menu) -> Section:
    presets = load_menu(menu)
    table = [("Preset", "Purpose", "Settings that are not 0 or off")]
    for name, preset in presets.items():
        values = ((field, getattr(preset, field)) for field in Settings.model_fields)
        shown = (f if v is True else f"{f}={format_setting(v)}" for f, v in values if v)
        table.append((name, preset.purpose, " ".join(shown)))
    return Section(f"{menu} (default: {next(iter(presets))})", table=table)


@app.command()
def presets(
    name: Annotated[
        str | None, typer.Argument(help="Print this preset as a file for --config.")
    ] = None,
) -> None:
    """List the presets, or print one as a configuration."""
    if name is None:
        show([_menu_section(menu) for menu in get_args(Menu)])
        return
    known = {key: preset for menu in get_args(Menu) for key, preset in load_menu(menu).items()}
    if name not in known:
        raise StudioError(f"There is no preset named {name!r}. `consensus presets` lists them.")
    typer.echo(format_config(known[name]))


@app.command()
def docs(
    page: Annotated[str | None, typer.Argument(help=f"One of: {', '.join(PAGES)}.")] = None,
) -> None:
    """Print the manual, or one page of it. No model is opened."""
    typer.echo("\n".join(map(read_page, [page] if page else PAGES)))
    typer.echo("No tensor was read, so there is no report.", err=True)


@app.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. By default this machine alone.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default the first free one from 7860.")
    ] = None,
) -> None:
    """Serve the web app, and run its jobs."""
    from ui.web.server import launch

    launch(host, port)


@app.command()
def worker() -> None:
    """Run the jobs of an app, which may be on another machine."""
    from ui.cli.background import work

    work()


@app.command()
def jobs(
    delete: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Delete this job and its files.")
    ] = None,
) -> None:
    """List every visitor's jobs in the app, with their folders."""
    from ui.cli.background import manage_jobs

    manage_jobs(delete or [])


def main() -> None:
    # Being terminated unwinds like Ctrl-C, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    collect_rarely()
    try:
        app()
    except StudioError as error:
        message = str(error)
    except MemoryError:
        message = OUT_OF_MEMORY
    except OSError as error:  # of no input or result: standard output, or a library's cache
        message = (
            f"{error.filename or 'A file'}: cannot be read or written ({error.strerror or error}). "
            "Check the free disk space and the permissions."
        )
    else:
        return
    complain("Error", message)
    with suppress(OSError):
        sys.stdout.close()  # or Python tries again at exit to write what it holds
    sys.exit(1)
