"""The part of the typed report that only LoRA merges have."""

from pydantic import BaseModel, JsonValue

from engine.methods.statistics import Fidelity


class Spread(BaseModel):
    minimum: float
    mean: float
    maximum: float


class DimensionGroup(BaseModel):
    """Layers alike in shape, ranks and reference. A dry run leaves the measurements out."""

    down_dimensions: tuple[int, ...]
    up_dimensions: tuple[int, ...]
    ranks: dict[str, int]  # by the letter of each input that has the layer
    reference: str
    alignment: str
    layers: int
    matrices: list[str]  # reference rank x source rank, for each source
    source_components: int
    structural_slots: int
    explicit_zeros: int
    matches: int | None = None
    reference_only: int | None = None
    candidate_similarity: Spread | None = None
    match_percentiles: dict[int, float] | None = None
    norm_ratio: Spread | None = None


class LayerFigure(BaseModel):
    layer: str
    value: float


class SweepRow(BaseModel):
    """Effective contributors are 1 over the sum of the squared weights."""

    settings: dict[str, JsonValue]
    accepted: int
    contributors: int
    fallbacks: int
    mean_largest_weight: float
    max_largest_weight: float
    mean_effective: float
    min_effective: float


class RankGrowth(BaseModel):
    """Fused layers that were put together from parts."""

    layers: int
    largest_input_rank: int
    rank: int


class RankCut(BaseModel):
    """Shares of the energy, over the layers that were cut to a lower rank."""

    layers: int
    kept: float
    lowest: list[LayerFigure]


class LoraReport(BaseModel):
    method: str
    strengths: dict[str, float] = {}  # by letter, where no pattern sets others
    largest_rank: int
    cut: RankCut | None = None
    family: str | None
    names: str
    loads_in: list[str]  # the programs known to apply every layer of the result
    layers: dict[str, int]  # pairs by action, and direct changes
    groups: list[DimensionGroup]
    rank_growth: list[RankGrowth]
    lowest_coverage: list[LayerFigure] = []
    largest_norm_changes: list[LayerFigure] = []
    fidelity: Fidelity | None = None
    fidelity_by_block: dict[str, Fidelity] = {}
    sweep: list[SweepRow] = []
