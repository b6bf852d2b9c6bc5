"""Cutting a LoRA layer into the pieces that are merged, and arranging those as output layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from engine.errors import StudioError
from engine.families.tables import Layer, RowRange
from engine.lora.adapter import Role, given_twice
from engine.lora.identity import Located, spellings_of
from engine.lora.patches import Patch
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.grid import SweepGrid
from engine.methods.protocol import DeltaMethod
from engine.methods.statistics import LayerStatistics
from engine.operations.inputs import Input
from engine.operations.merge.decisions import Decision

Providers = Mapping[Input, Sequence[Located]]  # in input order
Patches = dict[Input, tuple[Located, Patch]]

OTHER_FORM: dict[Role, Role] = {"pair": "diff", "diff": "pair"}  # of a weight's delta


@dataclass(eq=False)
class _Piece:
    """What is merged in one go: a whole layer or, where q, k and v are apart, one part."""

    name: str
    block: str
    part: int | None
    decision: Decision
    # Whatever is measured: the sources of a blend, None being zeros, or all that fit a copy.
    patches: Mapping[Input, Patch | None]
    dtype: str
    layer_stats: LayerStatistics | None = field(default=None, init=False)

    @cached_property
    def anchor(self) -> Patch:
        return next(patch for patch in self.patches.values() if patch)

    @cached_property
    def ranks(self) -> list[int]:
        return [patch.rank if patch else 0 for patch in self.patches.values()]

    @property
    def keeps_factors(self) -> bool:
        return all(patch.has_factors for patch in self.patches.values() if patch)

    @property
    def working_bytes(self) -> int:
        """About what a thread holds: a few FP32 copies of the inputs, and their Gram matrices."""
        rank, (outputs, inputs) = sum(self.ranks), self.anchor.shape
        if self.keeps_factors:
            copies = 3 if isinstance(self, DeltaPiece) else 2
            return 4 * copies * rank * (outputs + inputs + 2 * rank)
        copies = 2 if rank else len(self.patches) + 2
        return 4 * copies * outputs * inputs


@dataclass(eq=False)
class ComponentPiece(_Piece):
    """Its factors are blended or, without a `blender`, the first input's are copied."""

    blender: Blender | None = None
    grid: SweepGrid | None = None
    scale: float = 1  # of the result

    @cached_property
    def rank(self) -> int:
        """Of the result. It is 0 for a direct delta."""
        return max(self.ranks) if self.blender else self.anchor.rank


@dataclass(eq=False)
class DeltaPiece(_Piece):
    """Its deltas are combined by `method`, at a strength for each."""

    method: DeltaMethod
    strengths: Sequence[float]
    weights: Sequence[float]  # as shares of the largest, among inputs with this layer or not

    @cached_property
    def rank(self) -> int:
        """Of the result, before factors that are kept side by side are cut to `method.rank`."""
        if self.keeps_factors or not self.anchor.rank:
            return sum(self.ranks)
        return min(self.method.rank or sum(self.ranks), *self.anchor.shape)


Piece = ComponentPiece | DeltaPiece


@dataclass(frozen=True, slots=True)
class RowBlock:
    """Rows of a piece's `up`, which go to an output from its row `start` on."""

    piece: Piece
    rows: RowRange
    start: int


