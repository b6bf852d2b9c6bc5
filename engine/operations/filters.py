"""Exclude and discard patterns."""

import fnmatch
from collections.abc import Collection
from typing import Literal

from engine.errors import StudioError
from engine.expressions import Expression, ExpressionError, SlowExpressionError

Verdict = Literal["discard", "exclude"]


class Pattern:
    """A pattern over names that notes whether it ever matched. `purpose` names it in messages."""

    def __init__(self, purpose: str, text: str, *, glob: bool) -> None:
        self.purpose, self.text, self.glob = purpose, text, glob
        self._used = False
        source = fnmatch.translate(text) if glob else text
        try:
            self._expression = Expression(source, "match" if glob else "search")
        except ExpressionError as error:
            raise self._refusal(error) from error

    def matches(self, name: str) -> bool:
        try:
            found = self._expression.matches(name)
        except ExpressionError as error:
            raise self._refusal(error) from error
        self._used |= found
        return found

    def _refusal(self, error: ExpressionError) -> StudioError:
        remedy = "Correct it, or add --glob for patterns like *.bias."
        if isinstance(error, SlowExpressionError):
            remedy = "Simplify it: repeats within repeats are the usual cause."
        return StudioError(f"The {self.purpose} pattern '{self.text}' {error}. {remedy}")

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
        if "discard" in hits:
            return "discard"
        return "exclude" if hits else None

    def warnings(self) -> list[str]:
        return [warning for pattern in self._patterns for warning in pattern.warnings()]
