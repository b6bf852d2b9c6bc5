"""What a merge method is: its options, and the arithmetic for the kinds of input that it takes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from engine.files.source import Location
from engine.lora.adapter import MAX_RANK
from engine.methods.statistics import RowStatistics
from engine.methods.tiles import Chunk, Mask, Tile
from engine.numerics.arrays import Doubles, Floats
from engine.numerics.deltas import Delta
from engine.numerics.formulas import MAX_INPUTS, Backend
from engine.options import Options

InputKind = Literal["dense", "lora", "embedding"]


class Method(Options):
    """A method's fields are its options. Methods that share an option share its definition."""

    name: ClassVar[str]
    purpose: ClassVar[str]  # for help texts, after its name
    kinds: ClassVar[tuple[InputKind, ...]]
    verb: ClassVar[str]  # "90% of its parameters ..."
    implied_by: ClassVar[tuple[str, ...]] = ()  # options that choose it where no method is named
    takes_weights: ClassVar[bool] = True
    takes_negative_weights: ClassVar[bool] = False
    most_inputs: ClassVar[int] = MAX_INPUTS
    needs_base: ClassVar[bool] = False
    takes_zeros: ClassVar[bool] = True  # in the place of a layer that an input lacks

    @classmethod
    def default_weight(cls, inputs: int) -> float:  # noqa: ARG003
        return 1.0

    @classmethod
    def weights_for_share(cls, share: float) -> tuple[float, float]:
        """The weights of A and B that a ratio, or a number in a block list, stands for."""
        return 1 - share, share

    def resolved(self, kind: InputKind) -> Self:  # noqa: ARG002
        """With the defaults that depend on the kind of input filled in."""
        return self


class TensorMethod(Method):
    """A method for whole models. It is handed each tensor a tile at a time, on any thread."""

    kinds: ClassVar[tuple[InputKind, ...]] = ("dense",)
    measures_by_weight: ClassVar[bool] = True  # if not, several ratios share one measurement

    @property
    def measures(self) -> bool:
        """Whether it must see a whole tensor before it can mix any of it."""
        return False

    def measure(self, read: Callable[[], Iterator[Chunk]], weights: tuple[float, ...]) -> Any:
        """Whatever `mix` needs to know of a tensor. Each call of `read` is one pass over it."""
        raise NotImplementedError

    def mask(self, tensor: str, letter: str) -> Mask | None:  # noqa: ARG002
        """Ones and zeros by which an input's difference from the base is multiplied."""
        return None

    @abstractmethod
    def mix(self, tile: Tile, measured: Any, /) -> RowStatistics:
        """Store a tile's result, or raise `SavedDtypeOverflowError` if that is not finite.

        The rows in which an input holds NaN then come again, without that input."""


class BaseOption(Options):
    base: Location | None = Field(
        None,
        description="The model that the inputs were trained from. Their differences from it are "
        "merged.",
    )


class DifferenceMethod(BaseOption, TensorMethod):
    """A method whose tiles hold the inputs' differences from a base model."""

    needs_base = True


class LoraMethod(Method):
    kinds = ("lora",)

    include_1d_diffs: bool | None = Field(
        None,
        description="LoRA: blend direct changes to biases and norms too, in FP32. By default all "
        "methods do but components.",
    )


@dataclass(frozen=True)
class LayerDeltas:
    """One layer of the LoRAs that have it. The sign of each one's strength is in its delta."""

    deltas: Sequence[Delta]
    strengths: Doubles  # without their signs
    weights: Doubles  # as shares of the largest among all inputs, with this layer or not
    is_vector: bool  # a bias or a norm, held as one column
    backend: Backend
    gram: Callable[[Floats], Floats]  # the dot product of every row with every row


@dataclass(frozen=True)
class Combined:
    """The sum of `terms`, with each row of each multiplied by its entry in `row_weights`.

    Where all inputs have factors, so do the terms, and their ranks add up to the inputs'."""

    terms: Sequence[Delta]
    row_weights: Doubles  # (rows, terms)
    row_stats: RowStatistics
    products: Doubles | None = None  # inner products of the deltas and, last, of the result


class DeltaMethod(LoraMethod):
    """A method for LoRAs that works on their weight changes, whatever form those are stored in."""

    takes_zeros = False

    rank: int | None = Field(
        None, ge=1, le=MAX_RANK, description="LoRA: cut the result to this rank."
    )

    @abstractmethod
    def combine(self, layer: LayerDeltas) -> Combined:
        """It may overwrite the deltas' factors."""
