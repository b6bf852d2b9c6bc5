"""How strongly each LoRA acts in each layer."""

from collections.abc import Collection, Sequence

from engine.errors import StudioError
from engine.families.blocks import LayerName
from engine.methods.strengths import StrengthOptions
from engine.operations.rules import ByLetter, Reach, Rules


class Strengths:
    """`letters` are those of the LoRAs. A pattern sets a strength, and a block multiplies it."""

    def __init__(
        self,
        options: StrengthOptions,
        letters: Sequence[str],
        *,
        glob: bool,
        blocks: Sequence[str] = (),
    ) -> None:
        def spread(rule: str, values: Sequence[float]) -> ByLetter:
            if len(values) == 1:
                return dict.fromkeys(letters, values[0])
            if len(values) != len(letters):
                raise StudioError(
                    f"There are {len(values)} numbers for {rule}. Give one for all LoRAs, or one "
                    f"for each of the {len(letters)}."
                )
            return dict(zip(letters, values, strict=True))

        self.usual = spread("the strength", options.strength or [1.0])
        self._patterns = Rules("strength", spread, patterns=options.strength_rules(), glob=glob)
        self.factors = Rules("strength factor", spread, blocks=blocks)

    def idle(self) -> list[str]:
        """The letters of the LoRAs that are at strength 0 everywhere."""
        tables = [self.usual, *self._patterns.tables]
        return [letter for letter in self.usual if not any(table[letter] for table in tables)]

    def of_layer(
        self,
        spellings: Collection[str],
        layer: LayerName | None = None,
        noted_as: str | None = None,
    ) -> ByLetter:
        strengths = self._patterns.of_layer(spellings, layer, noted_as) or self.usual
        factors = self.factors.of_layer(spellings, layer, noted_as)
        if factors is None:
            return strengths
        return {letter: strength * factors[letter] for letter, strength in strengths.items()}

    def reach(self) -> list[Reach]:
        return self.factors.reach() + self._patterns.reach()

    def warnings(self) -> list[str]:
        return self.factors.warnings() + self._patterns.warnings()
