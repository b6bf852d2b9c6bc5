"""Quantities as people read them."""

import math
from collections.abc import Sequence

from rich.filesize import decimal


def format_bytes(count: float) -> str:
    return decimal(int(count))


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def format_share(share: float) -> str:
    """A percentage that shows 0% and 100% only where they are exact."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def round_down(limit: float) -> float:
    """To four places, so that the value as it is printed still admits what `limit` does."""
    return math.floor(limit * 1e4) / 1e4


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
