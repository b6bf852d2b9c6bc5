"""Cutting a LoRA layer into the pieces that are blended, and those into the tensors written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine.errors import StudioError
from engine.families.tables import Family, Layer, RowRange
from engine.files.header import TensorSpec
from engine.lora.adapter import Adapter, Role, given_twice
from engine.lora.identity import Located, locate, split_span
from engine.lora.patches import Patch
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.grid import SweepGrid
from engine.methods.protocol import DeltaMethod
from engine.methods.statistics import LayerStatistics
from engine.operations.inputs import Input
from engine.operations.merge.decisions import Decision

Providers = Mapping[Input, Sequence[Located]]  # in input order
Found = dict[Input, tuple[Located, Patch]]

OTHER_FORM: dict[Role, Role] = {"pair": "diff", "diff": "pair"}  # of a change to a weight


@dataclass(slots=True, eq=False)
class Piece:
    """A whole layer or, where q, k and v are apart in some input, its part number `part`."""

    name: str
    block: str
    part: int | None
    decision: Decision
    # Whatever is measured: the sources of a blend, None being zeros, or all that fit a copy.
    patches: Mapping[Input, Patch | None]
    dtype: str
    blender: Blender | None
    # These three are for the methods that work on weight changes.
    strengths: Sequence[float] = ()
    most_rank: int | None = None
    method: DeltaMethod | None = None
    grid: SweepGrid | None = None
    largest_prior: float = 1  # among all inputs, whether they have this layer or not
    layer_stats: LayerStatistics | None = None
    anchor: Patch = field(init=False)
    ranks: list[int] = field(init=False)
    rank: int = field(init=False)  # of its result; 0 for a direct change

    def __post_init__(self) -> None:
        self.anchor = next(patch for patch in self.patches.values() if patch)
        self.ranks = [patch.rank if patch else 0 for patch in self.patches.values()]
        self.rank = max(self.ranks) if self.blender else self.anchor.rank
        if self.strengths and self.keeps_factors:
            self.rank = sum(self.ranks)
        elif self.strengths and self.rank:
            self.rank = min(self.most_rank or sum(self.ranks), *self.anchor.shape)

    @property
    def is_blended(self) -> bool:
        return self.decision.action == "blended"

    @property
    def keeps_factors(self) -> bool:
        return all(patch.has_factors for patch in self.patches.values() if patch)


@dataclass(frozen=True, slots=True)
class Cut:
    """Rows of a piece's `up`, which go to an output from its row `start` on."""

    piece: Piece
    rows: RowRange
    start: int


@dataclass(frozen=True, slots=True)
class Form:
    """One layer of the output. Its components are those of its pieces, one after another."""

    part: int
    outputs: int
    cuts: Sequence[Cut]

    @property
    def pieces(self) -> list[Piece]:
        return list(dict.fromkeys(cut.piece for cut in self.cuts))

    @property
    def rank(self) -> int:
        return sum(piece.rank for piece in self.pieces)


def union_of(adapters: Mapping[Input, Adapter], family: Family | None) -> list[Providers]:
    layers: dict[tuple[str, str], dict[Input, list[Located]]] = {}
    for source, adapter in adapters.items():
        for entry in (part for whole in adapter.entries for part in split_span(whole, family)):
            located = locate(entry, family)
            key = located.component, located.layer.native
            layers.setdefault(key, {}).setdefault(source, []).append(located)
    return list(layers.values())


