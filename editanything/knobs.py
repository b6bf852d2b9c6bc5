"""How strongly each mechanism acts. Every default is the value used in training."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from editanything.keys import TRAINED_BLOCKS, Build

_Scale = Annotated[float, Field(ge=-100, le=100)]
_Share = Annotated[float, Field(ge=0, le=1)]

_NEEDS = {
    "ref_adaln_proj": ("adaln_scale",),
    "role_embedding": ("enable_role_embedding", "role_strength"),
    "ref_attn": (
        *("ref_context_scale", "ref_start_block", "ref_end_block"),
        *("ref_attn_lora_strength", "ref_init_from"),
    ),
    "ref_visual_proj": ("ref_token_scale",),
}


class Knobs(BaseModel):
    strength_model: _Scale = Field(1.0, description="The strength of the standard LoRA.")
    adaln_scale: _Scale = Field(
        2.0, description="How much of the reference's overall look is taken. Above 3 it dominates."
    )
    ref_context_scale: _Scale = Field(
        0.01, description="How much of its fine detail is taken. From 0.05 motion freezes."
    )
    ref_token_scale: _Scale = Field(0.25, description="The size of the tokens that ref_attn reads.")
    ref_start_block: int = Field(
        TRAINED_BLOCKS[0], ge=0, description="The first block with ref_attn. Earlier are untrained."
    )
    ref_end_block: int = Field(
        TRAINED_BLOCKS[1], ge=0, description="The last block with ref_attn. Later are untrained."
    )
    ref_attn_lora_strength: _Scale = Field(1.0, description="The strength of ref_attn's own LoRA.")
    ref_init_from: Literal["attn2", "attn1"] = Field(
        "attn2", description="The attention that ref_attn builds on. Released weights need attn2."
    )
    enable_role_embedding: bool | None = Field(
        None,
        description="Mark the reference's tokens. By default on for the first build, and off for "
        "the continuation.",
    )
    role_strength: _Scale = Field(1.0, description="The size of that mark, where it is on.")
    ref_strength: _Share = Field(1.0, description="Below 1, the reference is partly noise.")
    guide_strength: _Share = Field(1.0, description="Below 1, the guide is partly noise.")
    ref_temporal_offset: int = Field(
        -1, ge=-16, le=16, description="The reference's place in time, in steps of 8 frames."
    )

    def for_build(self, build: Build | None) -> "Knobs":
        """The knobs alone, with the role embedding decided."""
        values = {name: getattr(self, name) for name in Knobs.model_fields}
        if self.enable_role_embedding is None:
            values["enable_role_embedding"] = build == "first"
        return Knobs(**values)

    def acting(self, extras: tuple[str, ...]) -> dict[str, float | bool | str]:
        """The values of the knobs that do something with these extras."""
        idle = {name for extra, names in _NEEDS.items() if extra not in extras for name in names}
        return self.model_dump(exclude=idle)

    def ignored(self, extras: tuple[str, ...], *, has_reference: bool) -> dict[str, str]:
        """The knobs that were moved and do nothing, each with the reason."""
        causes = {}
        if not self.enable_role_embedding:
            causes["role_strength"] = "while the role embedding is off"
        if not self.ref_context_scale:
            others = {*_NEEDS["ref_attn"], *_NEEDS["ref_visual_proj"]} - {"ref_context_scale"}
            causes |= dict.fromkeys(others, "while --ref-context-scale is 0")
        for extra in _NEEDS.keys() - extras:
            causes |= dict.fromkeys(_NEEDS[extra], f"without a module that has {extra}")
        if not has_reference:
            others = Knobs.model_fields.keys() - {"strength_model", "guide_strength"}
            causes = dict.fromkeys(others, "without a reference")
        return {
            name: causes[name]
            for name, field in Knobs.model_fields.items()
            if name in causes and getattr(self, name) != (field.default or False)
        }
