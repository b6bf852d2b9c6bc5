"""What a conversion is asked to do."""

from typing import Self

from pydantic import Field, model_validator

from engine.files.source import Location
from engine.lora.adapter import MAX_RANK
from engine.operations.block_lists import BlockOptions
from engine.operations.merge.request import NameOptions
from engine.operations.request import FileRequest, ModelInputOptions, PatternOptions
from engine.operations.take import TakeOptions
from engine.options import Lines, Options


class RankOptions(Options):
    rank: int | None = Field(None, ge=1, le=MAX_RANK, description="LoRA: the rank of each layer.")
    energy: float | None = Field(
        None,
        gt=0,
        le=1,
        description="LoRA: give each layer the lowest rank that keeps this share of its energy.",
    )

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if self.rank and self.energy:
            raise ValueError("give a rank or an energy, not both")
        return self


class FilterOptions(PatternOptions):
    exclude: Lines = Field((), description="Copy matching layers as they are.")
    discard: Lines = Field((), description="Leave matching layers out of the result.")


class ConvertRequest(FileRequest):
    """Resize, rename or rescale a LoRA, or cast or prune a model."""

    inputs: tuple[Location, ...] = Field(min_length=1, max_length=1, description="The file.")
    size: RankOptions = RankOptions()
    strength: float = Field(1, ge=-100, le=100, description="Multiply the LoRA's strength by this.")
    prune: bool = Field(
        False, description="Leave out a model's EMA weights and other remains of training."
    )
    reading: ModelInputOptions = ModelInputOptions()
    parts: TakeOptions = TakeOptions()
    naming: NameOptions = NameOptions()
    rules: BlockOptions = BlockOptions()
    layers: FilterOptions = FilterOptions()
