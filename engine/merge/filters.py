"""Exclude and discard patterns."""

import fnmatch
import time
from collections.abc import Collection
from typing import Literal

import regex

from engine.errors import StudioError

Verdict = Literal["discard", "exclude"]

_TIME_LIMIT_S = 5.0  # for one pattern over all names


class Pattern:
    """`purpose` names it in messages."""

    def __init__(self, purpose: str, text: str, *, glob: bool) -> None:
        self.purpose, self.text, self.glob = purpose, text, glob
        self._used = False
        self._left_s = _TIME_LIMIT_S
        try:
            compiled = regex.compile(fnmatch.translate(text) if glob else text)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise StudioError(
                f"The {purpose} pattern '{text}' is not a regular expression ({error}). "
                "Correct it, or add --glob for patterns like *.bias."
            ) from error
        self._find = compiled.match if glob else compiled.search

    def matches(self, name: str) -> bool:
        started = time.perf_counter()
        try:
            found = self._find(name, timeout=max(self._left_s, 1e-6)) is not None
        except TimeoutError:
            raise StudioError(
                f"The {self.purpose} pattern '{self.text}' takes over {_TIME_LIMIT_S:.0f} s to "
                "match. Simplify it: repeats within repeats are the usual cause."
            ) from None
        self._left_s -= time.perf_counter() - started
        self._used |= found
        return found

    def warnings(self) -> list[str]:
        return [] if self._used else [f"The {self.purpose} pattern '{self.text}' matches nothing."]


class Filters:
    """A regular expression is searched for in a name. A glob must match all of it."""

    def __init__(self, *, exclude: Collection[str], discard: Collection[str], glob: bool) -> None:
        self._patterns = [Pattern("discard", text, glob=glob) for text in discard]
        self._patterns += [Pattern("exclude", text, glob=glob) for text in exclude]

    def verdict(self, spellings: Collection[str]) -> Verdict | None:
        """Judge a layer by all of its names. Discarding beats excluding."""
        hits = [p.purpose for p in self._patterns if any(map(p.matches, spellings))]
        return "discard" if "discard" in hits else "exclude" if hits else None

    def warnings(self) -> list[str]:
        return [warning for pattern in self._patterns for warning in pattern.warnings()]
