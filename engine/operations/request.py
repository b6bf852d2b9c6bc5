"""What a user asks for. The command line and the web app are both built from these fields."""

from pathlib import Path
from types import MappingProxyType
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError, model_validator

from engine.lora.adapter import MAX_RANK
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Cosine, Menu, Settings
from engine.numerics.formulas import MAX_INPUTS
from engine.tasks import Request

Mismatch = Literal["skip", "zeros", "error"]
SaveDtype = Literal["auto", "fp32", "fp16", "bf16"]
Device = Literal["auto", "cpu", "cuda"]

COALESCING_PRESET = "balanced_sim_mean"
METHOD_MENUS: dict[str, Menu | None] = {"components": "lora", "delta": "delta", "stack": None}
_NOT_FOR_METHOD = {
    "components": ("strength", "strength_for", "rank"),
    "delta": ("sweep", "sweep_grid"),
    "stack": ("sweep", "sweep_grid", "preset", "config", "weight"),
}


def _one_a_line(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, (line.strip() for entry in entries for line in entry.splitlines())))


Lines = Annotated[tuple[str, ...], AfterValidator(_one_a_line)]
Dequantize = Annotated[
    bool, Field(description="Take FP8 inputs, plain or scaled, at their true values.")
]
_Strength = Annotated[float, Field(ge=-100, le=100)]
_STRENGTHS = TypeAdapter(list[_Strength])


class BlendRequest(Request):
    """What merging and coalescing have in common."""

    fewest_inputs: ClassVar[int] = 2

    inputs: tuple[Path, ...] = Field(
        description="Files, shard indexes, folders or hf://owner/repo/path. The first is Model A."
    )
    output: str = Field(
        min_length=1, description="The file to write, or FOLDER/ for a folder like Model A's."
    )
    preset: str | None = Field(
        None, description="A named set of all twelve settings. `consensus presets` lists them."
    )
    config: Settings | None = Field(
        None,
        description="JSON or TOML with all twelve settings, or a merged file whose settings to "
        "reuse. It replaces the preset.",
    )
    weight: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] = Field(
        (), description="An input's prior, once for each input. 0 removes it. Equal by default."
    )
    mismatch: Mismatch = Field(
        "skip",
        description="Where an input lacks a layer or has another shape: keep Model A's, "
        "blend with zeros, or stop.",
    )
    save_dtype: SaveDtype = Field(
        "auto",
        description="The dtype of blended tensors; auto is Model A's. "
        "A layer with an FP32 input stays FP32.",
    )
    override_dtype: bool = Field(False, description="Use the save dtype for FP32 layers too.")
    exclude: Lines = Field((), description="Keep matching layers from Model A, unblended.")
    discard: Lines = Field((), description="Leave matching layers out of the result.")
    glob: bool = Field(False, description="Read patterns as globs, not as regular expressions.")
    overwrite: bool = Field(False, description="Replace an existing output. Inputs never are.")

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if not self.fewest_inputs <= len(self.inputs) <= MAX_INPUTS:
            raise ValueError(
                f"give {self.fewest_inputs} to {MAX_INPUTS} inputs, not {len(self.inputs)}"
            )
        if self.weight and len(self.weight) != len(self.inputs):
            raise ValueError(
                f"give one weight for each of the {len(self.inputs)} inputs, not {len(self.weight)}"
            )
        if self.weight and not any(self.weight):
            raise ValueError("at least one weight must be above 0")
        return self


class StrengthOptions(BaseModel):
    strength: tuple[_Strength, ...] = Field(
        (), description="A LoRA's strength, once for each. It may be negative or 0. 1 by default."
    )
    strength_for: Lines = Field(
        (),
        description="PATTERN=S gives matching layers another strength, and PATTERN=S,S one for "
        "each LoRA. The last match holds.",
    )

    def strength_rules(self) -> list[tuple[str, list[float]]]:
        rules = []
        for line in self.strength_for:
            pattern, _, values = line.rpartition("=")
            try:
                rules.append((pattern.strip(), _STRENGTHS.validate_python(values.split(","))))
            except ValidationError:
                pattern = ""
            if not pattern.strip():
                raise ValueError(f"'{line}' is not PATTERN=S, with S from -100 to 100")
        return rules

    def _check_strengths(self, loras: int) -> None:
        counts = [len(values) for _, values in self.strength_rules() if len(values) > 1]
        for count in (len(self.strength) or loras, *counts):
            if count != loras:
                raise ValueError(f"give one strength for each of the {loras} LoRAs, not {count}")


