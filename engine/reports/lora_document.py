"""The sections that only a LoRA merge's report has."""

from collections.abc import Sequence

from engine.reports.lora_report import DimensionGroup, Fidelity, LoraReport, Spread
from engine.reports.section import Section, format_number, format_setting
from engine.units import format_shape, format_share


def _unexplained(fidelity: Fidelity) -> str:
    return "-" if fidelity.unexplained is None else f"{fidelity.unexplained:.1%}"


def lora_overview(lora: LoraReport, letters: Sequence[str]) -> Section:
    names = (
        f"{lora.names} names for {lora.family}"
        if lora.family
        else f"{lora.names} names, family not known"
    )
    loads = ", ".join(lora.loads_in) or "whatever loads Model A, as far as can be told"
    lines = [
        f"Written with {names}. Loads in: {loads}.",
        "Layers: " + ", ".join(f"{count:,} {kind}" for kind, count in lora.layers.items()) + ".",
    ]
    if lora.fidelity:
        pairs = zip(letters, lora.fidelity.cosines, strict=True)
        cosines = ", ".join(f"{letter} {format_number(cosine, 3)}" for letter, cosine in pairs)
        lines.append(
            f"Fidelity: the merged weight change has a cosine with {cosines}; "
            f"{_unexplained(lora.fidelity)} of its energy is no weighted sum of the inputs."
        )
    return Section("LoRA", lines)


def _spread(spread: Spread | None) -> str:
    return " / ".join(f"{value:.3g}" for _, value in spread) if spread else "-"


def _shape_row(number: int, group: DimensionGroup) -> list[str]:
    ranks = ", ".join(f"{letter} {rank}" for letter, rank in group.ranks.items())
    shapes = format_shape(group.down_dimensions), format_shape(group.up_dimensions)
    counts = f"{group.structural_slots:,}", f"{group.explicit_zeros:,}"
    return [
        str(number),
        f"{group.layers:,}",
        *shapes,
        ranks,
        group.reference,
        ", ".join(group.matrices),
        *counts,
    ]


def _match_row(number: int, group: DimensionGroup) -> list[str]:
    matches = f"{group.matches:,} of {group.source_components:,}"
    percentiles = " / ".join(f"{value:.3g}" for value in (group.match_percentiles or {}).values())
    spreads = _spread(group.candidate_similarity), percentiles or "-", _spread(group.norm_ratio)
    return [str(number), matches, f"{group.reference_only:,}", *spreads]


def _group_sections(groups: Sequence[DimensionGroup]) -> list[Section]:
    if not groups:
        return []
    shapes = ["Group", "Layers", "Inputs", "Outputs", "Ranks", "Reference", "Matrices"]
    note = (
        f"Components are aligned by {groups[0].alignment}. A structural slot is a place in the "
        "reference's rank that a smaller input cannot fill; it takes no part in the arithmetic."
    )
    table = [[*shapes, "Structural slots", "Explicit zeros"]]
    parts = [
        Section("Dimension groups", [note], table + [_shape_row(*g) for g in enumerate(groups, 1)])
    ]
    if groups[0].matches is not None:
        note = (
            "Candidate similarities and norm ratios are given as minimum / mean / maximum, and "
            "match similarities as the 5th / 50th / 95th percentile. "
            "Unmatched source components are left out."
        )
        table = [["Group", "Matched", "Reference only", "Candidates", "Matches", "Norm ratio"]]
        parts.append(
            Section("Alignment", [note], table + [_match_row(*g) for g in enumerate(groups, 1)])
        )
    return parts


def _exceptions(lora: LoraReport) -> list[Section]:
    rows = [(f.layer, "low match coverage", format_share(f.value)) for f in lora.lowest_coverage]
    rows += [(f.layer, "large norm change", f"x{f.value:.3g}") for f in lora.largest_norm_changes]
    return [Section("Exceptions", table=[("Layer", "Why", "Value"), *rows])] if rows else []


def _fidelity(lora: LoraReport, letters: Sequence[str]) -> list[Section]:
    if not lora.fidelity:
        return []
    table = [["Block", *(f"Cosine with {letter}" for letter in letters), "Unexplained"]]
    for block, found in [("all", lora.fidelity), *lora.fidelity_by_block.items()]:
        table.append([block, *(format_number(c, 3) for c in found.cosines), _unexplained(found)])
    return [Section("Fidelity", table=table)]


def _sweep(lora: LoraReport) -> list[Section]:
    settings = ["Consensus", "Threshold", "Alpha", "Beta", "Contrast", "Soft"]
    table = [[*settings, "Accepted", "Fallbacks", "Largest weight", "Effective inputs"]]
    for row in lora.sweep:
        counts = f"{row.accepted:,} of {row.contributors:,}", f"{row.fallbacks:,}"
        largest = f"{row.mean_largest_weight:.3f} / {row.max_largest_weight:.3f}"
        effective = f"{row.mean_effective:.2f} / {row.min_effective:.2f}"
        table.append([*map(format_setting, row.settings.values()), *counts, largest, effective])
    note = (
        "The weights that other settings would have given the same groups. The largest weight is "
        "mean / maximum, and effective inputs are mean / minimum."
    )
    return [Section("Sweep", [note], table)] if lora.sweep else []


def lora_sections(lora: LoraReport, letters: Sequence[str]) -> list[Section]:
    return [
        *_group_sections(lora.groups),
        *_exceptions(lora),
        *_fidelity(lora, letters),
        *_sweep(lora),
    ]
