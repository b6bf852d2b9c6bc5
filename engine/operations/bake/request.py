"""What a bake is asked to do."""

from typing import Literal, Self

from pydantic import Field, model_validator

from engine.files.source import Location
from engine.methods.strengths import StrengthOptions
from engine.numerics.formulas import MAX_INPUTS
from engine.operations.block_lists import BlockOptions
from engine.operations.request import FileRequest, ModelInputOptions, PatternOptions


class BakeRequest(FileRequest):
    """Add LoRAs to a model's weights."""

    inputs: tuple[Location, ...] = Field(
        min_length=2, max_length=MAX_INPUTS, description="The model, then up to 7 LoRAs."
    )
    reading: ModelInputOptions = ModelInputOptions()
    strengths: StrengthOptions = StrengthOptions()
    rules: BlockOptions = BlockOptions()
    layers: PatternOptions = PatternOptions()
    expert: Literal["auto", "high", "low"] = Field(
        "auto",
        description="In a Wan 2.2 folder, the high-noise or the low-noise transformer. auto reads "
        "it from each LoRA's file name.",
    )
    rounding: Literal["unbiased", "nearest"] = Field(
        "unbiased",
        description="unbiased keeps a change that is too weak for the dtype's last digit, on "
        "average. nearest may round it away.",
    )

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        self.strengths.check_strengths(len(self.inputs) - 1)
        return self
