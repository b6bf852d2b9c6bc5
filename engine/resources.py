"""Where the manual, the page templates and the presets are.

A checkout has them at its top level. The wheel has them in `engine/bundled`: see pyproject.toml.
"""

from pathlib import Path

_BUNDLED = Path(__file__).with_name("bundled")
_ROOT = _BUNDLED if _BUNDLED.is_dir() else Path(__file__).parents[1]

ASSETS = _ROOT / "assets"
DOCS = _ROOT / "docs"
PRESETS = _ROOT / "presets"
