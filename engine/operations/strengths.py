"""How strongly each LoRA acts in each layer."""

from collections.abc import Collection, Sequence

from engine.methods.strengths import StrengthOptions
from engine.operations.filters import Pattern


class Strengths:
    """`letters` are those of the LoRAs. Of the patterns that match a layer, the last one holds."""

    def __init__(self, options: StrengthOptions, letters: Sequence[str], *, glob: bool) -> None:
        def by_letter(values: Sequence[float]) -> dict[str, float]:
            if len(values) == 1:
                return dict.fromkeys(letters, values[0])
            return dict(zip(letters, values, strict=True))

        self.usual = by_letter(options.strength or [1.0])
        self._rules = [
            (Pattern("strength", text, glob=glob), by_letter(values))
            for text, values in options.strength_rules()
        ]

    def idle(self) -> list[str]:
        """The letters of the LoRAs that are at strength 0 everywhere."""
        tables = [self.usual, *(table for _, table in self._rules)]
        return [letter for letter in self.usual if not any(table[letter] for table in tables)]

    def of_layer(self, spellings: Collection[str]) -> dict[str, float]:
        hits = [table for pattern, table in self._rules if any(map(pattern.matches, spellings))]
        return hits[-1] if hits else self.usual

    def warnings(self) -> list[str]:
        return [warning for pattern, _ in self._rules for warning in pattern.warnings()]