class MergeRequest(StrengthOptions, BlendRequest):
    """Merge 2 to 8 models, LoRAs or embeddings by Consensus-Weighted Blending."""

    kind: Literal["auto", "checkpoint", "diffusion-model", "text-encoder", "lora", "embedding"] = (
        Field("auto", description="What the inputs are, if their tensors do not show it.")
    )
    device: Device = Field(
        "auto", description="Where the arithmetic runs; auto is the CPU, as reading is the limit."
    )
    lazy_load: bool = Field(True, description="Stream the inputs, and do not hold them in memory.")
    force_clear_cache: bool = Field(
        False, description="Collect garbage and empty the CUDA cache before each layer. Slow."
    )
    dequantize: Dequantize = False
    method: Literal["components", "delta", "stack"] = Field(
        "components",
        description="LoRA: blend the factors, blend the weight changes, which keeps more of LoRAs "
        "that were trained apart, or add those up, as loading them together does.",
    )
    rank: int | None = Field(
        None, ge=1, le=MAX_RANK, description="LoRA, delta or stack: cut the result to this rank."
    )
    names: Literal["auto", "comfy", "kohya", "diffusers", "peft"] = Field(
        "auto",
        description="LoRA: whose names to write. auto is comfy, but peft for "
        "adapter_model.safetensors and Model A's for a folder.",
    )
    include_1d_diffs: bool = Field(
        False, description="LoRA: blend direct changes to biases and norms too, in FP32."
    )
    sweep: bool = Field(
        False, description="LoRA: report the weights that other settings would give."
    )
    sweep_grid: SweepGrid | None = Field(
        None, description="LoRA: JSON or TOML with lists of the values to sweep. Implies --sweep."
    )
    force: bool = Field(False, description="Merge inputs that look unrelated or incomplete.")

    fixed_when_shared = MappingProxyType({"lazy_load": True})

    @property
    def wants_gpu(self) -> bool:
        return self.device == "cuda"

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        self._check_strengths(len(self.inputs))
        for name in _NOT_FOR_METHOD[self.method]:
            if getattr(self, name):
                hint = "; use --method delta or stack" * (self.method == "components")
                raise ValueError(
                    f"--{name.replace('_', '-')} is not for --method {self.method}{hint}"
                )
        if self.method != "components" and self.mismatch == "zeros":
            raise ValueError(f"--mismatch zeros is not for --method {self.method}")
        return self


class BakeRequest(StrengthOptions, Request):
    """Add LoRAs to a model's weights."""

    inputs: tuple[Path, ...] = Field(
        min_length=2, max_length=MAX_INPUTS, description="The model, then up to 7 LoRAs."
    )
    output: str = Field(min_length=1, description="The file to write, or FOLDER/ for a folder.")
    glob: bool = Field(False, description="Read patterns as globs, not as regular expressions.")
    save_dtype: SaveDtype = Field("auto", description="The dtype of the tensors that change.")
    dequantize: Dequantize = False
    force: bool = Field(False, description="Bake what fits, even if most layers do not.")
    overwrite: bool = Field(False, description="Replace an existing output. Inputs never are.")

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        self._check_strengths(len(self.inputs) - 1)
        return self

    def as_merge(self) -> MergeRequest:
        """For opening the inputs and laying out the result, as a merge does."""
        shared = type(self).model_fields.keys() - StrengthOptions.model_fields.keys()
        return MergeRequest(override_dtype=True, **{name: getattr(self, name) for name in shared})


class CoalesceRequest(BlendRequest):
    """Shorten an embedding by joining similar rows. Of 2 to 8, a merge is made first."""

    fewest_inputs: ClassVar[int] = 1

    target: int = Field(
        0, ge=0, description="Stop at this many rows. 0 goes on while pairs qualify."
    )
    threshold: Cosine = Field(0.95, description="The lowest cosine at which two rows are joined.")
    window: float = Field(
        0.1, ge=0, le=1, description="How far apart they may be, as a share of the length."
    )
    vision_boundaries: bool = Field(
        False,
        description="Check the first and last rows against Model A's, and keep those as they are.",
    )
    boundary_reference: Path | None = Field(
        None,
        description="A clean vision embedding. Its boundaries are searched for in each input, and "
        "the rows outside them are dropped.",
    )
    boundary_threshold: Cosine = Field(
        0.95, description="The lowest cosine that counts as a boundary."
    )

    @property
    def has_boundaries(self) -> bool:
        return self.vision_boundaries or self.boundary_reference is not None

    def limits(self) -> dict[str, object]:
        """What a record says of the coalescing."""
        fields = self.model_dump(exclude=set(BlendRequest.model_fields))
        reference = self.boundary_reference
        return fields | {
            "vision_boundaries": self.has_boundaries,
            "boundary_reference": reference and reference.name,
        }

    def as_merge(self) -> MergeRequest:
        """The merge that comes first, which may be of one input."""
        fields = {name: getattr(self, name) for name in BlendRequest.model_fields}
        if not (self.preset or self.config):
            fields["preset"] = COALESCING_PRESET
        return MergeRequest.model_construct(kind="embedding", **fields)
