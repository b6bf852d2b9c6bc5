"""The options that say how strongly each LoRA acts."""

from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from engine.options import Lines, Options

_Strength = Annotated[float, Field(ge=-100, le=100)]
_STRENGTHS = TypeAdapter(list[_Strength])


class StrengthOptions(Options):
    strength: tuple[_Strength, ...] = Field(
        (), description="A LoRA's strength, once for each. It may be negative or 0. 1 by default."
    )
    strength_for: Lines = Field(
        (),
        description="PATTERN=S gives matching layers another strength, and PATTERN=S,S one for "
        "each LoRA. The last match holds.",
    )

    def strength_rules(self) -> list[tuple[str, list[float]]]:
        rules = []
        for line in self.strength_for:
            pattern, _, values = line.rpartition("=")
            try:
                rules.append((pattern.strip(), _STRENGTHS.validate_python(values.split(","))))
            except ValidationError:
                pattern = ""
            if not pattern.strip():
                raise ValueError(f"'{line}' is not PATTERN=S, with S from -100 to 100")
        return rules

    def check_strengths(self, loras: int) -> None:
        counts = [len(values) for _, values in self.strength_rules() if len(values) > 1]
        for count in (len(self.strength) or loras, *counts):
            if count != loras:
                raise ValueError(f"give one strength for each of the {loras} LoRAs, not {count}")
