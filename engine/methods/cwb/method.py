"""Consensus-Weighted Blending as a method: `cwb` for models and embeddings, and `components`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, StringConstraints

from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Menu, Settings, find_preset
from engine.methods.protocol import InputKind, LoraMethod, Method


class CwbMethod(Method):
    """A method that is steered by the twelve settings."""

    verb = "blended"
    own_menu: ClassVar[Menu | None] = None

    preset: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] | None = Field(
        None, description="A named set of all twelve settings. `consensus presets` lists them."
    )
    config: Settings | None = Field(
        None,
        description="JSON or TOML with all twelve settings, which replace the preset. Or a merged "
        "file, whose method, weights and patterns come too.",
    )

    @classmethod
    def menu_for(cls, kind: InputKind) -> Menu:
        return cls.own_menu or kind

    def resolved(self, kind: InputKind) -> Self:
        """`config` holds the settings in force, and `preset` their name if they have one."""
        preset, settings = find_preset(self.menu_for(kind), self.preset)
        if self.config:
            return self.with_options(preset=None)
        return self.with_options(preset=preset, config=settings)

    @property
    def settings(self) -> Settings:
        if self.config is None:
            raise RuntimeError("the method has not been resolved")
        return self.config


class Cwb(CwbMethod):
    name = "cwb"
    purpose = "weighs each row of each input by how well it agrees with the others"
    kinds = ("dense", "embedding")


class Components(CwbMethod, LoraMethod):
    name = "components"
    purpose = "pairs up the components of LoRAs from one training run, and blends each factor"

    sweep: bool = Field(
        False, description="LoRA: report the weights that other settings would give."
    )
    sweep_grid: SweepGrid | None = Field(
        None, description="LoRA: JSON or TOML with lists of the values to sweep. Implies --sweep."
    )

    @property
    def grid(self) -> SweepGrid | None:
        if self.sweep and self.sweep_grid is None:
            return SweepGrid()
        return self.sweep_grid
