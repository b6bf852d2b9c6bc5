"""Reading `--blocks`: the lists that people copy from one another, and NAME=W."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator

from engine.errors import StudioError
from engine.families.blocks import BlockMap, names_in
from engine.options import Options

_NUMBERS = TypeAdapter(list[Annotated[float, Field(ge=-100, le=100)]])
# A list goes on after a comma or a bracket, and on lines that hold one number.
_WRAP = re.compile(r"(?<=[,\[(])\s+|\n(?=[ \t]*([\])]|[-\d.]+,?[ \t]*$))", re.MULTILINE)
_LABEL = re.compile(r"lbw=|[a-z][\w.+-]*(\s*:|\s+(?=\S+,))", re.IGNORECASE)  # as in presets' files
_NAME = re.compile(r"([a-z][\w-]*)\s*=", re.IGNORECASE)
_WRAPPING = " \t,[]()\"'"


def _as_texts(given: Any) -> Any:
    """JSON and TOML may hold one text, or a list as its numbers."""
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple):
        return given
    if given and all(isinstance(item, int | float) for item in given):
        given = [list(given)]
    return [",".join(map(str, item)) if isinstance(item, list) else item for item in given]


def _numbers(text: str, line: str) -> list[float]:
    try:
        return _NUMBERS.validate_python(re.split(r"\s*,\s*|\s+", text.strip(_WRAPPING)))
    except ValidationError as error:
        culprit = error.errors()[0]["input"]
        raise ValueError(
            f"'{line}' is neither a list of numbers nor NAME=W: '{culprit}' is no number from "
            "-100 to 100"
        ) from None


@dataclass
class BlockLists:
    """What was given. `named` has a block or a range of blocks, and its numbers."""

    lists: list[list[float]] = field(default_factory=list)
    named: list[tuple[str, list[float]]] = field(default_factory=list)

    def add(self, line: str) -> None:
        text = unicodedata.normalize("NFKC", line).strip(_WRAPPING)
        label = _LABEL.match(text)
        if label:
            text = text[label.end() :]
        unnamed, *rest = _NAME.split(text)
        if unnamed or not rest:
            self.lists.append(_numbers(unnamed, line))
        for name, numbers in zip(rest[::2], rest[1::2], strict=True):
            self.named.append((name.upper(), _numbers(numbers, line)))

    def by_block(self, blocks: BlockMap, subject: str) -> dict[str, Sequence[float]]:
        """Each block's numbers: one from each list, unless a name sets others."""
        found: dict[str, Sequence[float]] = {}
        if self.lists:
            order = self._order(blocks, subject)
            found = dict(zip(order, zip(*self.lists, strict=True), strict=True))
        known = names_in(blocks.longest)
        for text, numbers in self.named:
            if not set(names_in(text)) <= set(known):
                raise StudioError(
                    f"{subject} has no block {text}. Give --blocks names from: {blocks.longest}."
                )
            found |= dict.fromkeys(names_in(text), numbers)
        return found

    def _order(self, blocks: BlockMap, subject: str) -> list[str]:
        orders = {len(names_in(order)): order for order in blocks.orders}
        for numbers in self.lists:
            if len(numbers) not in orders:
                fitting = " or ".join(f"{length} ({order})" for length, order in orders.items())
                raise StudioError(
                    f"{subject} takes no list of {len(numbers)}. Give --blocks a list of {fitting}."
                )
        if len({len(numbers) for numbers in self.lists}) > 1:
            raise StudioError("The lists of --blocks differ in length. Give all in one order.")
        return names_in(orders[len(self.lists[0])])


def read_blocks(lines: Sequence[str]) -> BlockLists:
    """Raises `ValueError`."""
    found = BlockLists()
    for line in lines:
        found.add(line)
    return found


class BlockOptions(Options):
    blocks: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] = Field(
        (),
        description="A number for each block, as 1,0.5,0,... or as IN04=0.5. For models it is B's "
        "share, and for LoRAs a factor on the strength. Several lists are one for each input.",
    )

    @field_validator("blocks")
    @classmethod
    def _one_a_line(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        texts = (_WRAP.sub(" ", entry.replace("\r", "")) for entry in entries)
        lines = tuple(line.strip() for text in texts for line in text.splitlines() if line.strip())
        read_blocks(lines)
        return lines
