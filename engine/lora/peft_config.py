"""What a PEFT configuration says of each layer: whether it is trained, its rank and its alpha."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from engine.expressions import Expression

MAX_ALPHA = 1e30  # times any rank, it can still be written in FP32

Alpha = Annotated[float, Field(ge=-MAX_ALPHA, le=MAX_ALPHA, allow_inf_nan=False)]


class _Patterns:
    """PEFT's values by layer: the first pattern that matches the end of a name counts.

    A file may list each of its layers, and trying every pattern on every layer takes seconds, so
    plain names are looked up.
    """

    def __init__(self, table: Mapping[str, float] | None) -> None:
        self._values = list((table or {}).values())
        self._names: dict[str, int] = {}
        self._expressions: dict[int, Expression] = {}
        for place, pattern in enumerate(table or {}):
            if re.fullmatch(r"\^?(\w|\\?\.)+", pattern):
                self._names.setdefault(pattern.replace("\\", ""), place)
            else:
                self._expressions[place] = Expression(rf"(.*\.)?({pattern})", "fullmatch")

    def get(self, module: str, default: float) -> float:
        names = (f"^{module}", *_endings(module))
        places = [self._names[name] for name in names if name in self._names]
        places += [place for place, found in self._expressions.items() if found.matches(module)]
        return self._values[min(places)] if places else default


def _endings(module: str) -> list[str]:
    return [module.split(".", dots)[-1] for dots in range(module.count(".") + 1)]


class PeftConfig(BaseModel):
    """What a PEFT configuration says of layers and their strength. Other fields are kept."""

    model_config = ConfigDict(extra="allow")

    r: int | None = None
    rank_pattern: dict[str, int] | None = None
    target_modules: str | frozenset[str] | None = None
    # PEFT's default. Its LoHa and LoKr configurations call it alpha.
    lora_alpha: Alpha = Field(8, validation_alias=AliasChoices("lora_alpha", "alpha"))
    alpha_pattern: dict[str, Alpha] | None = None
    use_rslora: bool | None = False

    @cached_property
    def _alphas(self) -> _Patterns:
        return _Patterns(self.alpha_pattern)

    @cached_property
    def _ranks(self) -> _Patterns:
        return _Patterns(self.rank_pattern)

    @cached_property
    def _target_expression(self) -> Expression:
        return Expression(str(self.target_modules), "fullmatch")

    @property
    def is_neutral(self) -> bool:
        """Whether it gives scale 1 to every layer of the file that it was written for."""
        same_patterns = (self.alpha_pattern or {}) == (self.rank_pattern or {})
        return self.lora_alpha == self.r and same_patterns and not self.use_rslora

    def scale(self, module: str, rank: int) -> float:
        alpha = self._alphas.get(module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def misfit(self, module: str, rank: int | None) -> str | None:
        """How a layer contradicts this configuration, if it does."""
        stated = self._ranks.get(module, self.r or 0)
        if rank and stated and rank != stated:
            return f"gives {module} rank {stated}, but it has rank {rank}"
        if not self._targets(module):
            return f"does not have {module} among its target_modules"
        return None

    def _targets(self, module: str) -> bool:
        if not self.target_modules or self.target_modules == "all-linear":
            return True
        if isinstance(self.target_modules, str):
            return self._target_expression.matches(module)
        return not self.target_modules.isdisjoint(_endings(module))
