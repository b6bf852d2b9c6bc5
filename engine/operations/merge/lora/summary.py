"""From what the layers of a LoRA merge showed to its report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest, nsmallest

import numpy as np

from engine.lora.naming import Naming
from engine.lora.patches import DEFAULT_RANK, Patch
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.method import Components
from engine.methods.statistics import LayerStatistics, RowStatistics, SweepTable, fidelity
from engine.methods.strengths import StrengthOptions
from engine.numerics.arrays import Doubles
from engine.operations.merge.blocks import in_order
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.pieces import ComponentPiece, Piece
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.report import Report
from engine.operations.merge.report.lora import (
    DimensionGroup,
    LayerFigure,
    LoraReport,
    RankCut,
    RankGrowth,
    Spread,
    SweepRow,
)
from engine.operations.merge.summary import TensorPlan
from engine.operations.strengths import Strengths
from engine.units import count_of, format_share

_EXCEPTIONS = 5
_POOR_FIDELITY = 0.2
_PERCENTILES = (5, 50, 95)


def layer_tensors(merge: Merge, layer: LoraLayer) -> Iterator[TensorPlan]:
    """A fused layer counts as blended if any part is. A split one's statistics go to its first."""
    counted: set[Piece] = set()
    for output, assembly in layer.outputs.items():
        pieces = assembly.pieces
        blended = [piece for piece in pieces if piece.decision.action == "blended"]
        decision = (blended or pieces)[0].decision
        if len(pieces) > 1:
            decision = replace(
                decision,
                reason="; ".join(dict.fromkeys(piece.decision.reason for piece in pieces)),
                sources=[s for s in merge.inputs if any(s in p.decision.sources for p in pieces)],
                mismatched=any(piece.decision.mismatched for piece in pieces),
                alone=all(piece.decision.alone for piece in blended),
            )
        share = sum(p.rank or 1 for p in blended) / sum(p.rank or 1 for p in pieces)
        measured = [(p, p.layer_stats) for p in blended if p.layer_stats and p not in counted]
        rows = assembly.rank if isinstance(pieces[0], ComponentPiece) else None
        for factor, tensor in enumerate(output.tensors):
            row_stats = None
            for piece, found in measured:
                row_stats = row_stats or RowStatistics(len(decision.sources))
                places = [decision.sources.index(source) for source in piece.decision.sources]
                row_stats.add(found.factor_stats[factor], places)
            yield TensorPlan(tensor, decision, row_stats, rows, share)
        counted.update(pieces)


def _measure(group: DimensionGroup, layer_stats: Sequence[LayerStatistics]) -> None:
    """Fill in what a dry run leaves out."""
    matches = np.concatenate([[], *(m for found in layer_stats for m in found.matches)])
    ratios = np.concatenate([found.norm_ratios for found in layer_stats])
    group.source_components = sum(found.source_components for found in layer_stats)
    group.matches = len(matches)
    group.reference_only = sum(found.reference_only for found in layer_stats)
    candidates = sum(found.candidates for found in layer_stats)
    if candidates:
        group.candidate_similarity = Spread(
            minimum=min(found.candidate_min for found in layer_stats),
            mean=sum(found.candidate_sum for found in layer_stats) / candidates,
            maximum=max(found.candidate_max for found in layer_stats),
        )
    if len(matches):
        values = np.percentile(matches, _PERCENTILES).tolist()
        group.match_percentiles = dict(zip(_PERCENTILES, values, strict=True))
    if len(ratios):
        group.norm_ratio = Spread(minimum=ratios.min(), mean=ratios.mean(), maximum=ratios.max())


def _dimensions(patch: Patch) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return patch.down.shape[1:] if patch.down else (), (patch.shape[0], *patch.up.shape[2:])


def _groups(pairs: Sequence[Piece], alignment: str) -> Iterator[DimensionGroup]:
    alike: dict[object, list[Piece]] = {}
    for piece in pairs:
        key = (_dimensions(piece.anchor), *piece.patches, *piece.ranks)
        alike.setdefault(key, []).append(piece)
    for pieces in alike.values():
        first = pieces[0]
        down, up = _dimensions(first.anchor)
        ranks = {source.letter: patch.rank for source, patch in first.patches.items() if patch}
        reference = max(ranks, key=ranks.__getitem__)
        others = [rank for letter, rank in ranks.items() if letter != reference]
        group = DimensionGroup(
            down_dimensions=down,
            up_dimensions=up,
            ranks=ranks,
            reference=reference,
            alignment=alignment,
            layers=len(pieces),
            matrices=[f"{ranks[reference]}x{rank}" for rank in others],
            source_components=len(pieces) * sum(others),
            structural_slots=len(pieces) * sum(ranks[reference] - rank for rank in others),
            explicit_zeros=len(pieces) * first.ranks.count(0),
        )
        layer_stats = [piece.layer_stats for piece in pieces if piece.layer_stats]
        if layer_stats:
            _measure(group, layer_stats)
        yield group


def _figures(items: Sequence[tuple[float, str]]) -> list[LayerFigure]:
    return [LayerFigure(layer=name, value=value) for value, name in items]


def _exceptions(pairs: Sequence[Piece]) -> tuple[list[LayerFigure], list[LayerFigure]]:
    """The layers with the fewest matches, and those with a norm ratio furthest from 1."""
    coverage, ratios = [], []
    for piece in pairs:
        stats = piece.layer_stats or LayerStatistics()
        matches = sum(map(len, stats.matches))
        if matches < stats.source_components:
            coverage.append((matches / stats.source_components, piece.name))
        ratio = max(stats.norm_ratios.tolist(), key=lambda value: abs(value - 1), default=1)
        if abs(ratio - 1) > 1e-4:
            ratios.append((ratio, piece.name))
    largest = nlargest(_EXCEPTIONS, ratios, key=lambda item: abs(item[0] - 1))
    return _figures(nsmallest(_EXCEPTIONS, coverage)), _figures(largest)