@dataclass(frozen=True, slots=True)
class Assembly:
    """How one output layer is put together. It has its pieces' components, one after another."""

    part: int
    outputs: int
    blocks: Sequence[RowBlock]

    @property
    def pieces(self) -> list[Piece]:
        return list(dict.fromkeys(block.piece for block in self.blocks))

    @property
    def rank(self) -> int:
        return sum(piece.rank for piece in self.pieces)

    def shapes(self, kernel: int, limit: int = 0) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of `down` and `up`. Convolutions keep the anchor's kernel, or else get `kernel`.

        The rank is cut to `limit`, or else to the method's."""
        pieces = self.pieces
        anchor = pieces[0].anchor
        if anchor.down is None:
            return (), (self.outputs, *anchor.up.shape[1:])[: len(anchor.up.shape)]
        rank, inputs, ones = self.rank, anchor.down.shape[1:], anchor.up.shape[2:]
        asked = (piece.method.rank or 0 for piece in pieces if isinstance(piece, DeltaPiece))
        limit = limit or max(asked, default=0)
        if 0 < limit < rank:
            rank = min(limit, self.outputs, anchor.shape[1])
        # LyCORIS flattens some convolutions, and only ComfyUI would load the result in that form.
        if anchor.construction and kernel and len(inputs) == 1 and not inputs[0] % kernel**2:
            inputs, ones = (inputs[0] // kernel**2, kernel, kernel), (1, 1)
        return (rank, *inputs), (self.outputs, rank, *ones)


def _swapped(outputs: int) -> tuple[RowRange, RowRange]:
    return (outputs // 2, outputs), (0, outputs // 2)


def line_up(providers: Providers, role: Role) -> dict[int | None, Patches]:
    """For each piece, the inputs' patches, with their rows in the native order."""
    # A pair and a direct delta may stand for the same rows, so both are cut alike. A part
    # that a pattern has emptied counts too, as that pattern holds for the other inputs' rows.
    apart = any(
        located.is_part
        for located in spellings_of(providers)
        if role in located.entry.patches
        or OTHER_FORM.get(role) in located.entry.patches
        or not (located.entry.patches or located.entry.whole)
    )
    found = [(s, x) for s, group in providers.items() for x in group if role in x.entry.patches]
    pieces: dict[int | None, Patches] = {}
    for source, located in found:
        layer, patch = located.layer, located.entry.patches[role]
        cut: dict[int | None, Patch] = {located.part if apart else None: patch}
        if apart and located.part is None:
            runs = layer.part_rows(patch.shape[0])
            cut = {part: replace(patch, rows=(run,)) for part, run in enumerate(runs)}
        elif layer.swapped and located.part is not None:
            cut = {None: replace(patch, rows=_swapped(patch.shape[0]))}
        for part, rows in cut.items():
            _, first = pieces.setdefault(part, {}).setdefault(source, (located, rows))
            if first is not rows:
                raise given_twice(first.up, rows.up)
    return dict(sorted(pieces.items(), key=lambda item: item[0] or 0))


def split_rivals(providers: Providers, found: Patches, other: Patches) -> tuple[Patches, Patches]:
    """Settle a piece that some inputs have as a pair and some as a direct delta.

    Writing both would change the weight twice, so the earliest input's form holds. Returns those of
    `found` that stay, and those of `other`, which have the other form, that give way to them.
    """
    owner = next(source for source in providers if source in found or source in other)
    if owner not in found:
        return {source: item for source, item in found.items() if source in other}, {}
    if owner in other:
        return found, {}
    return found, {source: item for source, item in other.items() if source not in found}


def _fuse(layer: Layer, pieces: Sequence[Piece]) -> Assembly:
    """Each part keeps its own components, on a block diagonal. A missing part changes nothing."""
    first = pieces[0]
    outputs = first.anchor.shape[0] // layer.shares[first.part or 0] * sum(layer.shares)
    blocks, runs = [], layer.part_rows(outputs)
    for piece in pieces:
        start, stop = runs[piece.part or 0]
        if piece.anchor.shape != (stop - start, first.anchor.shape[1]):
            raise StudioError(
                f"{piece.anchor.up.path}: {piece.name} is of another size than {first.name} in "
                f"{first.anchor.up.path.name}. Choose LoRAs trained on one model."
            )
        blocks.append(RowBlock(piece, (0, stop - start), start))
    return Assembly(0, outputs, blocks)


def arrange(layer: Layer, pieces: Sequence[Piece], *, splits: bool) -> list[Assembly]:
    """Lay pieces out as the native layer or, with `splits`, as diffusers' layers."""
    first, outputs = pieces[0], pieces[0].anchor.shape[0]
    if first.part is not None and not splits:
        return [_fuse(layer, pieces)]
    if first.part is None and layer.fused and splits:
        return [
            Assembly(part, stop - start, [RowBlock(first, (start, stop), 0)])
            for part, (start, stop) in enumerate(layer.part_rows(outputs))
        ]
    if layer.swapped and splits:
        late, early = _swapped(outputs)
        blocks = [RowBlock(first, late, 0), RowBlock(first, early, outputs - outputs // 2)]
        return [Assembly(0, outputs, blocks)]
    sizes = {piece: piece.anchor.shape[0] for piece in pieces}
    return [Assembly(p.part or 0, n, [RowBlock(p, (0, n), 0)]) for p, n in sizes.items()]
