"""Consensus-Weighted Blending as a method: `cwb` for models and embeddings, and `components`."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, StringConstraints

from engine.methods.cwb.blend import Blender, count_agreeing_rows
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Menu, Settings, find_preset
from engine.methods.protocol import BaseOption, InputKind, LoraMethod, Method, TensorMethod
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Chunk, Tile
from engine.numerics.arrays import Integers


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


@lru_cache(maxsize=256)
def _blender(settings: Settings, weights: tuple[float, ...]) -> Blender:
    return Blender(settings, np.array(weights, np.float64))


class CwbSettings(CwbMethod):
    """`cwb` without a base, as coalescing uses it."""

    name = "cwb"


class Cwb(BaseOption, CwbMethod, TensorMethod):
    name = "cwb"
    purpose = "weighs each row of each input by how well it agrees with the others"
    kinds = ("dense", "embedding")

    @property
    def measures(self) -> bool:
        return self.settings.preserve_common_prefix

    def measure(self, read: Callable[[], Iterator[Chunk]], weights: tuple[float, ...]) -> Integers:
        """The common prefixes."""

        def count_agreeing(members: Integers) -> int:
            for chunk in read():
                agreeing = count_agreeing_rows([chunk.inputs[i] for i in members])
                if agreeing < len(chunk.inputs[0]):
                    break
            return chunk.start + agreeing

        return _blender(self.settings, weights).find_prefixes(count_agreeing)

    def mix(self, tile: Tile, prefixes: Integers | None, /) -> RowStatistics:
        blender = _blender(self.settings, tile.weights)
        if prefixes is None or tile.is_vector:
            return blender.blend(tile.rows, weighed=not tile.is_vector)
        return blender.blend_after(tile.rows, prefixes - tile.start, tile.count)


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
