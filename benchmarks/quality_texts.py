"""Ten unlike texts, taken from Python and from the packages that the project installs."""

import re
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics

_PYTHON = Path(sysconfig.get_path("stdlib"))
_PACKAGES = Path(sysconfig.get_path("purelib"))
_WEB = "gradio/templates/frontend/assets"
_CHARACTERS = 200_000

Texts = dict[str, Callable[[], str]]


def _distinct(pieces: Iterable[str]) -> str:
    """Each line once, so that held-out lines are new, and from no piece more than a fifth."""
    lines = (line.strip() for piece in pieces for line in piece[: _CHARACTERS // 5].splitlines())
    return "\n".join(dict.fromkeys(filter(None, lines)))[:_CHARACTERS]


def _read(pattern: str, root: Path = _PACKAGES) -> list[str]:
    paths = sorted(path for path in root.glob(pattern) if path.is_file())
    if not paths:
        raise FileNotFoundError(f"The quality benchmark needs {root / pattern}")
    return [path.read_text(encoding="utf-8", errors="replace") for path in paths]


def _translations(*languages: str) -> str:
    """The messages of Gradio's interface, without the code around them."""
    files = (text for code in languages for text in _read(f"{_WEB}/{code}-????????.js"))
    return _distinct("\n".join(re.findall("`([^`]*)`", text)) for text in files)


CHOOSING: Texts = {
    "manual": lambda: _distinct(topics.values()),
    "cpp": lambda: _distinct(_read("torch/include/c10/core/*.h")),
    "css": lambda: _distinct(_read(f"{_WEB}/*.css")),
    "romance": lambda: _translations("ca", "es", "fr", "pt", "ro"),
    "cmake": lambda: _distinct(_read("torch/share/cmake/**/*.cmake")),
}
REPORTING: Texts = {
    "python": lambda: _distinct(_read("asyncio/*.py", _PYTHON)),
    "licences": lambda: _distinct(_read("*.dist-info/licenses/LICENSE*")),
    "javascript": lambda: _distinct(_read(f"{_WEB}/Index-*.js")),
    "germanic": lambda: _translations("de", "nb", "nl", "sv"),
    "xslt": lambda: _distinct(_read("sympy/utilities/mathml/data/*.xsl")),
}
