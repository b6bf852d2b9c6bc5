"""How strongly each LoRA acts in each layer."""

from collections.abc import Collection, Sequence

from engine.operations.filters import Pattern
from engine.operations.request import StrengthOptions


class Strengths:
    """`letters` are those of the LoRAs. Of the patterns that match a layer, the last one holds."""

    def __init__(self, options: StrengthOptions, letters: Sequence[str], *, glob: bool) -> None:
        def by_letter(values: Sequence[float]) -> dict[str, float]:
            return dict(zip(letters, [*values] * len(letters), strict=False))

        self.usual = by_letter(options.strength or [1.0])
        self._rules = [
            (Pattern("strength", text, glob=glob), by_letter(values))
            for text, values in options.strength_rules()
        ]

    def acts(self, letter: str) -> bool:
        return any(table[letter] for table in (self.usual, *(rule for _, rule in self._rules)))

    def of_layer(self, spellings: Collection[str]) -> dict[str, float]:
        hits = [table for pattern, table in self._rules if any(map(pattern.matches, spellings))]
        return hits[-1] if hits else self.usual

    def warnings(self) -> list[str]:
        return [warning for pattern, _ in self._rules for warning in pattern.warnings()]

    def record(self, letters: Sequence[str]) -> dict[str, object]:
        """What a record says of them, for the LoRAs that took part."""
        rules = [{"pattern": p.text, "strengths": [t[x] for x in letters]} for p, t in self._rules]
        fields: dict[str, object] = {"strengths": [self.usual[letter] for letter in letters]}
        return fields | ({"strength_for": rules, "glob": self._rules[0][0].glob} if rules else {})
