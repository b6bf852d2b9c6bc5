"""Rules that give some layers their own numbers, by pattern or by block, and what they reached."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from engine.errors import StudioError
from engine.families.blocks import BlockMap, LayerName, map_blocks
from engine.families.tables import Family
from engine.operations.block_lists import read_blocks
from engine.operations.filters import Pattern
from engine.operations.inputs import Input
from engine.reports.section import Section
from engine.units import count_of, some_of

ByLetter = dict[str, float]
Quantity = Literal["weight", "strength", "strength factor"]


class Reach(BaseModel):
    """A pattern or a block, what it sets for each input, and the layers in which it holds."""

    rule: str
    sets: Quantity
    values: ByLetter
    layers: list[str]


@dataclass
class _Rule:
    label: str
    values: ByLetter
    layers: dict[str, None] = field(default_factory=dict)  # in order, and each once


class Rules:
    """Of the patterns that match a layer the last one holds, and without any its block's rule.

    `spread` turns the numbers of the rule that it is told of into one for each input."""

    def __init__(
        self,
        sets: Quantity,
        spread: Callable[[str, Sequence[float]], ByLetter],
        *,
        patterns: Iterable[tuple[str, Sequence[float]]] = (),
        blocks: Sequence[str] = (),
        glob: bool = False,
    ) -> None:
        self._sets, self._spread, self._given = sets, spread, read_blocks(blocks)
        self._by_pattern = [
            (Pattern(sets, text, glob=glob), _Rule(text, spread(f"the pattern '{text}'", numbers)))
            for text, numbers in patterns
        ]
        self.has_blocks = bool(blocks)
        self._map: BlockMap | None = None
        self._by_block: dict[str, _Rule] = {}
        self._unlisted: set[str] = set()

    def __bool__(self) -> bool:
        return self.has_blocks or bool(self._by_pattern)

    @property
    def tables(self) -> list[ByLetter]:
        return [rule.values for rule in self._rules()]

    def find_blocks(
        self, source: Input, family: Family | None, layers: Iterable[LayerName], *, lora: bool
    ) -> None:
        """Put the lists in the order of `source`'s blocks. With `lora`, LoRAs' short ones fit."""
        if not self.has_blocks:
            return
        self._map = map_blocks(family, layers, lora=lora, whole=source.identity.kind != "lora")
        if self._map is None:
            option = "--weight-for" if self._sets == "weight" else "--strength-for"
            raise StudioError(
                f"{source.model.path}: is of no family whose blocks are known. "
                f"Use {option} with patterns, in the place of --blocks."
            )
        subject = f"{source.model.path}: {family.name if family else 'this model'}"
        for block, numbers in self._given.by_block(self._map, subject).items():
            self._by_block[block] = _Rule(block, self._spread(f"the block {block}", numbers))

    def of_layer(
        self, spellings: Collection[str], layer: LayerName | None, noted_as: str | None = None
    ) -> ByLetter | None:
        """The values of the rule that holds, if any does. The report lists it as `noted_as`."""
        hits = [rule for pattern, rule in self._by_pattern if any(map(pattern.matches, spellings))]
        block = self._map.block_of(layer) if self._map and layer else None
        rule = hits[-1] if hits else self._by_block.get(block or "")
        if noted_as and rule:
            rule.layers[noted_as] = None
        elif noted_as and block and block not in self._by_block and self._given.lists:
            self._unlisted.add(block)
        return rule.values if rule else None

    def reach(self) -> list[Reach]:
        return [
            Reach(rule=rule.label, sets=self._sets, values=rule.values, layers=list(rule.layers))
            for rule in self._rules()
        ]

    def warnings(self) -> list[str]:
        found = [warning for pattern, _ in self._by_pattern for warning in pattern.warnings()]
        if self._by_block and not any(rule.layers for rule in self._by_block.values()):
            found.append("--blocks reaches no layer.")
        unlisted = sorted(self._unlisted - {"BASE", "IN", "OUT"})
        if unlisted:
            found.append(
                f"The list of --blocks has no number for {count_of(len(unlisted), 'block')} with "
                f"layers, where it changes nothing: {some_of(unlisted)}."
            )
        return found

    def _rules(self) -> list[_Rule]:
        return [*self._by_block.values(), *(rule for _, rule in self._by_pattern)]


def rule_sections(rules: Sequence[Reach]) -> list[Section]:
    table = [("Block or pattern", "Sets", "Layers", "From", "To")]
    for item in rules:
        values = ", ".join(f"{letter} {value:g}" for letter, value in item.values.items())
        ends = item.layers or ["-"]
        count = f"{len(item.layers):,}"
        table.append((item.rule, f"{item.sets}: {values}", count, ends[0], ends[-1]))
    return [Section("Rules", table=table)] if rules else []
