"""What a merge is asked to do."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from engine.files.source import Location
from engine.methods.choice import NEGATIVE, WEIGHT_RULES, WEIGHTS, ZEROS, MethodChoice
from engine.methods.protocol import Method
from engine.methods.ratios import Ratios, check_ratios, mixture
from engine.methods.registry import METHODS
from engine.methods.strengths import pattern_rules
from engine.numerics.formulas import MAX_INPUTS
from engine.operations.block_lists import BlockOptions
from engine.operations.request import FileRequest, ModelInputOptions, OutputOptions, PatternOptions
from engine.operations.take import TakeOptions
from engine.options import Lines, Options

_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
_WEIGHTS = TypeAdapter(list[_Weight])


class MergeInputOptions(ModelInputOptions):
    kind: Literal["auto", "checkpoint", "diffusion-model", "text-encoder", "lora", "embedding"] = (
        Field("auto", description="What the inputs are, if their tensors do not show it.")
    )


class BlendOutputOptions(OutputOptions):
    override_dtype: bool = Field(
        False, description="Use the save dtype for layers with an FP32 input too, which keep FP32."
    )

    @property
    def keeps_fp32(self) -> bool:
        return not self.override_dtype


class NameOptions(Options):
    names: Literal["auto", "comfy", "kohya", "diffusers", "peft"] = Field(
        "auto",
        description="LoRA: whose names to write. auto is those that load in the most programs, "
        "but peft for adapter_model.safetensors and Model A's for a folder.",
    )


class LayerRules(PatternOptions):
    mismatch: Literal["skip", "zeros", "error"] = Field(
        "skip",
        description="Where an input lacks a layer or has another shape: keep Model A's, "
        "blend with zeros, or stop.",
    )
    exclude: Lines = Field((), description="Keep matching layers from Model A, unblended.")
    discard: Lines = Field((), description="Leave matching layers out of the result.")


class WeightOptions(BlockOptions):
    weight_for: Lines = Field(
        (),
        description="PATTERN=W,W gives matching layers a weight for each input, and PATTERN=W "
        "B's share. The last match holds.",
    )

    def weight_rules(self) -> list[tuple[str, list[float]]]:
        return pattern_rules(self.weight_for, _WEIGHTS, "PATTERN=W,W, with a weight for each input")


class MachineOptions(Options):
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where the arithmetic runs; auto is the CPU, as reading is the limit."
    )
    lazy_load: bool = Field(True, description="Stream the inputs, and do not hold them in memory.")
    force_clear_cache: bool = Field(
        False, description="Collect garbage and empty the CUDA cache before each layer. Slow."
    )


class BlendRequest(FileRequest):
    """What merging and coalescing have in common."""

    inputs: tuple[Location, ...] = Field(
        description="Files, shard indexes, folders or hf://owner/repo/path. The first is Model A."
    )
    weight: tuple[_Weight, ...] = Field(
        (), description="An input's weight, once for each input. 0 removes it. Equal by default."
    )
    saving: BlendOutputOptions = BlendOutputOptions()
    layers: LayerRules = LayerRules()

    @property
    def input_counts(self) -> range:
        return range(1, MAX_INPUTS + 1)

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        count = len(self.inputs)
        if count not in self.input_counts:
            fewest, most = self.input_counts[0], self.input_counts[-1]
            wanted = f"{fewest} to {most}" if fewest < most else str(most)
            hint = " (`consensus convert` changes one file)" if count == 1 else ""
            raise ValueError(f"give {wanted} inputs, not {count}{hint}")
        if self.weight and len(self.weight) != count:
            raise ValueError(
                f"give one weight for each of the {count} inputs, not {len(self.weight)}"
            )
        if self.weight and not any(self.weight):
            raise ValueError("at least one weight must be above 0")
        return self


class MergeRequest(BlendRequest):
    """Merge 2 to 8 models, LoRAs or embeddings."""

    ratio: Ratios = ()
    reading: MergeInputOptions = MergeInputOptions()
    naming: NameOptions = NameOptions()
    method: MethodChoice = MethodChoice.model_validate({})
    rules: WeightOptions = WeightOptions()
    parts: TakeOptions = TakeOptions()
    machine: MachineOptions = MachineOptions()

    fixed_when_shared = MappingProxyType({"lazy_load": True})

    @property
    def input_counts(self) -> range:
        """With a base, one input is enough: its difference is scaled or thinned."""
        most = METHODS.get(self.method.method, Method).most_inputs
        return range(1 if self.method.base else 2, most + 1)

    @property
    def ratio_replaces(self) -> str:
        """The option that a ratio stands for."""
        return WEIGHTS if METHODS.get(self.method.method, Method).takes_weights else "strength"

    def mixture_at(self, ratio: float) -> tuple[float, ...]:
        return mixture(METHODS.get(self.method.method, Method), ratio)

    def at(self, ratio: float, output: str) -> Self:
        """The merge that one of the ratios stands for."""
        changes = {self.ratio_replaces: self.mixture_at(ratio)}
        return self.with_options(ratio=(), output=output, **changes)

    @model_validator(mode="after")
    def _ratios_fit(self) -> Self:
        if self.ratio:
            check_ratios(self.ratio, METHODS.get(self.method.method, Method), len(self.inputs))
            if self.options()[self.ratio_replaces]:
                raise ValueError(f"give --ratio or --{self.ratio_replaces}, not both")
        return self

    @property
    def has_rules(self) -> bool:
        return bool(self.rules.given())

    def inputs_at(self, weights: Sequence[float]) -> list[Location]:
        """Those that take part. Rules may give an input of weight 0 another in some layers."""
        pairs = zip(self.inputs, weights, strict=True)
        return [path for path, weight in pairs if weight or self.has_rules]

    @property
    def wants_gpu(self) -> bool:
        return self.machine.device == "cuda"

    @property
    def asks_of_method(self) -> list[str]:
        """The options in use, outside the method's own, that not every method takes."""
        in_use = {
            WEIGHTS: bool(self.weight),
            NEGATIVE: min(self.weight, default=0) < 0,
            WEIGHT_RULES: bool(self.rules.weight_rules()),
            ZEROS: self.layers.mismatch == "zeros",
        }
        return [option for option, used in in_use.items() if used]

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        self.method.check_strengths(len(self.inputs))
        self.method.check(self.asks_of_method)
        return self
