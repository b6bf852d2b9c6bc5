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
from engine.operations.merge.lora.pieces import Piece
from engine.operations.merge.lora.report import (
    DimensionGroup,
    Fidelity,
    LayerFigure,
    LoraReport,
    RankCut,
    RankGrowth,
    Spread,
    SweepRow,
)
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.report import Report
from engine.operations.merge.summary import TensorPlan
from engine.operations.strengths import Strengths
from engine.units import count_of, format_share

_EXCEPTIONS = 5
_POOR_FIDELITY = 0.2
_PERCENTILES = (5, 50, 95)


def layer_tensors(merge: Merge, layer: LoraLayer) -> Iterator[TensorPlan]:
    """A fused layer counts as blended if any part is, and a split one is tallied on its first."""
    tallied: set[Piece] = set()
    for output in layer.outputs:
        pieces = output.form.pieces
        blended = [piece for piece in pieces if piece.is_blended]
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
        measured = [(p, p.layer_stats) for p in blended if p.layer_stats and p not in tallied]
        rows = None if pieces[0].strengths else output.form.rank or None
        for factor, tensor in enumerate(output.tensors):
            row_stats = RowStatistics(len(decision.sources)) if measured else None
            for piece, found in measured:
                places = [decision.sources.index(source) for source in piece.decision.sources]
                row_stats.add(found.factor_stats[factor], places if len(pieces) > 1 else None)  # type: ignore[union-attr]
            yield TensorPlan(tensor, decision, row_stats, rows, share)
        tallied.update(pieces)


def _count_matches(found: LayerStatistics) -> int:
    return sum(map(len, found.matches))


def _measurements(layer_stats: Sequence[LayerStatistics]) -> dict[str, object]:
    matches = np.concatenate([[], *(m for found in layer_stats for m in found.matches)])
    ratios = np.concatenate([found.norm_ratios for found in layer_stats])
    fields: dict[str, object] = {
        "source_components": sum(found.source_components for found in layer_stats),
        "matches": len(matches),
        "reference_only": sum(found.reference_only for found in layer_stats),
    }
    if candidates := sum(found.candidates for found in layer_stats):
        fields["candidate_similarity"] = Spread(
            minimum=min(found.candidate_min for found in layer_stats),
            mean=sum(found.candidate_sum for found in layer_stats) / candidates,
            maximum=max(found.candidate_max for found in layer_stats),
        )
    if len(matches):
        values = np.percentile(matches, _PERCENTILES).tolist()
        fields["match_percentiles"] = dict(zip(_PERCENTILES, values, strict=True))
    if len(ratios):
        fields["norm_ratio"] = Spread(
            minimum=ratios.min(), mean=ratios.mean(), maximum=ratios.max()
        )
    return fields


def _dimensions(patch: Patch) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return patch.down.shape[1:] if patch.down else (), (patch.shape[0], *patch.up.shape[2:])


def _groups(pairs: Sequence[Piece], alignment: str) -> Iterator[DimensionGroup]:
    alike: dict[object, list[Piece]] = {}
    for piece in pairs:
        alike.setdefault((_dimensions(piece.anchor), *piece.patches, *piece.ranks), []).append(
            piece
        )
    for pieces in alike.values():
        (down, up), sources, all_ranks = (
            _dimensions(pieces[0].anchor),
            pieces[0].patches,
            pieces[0].ranks,
        )
        ranks = {s.letter: rank for s, rank in zip(sources, all_ranks, strict=True) if rank}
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
            explicit_zeros=len(pieces) * all_ranks.count(0),
        )
        layer_stats = [piece.layer_stats for piece in pieces if piece.layer_stats]
        yield group.model_copy(update=_measurements(layer_stats)) if layer_stats else group


def _exceptions(pairs: Sequence[Piece]) -> tuple[list[LayerFigure], list[LayerFigure]]:
    coverage, ratios = [], []
    for piece in pairs:
        if (found := piece.layer_stats) and _count_matches(found) < found.source_components:
            coverage.append((_count_matches(found) / found.source_components, piece.name))
        if found and len(found.norm_ratios):
            ratios.append(
                (float(found.norm_ratios[np.abs(found.norm_ratios - 1).argmax()]), piece.name)
            )
    changed = (item for item in ratios if abs(item[0] - 1) > 1e-4)
    lowest = nsmallest(_EXCEPTIONS, coverage)
    largest = nlargest(_EXCEPTIONS, changed, key=lambda item: abs(item[0] - 1))
    return tuple(
        [LayerFigure(layer=name, value=v) for v, name in items] for items in (lowest, largest)
    )  # type: ignore[return-value]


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


def _fidelity(products: Doubles) -> Fidelity:
    return Fidelity(**fidelity(products)._asdict())


def _sweep_rows(grid: SweepGrid, pairs: Sequence[Piece]) -> Iterator[SweepRow]:
    tables = [p.layer_stats.sweep for p in pairs if p.layer_stats and p.layer_stats.sweep]
    if not tables or not (total := SweepTable.combine(tables)).groups[0]:
        return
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
    outputs = (output for layer in layers for output in layer.outputs)
    ranks = Counter((max(piece.rank for piece in o.form.pieces), o.rank) for o in outputs)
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
        lowest=[LayerFigure(layer=name, value=value) for value, name in lowest if value < 1],
    )


def _advice(merge: Merge, lora: LoraReport) -> Iterator[str]:
    if growth := lora.rank_growth:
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
    if lora.cut and lora.cut.kept < 0.99 and not merge.method.options().get("rank"):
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
    pairs = [piece for piece in pieces if piece.blender and piece.rank and not piece.strengths]
    family = naming.family.name if naming.family else None
    blocks, (lowest, largest) = _block_products(merge, pieces, family), _exceptions(pairs)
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
        fidelity=_fidelity(np.sum(list(blocks.values()), axis=0)) if blocks else None,
        fidelity_by_block={name: _fidelity(products) for name, products in blocks.items()},
        sweep=list(_sweep_rows(grid, pairs)) if grid else [],
    )
    report.kind = "lora"
    # What counts is the share in the weight changes, and not that in the factors.
    fit = report.lora.fidelity
    for i, item in enumerate(report.inputs):
        item.kind, item.family = "lora", report.lora.family
        item.share = fit.shares[i] if fit else None
    for tensor in report.tensors:
        tensor.shares = None
    report.warnings += _advice(merge, report.lora)
    return report
