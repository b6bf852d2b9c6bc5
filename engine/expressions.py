"""Regular expressions from users and their files, within limits of time and memory."""

import re
import time
from typing import Literal

import regex

_TIME_LIMIT_S = 5.0  # for one expression over all names
_MOST_PARTS = 100_000
_PART = re.compile(
    r"(?P<recursion>\(\?(?:R|[+-]?\d|&|P[>&]))|(?P<repeat>\+|\{(?P<least>\d{1,12})[\d,]*\})"
    r"|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|."
)


class ExpressionError(Exception):
    """Its message continues a sentence that names the expression."""


class SlowExpressionError(ExpressionError):
    """It is valid, but cannot be afforded."""


def _check_size(text: str) -> None:
    """The compiler writes out each repeat, so `(a{9999}){999}` would take gigabytes."""
    groups, last = [0], 0
    for part in _PART.finditer("".join(text.split())):
        if part["recursion"]:
            raise SlowExpressionError("calls itself")
        if part[0] == "(":
            groups.append(0)
        elif part["repeat"]:
            groups[-1] += last * int(part["least"] or 1)
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
        if groups[-1] > _MOST_PARTS:
            raise SlowExpressionError(f"has over {_MOST_PARTS:,} parts, counting its repeats")


class Expression:
    def __init__(self, text: str, how: Literal["search", "match", "fullmatch"]) -> None:
        _check_size(text)
        try:
            self._find = getattr(regex.compile(text), how)
        except Exception as error:  # the compiler fails in many ways
            raise ExpressionError(f"is not a regular expression ({error})") from error
        self._left_s = _TIME_LIMIT_S

    def matches(self, name: str) -> bool:
        started = time.perf_counter()
        try:
            return self._find(name, timeout=max(self._left_s, 1e-6)) is not None
        except (TimeoutError, MemoryError):
            raise SlowExpressionError(f"takes over {_TIME_LIMIT_S:.0f} s to match") from None
        finally:
            self._left_s -= time.perf_counter() - started
