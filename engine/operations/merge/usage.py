"""The rule that most of every input must take part in a merge."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from engine.errors import StudioError
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import DISCARDED, EXCLUDED, Decision


class LeftOutError(StudioError):
    """Most of an input would take no part."""


class Usage:
    """How much of each input takes part, counted in `unit`: layers, parameters or rows."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._used: Counter[Input] = Counter()
        self._unused: dict[Input, Counter[str]] = defaultdict(Counter)

    def add(self, source: Input, amount: int, why_unused: str | None = None) -> None:
        if why_unused:
            self._unused[source][why_unused] += amount
        else:
            self._used[source] += amount

    def add_layer(
        self, holders: Iterable[Input], decisions: Sequence[Decision], amount: int = 1
    ) -> None:
        """Count a layer for the inputs that hold it, unless it is dropped or a pattern keeps it."""
        kept = [d for d in decisions if d.action != "dropped"]
        if not kept or any(d.reason in {EXCLUDED, DISCARDED} for d in decisions):
            return
        for source in holders:
            takes_part = any(source in d.sources or source in d.weightless for d in kept)
            self.add(source, amount, None if takes_part else kept[0].reason)

    def require_most(self, merge: Merge, remedy: str) -> None:
        """Refuse an input that is mostly left out, unless --force or a small weight asks for it."""
        for source, causes in self._unused.items():
            unused, used = causes.total(), self._used[source]
            if unused > used and not (merge.force or source.is_faint):
                raise LeftOutError(
                    f"{source.model.path}: {unused:,} of its {unused + used:,} {self._unit} would "
                    f"take no part ({causes.most_common(1)[0][0]}). {remedy}, or add --force."
                )
