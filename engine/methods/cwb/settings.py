"""The twelve settings of a blend, and the preset menus that name sets of them."""

import tomllib
from functools import cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.errors import StudioError
from engine.resources import PRESETS

Menu = Literal["dense", "embedding", "lora", "delta"]
Consensus = Literal["mean", "median", "median_low"]
Cosine = Annotated[float, Field(ge=-1, le=1)]
Exponent = Annotated[float, Field(ge=0, le=100)]


class Settings(BaseModel):
    """No setting has a default, so a configuration cannot inherit one unnoticed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    consensus_type: Consensus = Field(
        description="The centre that inputs are compared with. median_low takes the lower of two "
        "middle values."
    )
    alignment_method: Literal["index", "similarity"] = Field(
        description="How embedding rows and LoRA components find their partners."
    )
    alignment_threshold: Cosine = Field(
        description="The lowest cosine at which two rows may become partners."
    )
    similarity_threshold: Cosine = Field(
        description="An input less similar to the consensus than this gets no weight."
    )
    power_alpha: Exponent = Field(
        description="Higher values favour the inputs nearest the consensus."
    )
    diversity_beta: Exponent = Field(
        description="Higher values favour inputs that differ from the consensus."
    )
    rescale_norm: bool = Field(description="Give each blended row the mean length of its inputs.")
    global_scale: float = Field(ge=-100, le=100, description="Multiplies whatever is blended.")
    dynamic_similarity_contrast: bool = Field(
        description="Spread each row's similarities over 0.7 to 1 before weighing."
    )
    soft_comfort_bandpass: bool = Field(
        description="Make the diversity term gentle: 1.5 - s, where otherwise it is 1.001 - s."
    )
    position_weight: float = Field(
        ge=0, le=1, description="How far similarity alignment prefers partners at a like position."
    )
    preserve_common_prefix: bool = Field(
        description="Copy from Model A the leading rows on which all inputs agree."
    )


class Preset(Settings):
    """A named choice of all twelve settings."""

    purpose: str

    def settings(self) -> Settings:
        return Settings(**self.model_dump(exclude={"purpose"}))


@cache
def load_menu(menu: Menu) -> dict[str, Preset]:
    """Return a menu's presets. The first is its default."""
    tables = tomllib.loads((PRESETS / f"{menu}.toml").read_text(encoding="utf-8"))
    inherited = load_menu(tables.pop("extends")) if "extends" in tables else {}
    return {name: Preset(**table) for name, table in tables.items()} | inherited


def find_preset(menu: Menu, name: str | None) -> tuple[str, Settings]:
    """Look a preset up, or the menu's default."""
    presets = load_menu(menu)
    name = name or next(iter(presets))
    if name not in presets:
        raise StudioError(
            f"There is no {menu} preset named {name!r}. Choose one of: {', '.join(presets)}."
        )
    return name, presets[name].settings()
