"""Reports as JSON, Markdown and HTML. Names and metadata stay text in each."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from engine.reports.section import Document, Section

_ASSETS = Path(__file__).parents[2] / "assets"
# An underscore between letters is plain text in Markdown, and tensor names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.")


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot break a line or a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def to_markdown(document: Document) -> str:
    blocks = [f"# {document.title}"]
    for section in document.sections:
        blocks += [f"## {section.title}", *map(_escape, section.lines)]
        if section.table:
            rows = [f"| {' | '.join(map(_escape, row))} |" for row in section.table]
            blocks.append("\n".join([rows[0], "|---" * len(section.table[0]) + "|", *rows[1:]]))
    return "\n\n".join(blocks) + "\n"


def _fill(template: str, parts: Sequence[Section], title: str = "") -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(_ASSETS)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["printable"] = printable
    return environment.get_template(template).render(sections=parts, title=title)


def to_html_fragment(parts: Sequence[Section]) -> str:
    """Sections for a page that loads `assets/report.css`."""
    return _fill("sections.html", parts)


def to_html(document: Document) -> str:
    return _fill("report.html", document.sections, document.title)


def to_json(document: Document) -> str:
    return document.report.model_dump_json(indent=1) + "\n"


RENDERERS: dict[str, Callable[[Document], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".html": to_html,
}
