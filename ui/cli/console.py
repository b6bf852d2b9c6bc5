"""What the command line prints: results on standard output, the rest on standard error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table

from engine.progress import Pace, Progress, Watcher
from engine.reports.render import printable
from engine.reports.section import Section


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # a pipe has no edge to wrap at
    return console


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def complain(label: str, text: str) -> None:
    style = "yellow" if label == "Warning" else "red"
    _console(stderr=True).print(f"{label}: {printable(text)}", style=style, soft_wrap=True)


def show(sections: Sequence[Section]) -> None:
    console = _console()
    for section in sections:
        console.print(f"\n{printable(section.title)}", style="bold")
        for line in section.lines:
            say(line)
        if section.table:
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
            )
            for heading in section.table[0]:
                table.add_column(printable(heading), overflow="fold")
            for row in section.table[1:]:
                table.add_row(*map(printable, row))
            console.print(table)


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    """Show a bar with rate and time left, where standard error is a terminal."""
    console = _console(stderr=True)
    columns = progress.BarColumn(20), progress.TextColumn("{task.fields[text]}", markup=False)
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task, pace = bar.add_task("", text="Starting", total=None), Pace()

        def update(state: Progress) -> None:
            bar.update(
                task, text=pace.describe(state), completed=state.done, total=state.total or None
            )

        yield update
