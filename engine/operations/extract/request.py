"""What an extraction is asked to do."""

from pydantic import Field

from engine.files.source import Location
from engine.operations.convert.request import RankOptions
from engine.operations.merge.request import NameOptions
from engine.operations.request import FileRequest, ModelInputOptions, PatternOptions
from engine.options import Lines

USUAL_RANK = 32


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
