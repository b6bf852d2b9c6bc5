"""Reports as JSON, Markdown and HTML. Names and metadata stay text in each."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from pydantic_core import to_json

from engine.files.names import is_printable
from engine.reports.section import Document
from engine.resources import ASSETS

if TYPE_CHECKING:
    import jinja2

# An underscore between letters is plain text in Markdown, and tensor names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.")


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot break a line or a terminal."""
    if is_printable(text):
        return text
    return "".join(c if is_printable(c) else c.encode("unicode_escape").decode() for c in text)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def to_markdown(document: Document) -> str:
    blocks = [f"# {_escape(document.title)}"]
    for section in document.sections:
        blocks += [f"## {_escape(section.title)}", *map(_escape, section.lines)]
        if section.table:
            rows = [f"| {' | '.join(map(_escape, row))} |" for row in section.table]
            blocks.append("\n".join([rows[0], "|---" * len(section.table[0]) + "|", *rows[1:]]))
    return "\n\n".join(blocks) + "\n"


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.FileSystemLoader(ASSETS)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = printable
    return environment


def fill(template: str, **values: object) -> str:
    """One of the templates in `assets`. Every value is escaped."""
    return _templates().get_template(template).render(**values)


def to_page(document: Document) -> str:
    """For the app, which shows the headline itself. Details without a chart are folded away."""
    shown = [*document.overview, *(part for part in document.details if part.charts)]
    return fill(
        "sections.html",
        warnings=document.report.warnings,
        sections=[replace(part, table=()) if part.charts else part for part in shown],
        folded=[replace(part, charts=()) for part in document.details],
    )


def to_html(document: Document) -> str:
    return fill("report.html", sections=document.sections, folded=(), title=document.title)


def _json_lines(document: Document) -> Iterator[bytes]:
    """A line for each field, and for each entry of a list, as there may be 200,000."""
    dump = partial(to_json, inf_nan_mode="null")
    for number, (name, value) in enumerate(document.report):
        yield b'%s\n"%s": ' % (b"," if number else b"{", name.encode())
        if isinstance(value, list) and value:
            for place, entry in enumerate(value):
                yield (b",\n " if place else b"[\n ") + dump(entry)
            yield b"\n]"
        else:
            yield dump(value)
    yield b"\n}\n"


# By a file's suffix: its content, in pieces.
RENDERERS: dict[str, Callable[[Document], Iterable[bytes]]] = {
    ".json": _json_lines,
    ".md": lambda document: [to_markdown(document).encode()],
    ".html": lambda document: [to_html(document).encode()],
}
