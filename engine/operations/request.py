"""The parts that the requests of operations on model files are composed of."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from engine.errors import StudioError
from engine.files.header import TensorSpec
from engine.files.model import SHARD, Model
from engine.files.quantisation import dequantized
from engine.files.source import Location
from engine.options import Options
from engine.tasks import Request

_SAVE_DTYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


class StreamOptions(Options):
    stream: bool = Field(
        False, description="Read hf:// inputs by range, and keep nothing of them on the disk."
    )


class InputOptions(StreamOptions):
    force: bool = Field(
        False, description="Go on with inputs that look unrelated or incomplete, and use what fits."
    )

    def admit(self, model: Model) -> Model:
        """The model as the operation is to see it."""
        if not model.tensors:
            raise StudioError(f"{model.path}: holds no tensors. Download or save it again.")
        shard = None if model.folder else SHARD.search(model.path.name)
        if shard and int(shard[2]) > 1 and not self.force:
            raise StudioError(
                f"{model.path}: is one shard of {int(shard[2])}. Give its folder or its "
                ".index.json file, or add --force to merge this part alone."
            )
        return model


class ModelInputOptions(InputOptions):
    dequantize: bool = Field(
        False, description="Take FP8, ComfyUI's int8 and GGUF inputs at their true values."
    )

    def admit(self, model: Model) -> Model:
        model = super().admit(model)
        return dequantized(model) if self.dequantize else model


class OutputOptions(Options):
    save_dtype: Literal["auto", "fp32", "fp16", "bf16", "fp8"] = Field(
        "auto",
        description="The dtype of the tensors that change; auto is the first input's. fp8 saves "
        "a model's large layers as ComfyUI does, changed or not.",
    )
    overwrite: bool = Field(False, description="Replace an existing output. Inputs never are.")

    @property
    def keeps_fp32(self) -> bool:
        """Whether a layer with an FP32 input stays FP32, whatever the save dtype."""
        return False

    def dtype_for(self, sources: Sequence[TensorSpec]) -> str:
        """The dtype of what is made from `sources`, the first of which is the anchor."""
        wanted = _SAVE_DTYPES.get(self.save_dtype, sources[0].dtype)
        has_wide_source = any(source.dtype in {"F32", "F64"} for source in sources)
        return "F32" if self.keeps_fp32 and has_wide_source and wanted != "F64" else wanted


class PatternOptions(Options):
    glob: bool = Field(False, description="Read patterns as globs, not as regular expressions.")


class FileRequest(Request):
    """Of an operation that reads model files, and writes one."""

    inputs: tuple[Location, ...]
    output: str = Field(
        min_length=1, description="The file to write, or FOLDER/ for a folder like Model A's."
    )
    reading: InputOptions = InputOptions()
    saving: OutputOptions = OutputOptions()
