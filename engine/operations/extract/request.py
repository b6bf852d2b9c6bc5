"""What an extraction is asked to do."""

from typing import Self

from pydantic import Field, model_validator

from engine.files.source import Location
from engine.lora.adapter import MAX_RANK
from engine.operations.merge.request import NameOptions
from engine.operations.request import FileRequest, ModelInputOptions, PatternOptions
from engine.options import Lines, Options

USUAL_RANK = 32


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


class DiscardOptions(PatternOptions):
    discard: Lines = Field((), description="Leave matching tensors of the fine-tune out.")


class ExtractRequest(FileRequest):
    """Make a LoRA from a fine-tune and its base."""

    inputs: tuple[Location, ...] = Field(min_length=1, max_length=1, description="The fine-tune.")
    output: str = Field(min_length=1, description="The file to write, or FOLDER/ for PEFT.")
    base: Location = Field(description="The model that it was trained from.")
    size: RankOptions = RankOptions()
    reading: ModelInputOptions = ModelInputOptions()
    naming: NameOptions = NameOptions()
    layers: DiscardOptions = DiscardOptions()
