"""The manual: the pages under docs/, which are installed with the program."""

from engine.errors import StudioError
from engine.resources import DOCS

PAGES = (
    "merging",
    "loras",
    "baking",
    "blocks",
    "converting",
    "extracting",
    "families",
    "embeddings",
    "editanything",
    "app",
    "deployment",
    "api",
    "method",
    "files",
    "recipes",
    "benchmarks",
    "quality",
    "architecture",
)


def read_page(name: str) -> str:
    if name not in PAGES:
        raise StudioError(f"The manual has no page {name!r}. Choose one of: {', '.join(PAGES)}.")
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")
