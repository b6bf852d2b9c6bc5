"""The option that gives the mixture of two inputs as one number."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from engine.methods.protocol import Method

MOST_RATIOS = 12  # every thread holds every result open


def _as_list(given: Any) -> Any:
    """One number, text with commas, or a list of either."""
    items = given if isinstance(given, list | tuple) else [given]
    return [part for item in items for part in (item.split(",") if type(item) is str else [item])]


Ratios = Annotated[
    tuple[Annotated[float, Field(ge=-100, le=100)], ...],
    BeforeValidator(_as_list),
    Field(
        description="B's share of two inputs, in place of --weight. Several, repeated or as "
        "0.25,0.5, give a result each in the folder OUT, from one reading of the inputs."
    ),
]


def mixture(method: type[Method], ratio: float) -> tuple[float, ...]:
    """The weights or strengths of A and B, as one would type them: 1 - 0.7 is 0.3."""
    return tuple(round(float(weight), 12) for weight in method.weights_for_share(ratio))


def check_ratios(ratios: Sequence[float], method: type[Method], inputs: int) -> None:
    """Raise `ValueError` if these ratios mean nothing for the method, or would share a name."""
    if inputs != 2:
        raise ValueError(f"--ratio is for two inputs, not {inputs}. Give --weight for each")
    if len(ratios) > MOST_RATIOS:
        raise ValueError(f"give up to {MOST_RATIOS} ratios, not {len(ratios)}")
    if len({f"{ratio + 0:g}" for ratio in ratios}) < len(ratios):
        raise ValueError("give each ratio once")
    for ratio in ratios:
        if min(mixture(method, ratio)) < 0 and not method.takes_negative_weights:
            raise ValueError(f"a ratio is B's share, from 0 to 1, and cannot be {ratio:g}")
