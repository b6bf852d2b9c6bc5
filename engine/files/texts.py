"""Configurations and other JSON, as editors save them, and within bounds."""

import json
import re
from typing import Any

from pydantic_core import from_json

from engine.errors import StudioError
from engine.files.source import InputPath, Stamp, read_bytes
from engine.units import format_bytes

_MOST_BYTES, _MOST_VALUES = 100_000_000, 1_000_000
# Up to the next comma or bracket outside a string: each comes before one value.
_VALUE = re.compile(rb'(?:[^",\[{]++|"(?:[^"\\]++|\\.)*+")*+[,\[{]', re.DOTALL)


class TooManyValuesError(ValueError):
    """JSON that would take many times its size in memory."""


def read_text(path: InputPath, most_bytes: int = _MOST_BYTES) -> str:
    """UTF-8 with or without a byte order mark, or UTF-16, which PowerShell's `>` writes."""
    if Stamp.of(path).size_bytes > most_bytes:
        raise StudioError(
            f"{path}: is over {format_bytes(most_bytes)}, which is too large for a "
            "configuration. Check that it is the file you mean."
        )
    data = read_bytes(path)
    return data.decode(json.detect_encoding(data), errors="replace")


def _has_more_values(data: bytes, most: int) -> bool:
    if len(data) <= most or sum(map(data.count, b",[{")) <= most:
        return False
    position = 0
    for _ in range(most + 1):
        if not (match := _VALUE.match(data, position)):
            return False
        position = match.end()
    return True


def parse_json(text: str | bytes, most_values: int = _MOST_VALUES) -> Any:
    """Raises `ValueError`."""
    data = text.encode() if isinstance(text, str) else text
    if _has_more_values(data, most_values):
        raise TooManyValuesError(f"it holds over {most_values:,} values")
    return from_json(data)
