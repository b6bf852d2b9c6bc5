"""The options that say how strongly each LoRA acts."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from engine.options import Lines, Options

_Strength = Annotated[float, Field(ge=-100, le=100)]
_STRENGTHS = TypeAdapter(list[_Strength])


def pattern_rules(
    lines: Sequence[str], numbers: TypeAdapter[list[float]], form: str
) -> list[tuple[str, list[float]]]:
    """Split lines like PATTERN=1,2. `form` describes them in the `ValueError` for any other."""
    rules = []
    for line in lines:
        pattern, _, values = line.rpartition("=")
        try:
            rules.append((pattern.strip(), numbers.validate_python(values.split(","))))
        except ValidationError:
            pattern = ""
        if not pattern.strip():
            raise ValueError(f"'{line}' is not {form}")
    return rules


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
        return pattern_rules(self.strength_for, _STRENGTHS, "PATTERN=S, with S from -100 to 100")

    def check_strengths(self, loras: int) -> None:
        counts = [len(values) for _, values in self.strength_rules() if len(values) > 1]
        for count in (len(self.strength) or loras, *counts):
            if count != loras:
                raise ValueError(f"give one strength for each of the {loras} LoRAs, not {count}")