def _swapped(outputs: int) -> tuple[RowRange, RowRange]:
    return (outputs // 2, outputs), (0, outputs // 2)


def line_up(providers: Providers, role: Role) -> dict[int | None, Found]:
    """For each piece, the inputs' patches, with their rows in the native order."""
    found = [
        (source, located, located.entry.patches[role])
        for source, spellings in providers.items()
        for located in spellings
        if role in located.entry.patches
    ]
    # A pair and a direct change may stand for the same rows, so both are cut alike. A part
    # that a pattern has emptied counts too, as that pattern holds for the other inputs' rows.
    apart = any(
        located.layer.fused and located.part is not None
        for spellings in providers.values()
        for located in spellings
        if role in located.entry.patches
        or OTHER_FORM.get(role) in located.entry.patches
        or not (located.entry.patches or located.entry.whole)
    )
    pieces: dict[int | None, Found] = {}
    for source, located, patch in found:
        layer = located.layer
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


def split_rivals(providers: Providers, found: Found, other: Found) -> tuple[Found, Found]:
    """Settle a piece that is `found` in one form, and in the `other` too.

    Writing both would change the weight twice, so the earliest input's form holds. Return those of
    `found` that stay, and those of `other` that give way to them.
    """
    owner = next(source for source in providers if source in found or source in other)
    if owner not in found:
        return {source: item for source, item in found.items() if source in other}, {}
    if owner in other:
        return found, {}
    return found, {source: item for source, item in other.items() if source not in found}


def _fuse(layer: Layer, pieces: Sequence[Piece]) -> Form:
    """Each part keeps its own components, on a block diagonal. A missing part changes nothing."""
    first = pieces[0]
    outputs = first.anchor.shape[0] // layer.shares[first.part or 0] * sum(layer.shares)
    cuts, runs = [], layer.part_rows(outputs)
    for piece in pieces:
        start, stop = runs[piece.part or 0]
        if piece.anchor.shape != (stop - start, first.anchor.shape[1]):
            raise StudioError(
                f"{piece.anchor.up.path}: {piece.name} is of another size than {first.name} in "
                f"{first.anchor.up.path.name}. Choose LoRAs trained on one model."
            )
        cuts.append(Cut(piece, (0, stop - start), start))
    return Form(0, outputs, cuts)


def arrange(layer: Layer, pieces: Sequence[Piece], *, splits: bool) -> list[Form]:
    """Lay pieces out as the native layer or, with `splits`, as diffusers' layers."""
    first, outputs = pieces[0], pieces[0].anchor.shape[0]
    if first.part is not None and not splits:
        return [_fuse(layer, pieces)]
    if first.part is None and layer.fused and splits:
        runs = layer.part_rows(outputs)
        return [Form(part, run[1] - run[0], [Cut(first, run, 0)]) for part, run in enumerate(runs)]
    if layer.swapped and splits:
        late, early = _swapped(outputs)
        return [Form(0, outputs, [Cut(first, late, 0), Cut(first, early, outputs - outputs // 2)])]
    sizes = [piece.anchor.shape[0] for piece in pieces]
    return [Form(p.part or 0, n, [Cut(p, (0, n), 0)]) for p, n in zip(pieces, sizes, strict=True)]


@dataclass(slots=True)
class Output:
    """A form, and the tensors that hold it."""

    root: str
    form: Form
    down: TensorSpec | None
    up: TensorSpec
    gain: float = 1  # on `up`, to make up for an alpha that is not its rank

    @classmethod
    def of(cls, root: str, keys: tuple[str, str], form: Form, kernel: int = 0) -> "Output":
        """Convolutions keep the anchor's trailing dimensions, or else get those of `kernel`."""
        dtypes, anchor = {piece.dtype for piece in form.pieces}, form.pieces[0].anchor
        dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
        down_name, up_name = keys
        if anchor.down is None:
            shape = (form.outputs, *anchor.up.shape[1:]) if anchor.up.shape else ()
            return cls(root, form, None, TensorSpec(up_name, dtype, shape))
        rank, inputs, ones = form.rank, anchor.down.shape[1:], anchor.up.shape[2:]
        if (limit := max(piece.most_rank or 0 for piece in form.pieces)) and rank > limit:
            rank = min(limit, form.outputs, anchor.shape[1])
        # LyCORIS flattens some convolutions, and only ComfyUI would load the result in that form.
        if anchor.construction and kernel and len(inputs) == 1 and not inputs[0] % kernel**2:
            inputs, ones = (inputs[0] // kernel**2, kernel, kernel), (1, 1)
        down = TensorSpec(down_name, dtype, (rank, *inputs))
        return cls(root, form, down, TensorSpec(up_name, dtype, (form.outputs, rank, *ones)))

    @property
    def rank(self) -> int:
        return self.down.shape[0] if self.down else 0

    @property
    def tensors(self) -> list[TensorSpec]:
        return [self.down, self.up] if self.down else [self.up]