def _block_products(
    merge: Merge, pieces: Sequence[Piece], family: str | None
) -> dict[str, Doubles]:
    size = len(merge.inputs) + 1
    blocks: dict[str, Doubles] = {}
    for piece in pieces:
        if piece.layer_stats and piece.layer_stats.products is not None:
            places = np.array([*map(merge.inputs.index, piece.patches), size - 1])
            total = blocks.setdefault(piece.block, np.zeros((size, size)))
            total[places[:, None], places] += piece.layer_stats.products
    return {name: blocks[name] for name in in_order(blocks, family)}


def _sweep_rows(grid: SweepGrid, pairs: Sequence[Piece]) -> Iterator[SweepRow]:
    tables = [p.layer_stats.sweep for p in pairs if p.layer_stats and p.layer_stats.sweep]
    if not any(table.groups[0] for table in tables):
        return
    total = SweepTable.combine(tables)
    for line, settings in enumerate(grid.rows()):
        yield SweepRow(
            settings=settings,
            accepted=int(total.accepted[line]),
            contributors=int(total.contributors[line]),
            fallbacks=int(total.fallbacks[line]),
            mean_largest_weight=total.sum_largest[line] / total.groups[line],
            max_largest_weight=total.largest[line],
            mean_effective=total.sum_effective[line] / total.groups[line],
            min_effective=1 / total.concentration[line],
        )


def _rank_growth(layers: Sequence[LoraLayer]) -> list[RankGrowth]:
    ranks = Counter(
        (max(piece.rank for piece in assembly.pieces), output.rank)
        for layer in layers
        for output, assembly in layer.outputs.items()
    )
    return [
        RankGrowth(layers=count, largest_input_rank=before, rank=after)
        for (before, after), count in sorted(ranks.items())
        if after > before
    ]


def _cut(layers: Sequence[LoraLayer]) -> RankCut | None:
    sums = {layer.name: np.sum(layer.energies, axis=0) for layer in layers if layer.energies}
    if not sums:
        return None

    def share(kept: float, total: float) -> float:
        return min(round(kept / total, 5), 1) if total else 1

    lowest = nsmallest(_EXCEPTIONS, ((share(*energy), name) for name, energy in sums.items()))
    return RankCut(
        layers=len(sums),
        kept=share(*np.sum(list(sums.values()), axis=0)),
        lowest=_figures([item for item in lowest if item[0] < 1]),
    )


def _advice(merge: Merge, lora: LoraReport) -> Iterator[str]:
    growth = lora.rank_growth
    if growth:
        yield (
            f"Fusing separate q, k and v raised the rank of "
            f"{count_of(sum(item.layers for item in growth), 'layer')}, at most from "
            f"{growth[-1].largest_input_rank} to {growth[-1].rank}. "
            "--names diffusers keeps them apart."
        )
    unexplained = lora.fidelity and lora.fidelity.unexplained
    if lora.method == "components" and unexplained and unexplained > _POOR_FIDELITY:
        yield (
            f"Fidelity is poor: {unexplained:.0%} of the result is nothing that its inputs "
            "learned, as happens with LoRAs that were trained apart. "
            "--method spectral keeps more of each."
        )
    is_cut_as_asked = merge.ranks or merge.method.options().get("rank")
    if lora.cut and lora.cut.kept < 0.99 and not is_cut_as_asked:
        yield (
            f"Expanded layers were given rank {DEFAULT_RANK} for each input, which keeps "
            f"{format_share(lora.cut.kept)} of their energy. A higher --rank keeps more."
        )


def summarise_lora(
    report: Report,
    merge: Merge,
    layers: Sequence[LoraLayer],
    naming: Naming,
    loads_in: list[str],
    strengths: Strengths,
) -> Report:
    """Add the LoRA's part to a report."""
    pieces = [piece for layer in layers for piece in layer.pieces]
    method, settings = merge.method, report.settings
    grid = method.grid if isinstance(method, Components) else None
    pairs = [p for p in pieces if isinstance(p, ComponentPiece) and p.blender and p.rank]
    family = naming.family.name if naming.family else None
    blocks = _block_products(merge, pieces, family)
    lowest, largest = _exceptions(pairs)
    kinds = (f"{'pairs' if p.rank else 'direct changes'} {p.decision.action}" for p in pieces)
    report.lora = LoraReport(
        method=method.name,
        strengths=strengths.usual if isinstance(method, StrengthOptions) else {},
        largest_rank=max(output.rank for layer in layers for output in layer.outputs),
        cut=_cut(layers),
        family=family,
        names=naming.style,
        loads_in=loads_in,
        layers=dict(Counter(kinds)),
        groups=list(_groups(pairs, settings.alignment_method)) if settings else [],
        rank_growth=_rank_growth(layers),
        lowest_coverage=lowest,
        largest_norm_changes=largest,
        fidelity=fidelity(np.sum(list(blocks.values()), axis=0)) if blocks else None,
        fidelity_by_block={name: fidelity(products) for name, products in blocks.items()},
        sweep=list(_sweep_rows(grid, pairs)) if grid else [],
    )
    report.kind = "lora"
    report.rules += strengths.reach()
    # What counts is the share in the deltas, and not that in the factors.
    fit = report.lora.fidelity
    for i, item in enumerate(report.inputs):
        item.kind, item.family = "lora", report.lora.family
        item.share = fit.shares[i] if fit else None
    for tensor in report.tensors:
        tensor.shares = None
    report.warnings += _advice(merge, report.lora)
    return report
