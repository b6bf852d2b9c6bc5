"""The sections that only a LoRA merge's report has."""

from collections.abc import Sequence

from engine.methods.statistics import Fidelity
from engine.operations.merge.report.lora import DimensionGroup, LoraReport, Spread
from engine.reports.chart import Chart, Point
from engine.reports.section import Section, format_number, format_setting
from engine.units import count_of, format_shape, format_share


def _unexplained(fidelity: Fidelity) -> str:
    return "-" if fidelity.unexplained is None else f"{fidelity.unexplained:.1%}"


def describe_names(lora: LoraReport) -> str:
    """The names that a result has, and the programs that load it."""
    if lora.family:
        names = f"Written with {lora.names} names for {lora.family}."
        loaders = "No program is known to load all of it."
    else:
        style = "Model A's layer" if lora.names == "comfy" else lora.names
        names = f"Written with {style} names. The model family is not known."
        loaders = "Where it loads is not known."
    if lora.loads_in:
        loaders = f"Loads in: {', '.join(lora.loads_in)}."
    return f"{names} {loaders}"


def lora_overview(lora: LoraReport, letters: Sequence[str]) -> Section:
    lines = [
        describe_names(lora),
        "Layers: " + ", ".join(f"{count:,} {kind}" for kind, count in lora.layers.items()) + ".",
        f"Method: {lora.method}. The largest rank is {lora.largest_rank}.",
    ]
    if lora.cut:
        lines.append(
            f"Cutting {count_of(lora.cut.layers, 'layer')} to a lower rank kept "
            f"{format_share(lora.cut.kept)} of the energy."
        )
    if lora.fidelity:
        pairs = zip(letters, lora.fidelity.cosines, strict=True)
        cosines = ", ".join(f"{format_number(value, 3)} with {x}'s" for x, value in pairs)
        title = "Fidelity before the cut" if lora.cut else "Fidelity"
        lines.append(
            f"{title}: the merged weight change has a cosine of {cosines}. "
            f"Of its energy, {_unexplained(lora.fidelity)} lies outside every weighted sum of the "
            "inputs."
        )
    return Section("LoRA", lines)


def _spread(spread: Spread | None) -> str:
    return " / ".join(f"{value:.3f}" for _, value in spread) if spread else "-"


def _shape_row(number: int, group: DimensionGroup) -> list[str]:
    ranks = ", ".join(f"{letter} {rank}" for letter, rank in group.ranks.items())
    shapes = format_shape(group.down_dimensions), format_shape(group.up_dimensions)
    counts = f"{group.structural_slots:,}", f"{group.explicit_zeros:,}"
    matrices = ", ".join(group.matrices)
    return [str(number), f"{group.layers:,}", *shapes, ranks, group.reference, matrices, *counts]


def _match_row(number: int, group: DimensionGroup) -> list[str]:
    matches = f"{group.matches:,} of {group.source_components:,}"
    percentiles = " / ".join(f"{value:.3f}" for value in (group.match_percentiles or {}).values())
    spreads = _spread(group.candidate_similarity), percentiles or "-", _spread(group.norm_ratio)
    return [str(number), matches, f"{group.reference_only:,}", *spreads]


def _group_sections(groups: Sequence[DimensionGroup]) -> list[Section]:
    if not groups:
        return []
    shapes = ["Group", "Layers", "Shape in", "Shape out", "Ranks", "Reference", "Matrices"]
    note = (
        "Blended layers, grouped by shape and ranks. The reference is the first input of the "
        f"largest rank, and the others' components are paired with its own by {groups[0].alignment}"
        ". Matrices are reference rank x other rank. A structural slot is a place in the "
        "reference's rank that a smaller input cannot fill; it takes no part in the arithmetic. "
        "Explicit zeros stand for missing layers under --mismatch zeros."
    )
    table = [[*shapes, "Structural slots", "Explicit zeros"]]
    table += [_shape_row(number, group) for number, group in enumerate(groups, 1)]
    parts = [Section("Dimension groups", [note], table)]
    if groups[0].matches is not None:
        note = (
            "Matched counts the other inputs' components that found a partner in the reference; "
            "the rest are left out. Reference-only components have no partner, and are kept. The "
            "norm ratio is a merged component's size over the mean size of its sources."
        )
        measures = [
            "Similarity of candidates (min / mean / max)",
            "Similarity of matches (5% / median / 95%)",
            "Norm ratio (min / mean / max)",
        ]
        table = [["Group", "Matched", "Reference only", *measures]]
        table += [_match_row(number, group) for number, group in enumerate(groups, 1)]
        parts.append(Section("Alignment", [note], table))
    return parts


def _exceptions(lora: LoraReport) -> list[Section]:
    rows = [(f.layer, "components matched", format_share(f.value)) for f in lora.lowest_coverage]
    rows += [(f.layer, "norm ratio", f"{f.value:.4f}") for f in lora.largest_norm_changes]
    note = "The layers with the fewest matches, and those with a norm ratio furthest from 1."
    if lora.cut:
        rows = [(f.layer, "energy kept", format_share(f.value)) for f in lora.cut.lowest]
        note = "The layers that lost most by the cut."
    return [Section("Exceptions", [note], [("Layer", "Measure", "Value"), *rows])] if rows else []


def _fidelity(lora: LoraReport, letters: Sequence[str]) -> list[Section]:
    if not lora.fidelity:
        return []
    table = [["Block", *(f"Cosine with {letter}" for letter in letters), "Unexplained"]]
    for block, found in [("all", lora.fidelity), *lora.fidelity_by_block.items()]:
        table.append([block, *(format_number(c, 3) for c in found.cosines), _unexplained(found)])
    note = (
        "A cosine of 1 means that the result changes the weights in the same direction as that "
        "input, and a dash that the input has no pair there. Unexplained is the share of the "
        "result's energy outside every weighted sum of the inputs, so lower is more faithful."
    )
    blocks = lora.fidelity_by_block
    series = {x: [block.cosines[i] for block in blocks.values()] for i, x in enumerate(letters)}
    series["Unexplained"] = [block.unexplained for block in blocks.values()]
    chart = Chart.over("Cosine with each input, by block", list(blocks), series)
    return [Section("Fidelity", [note], table, [chart])]


def share_sections(lora: LoraReport, letters: Sequence[str]) -> list[Section]:
    blocks = lora.fidelity_by_block
    if not lora.fidelity:
        return []
    table = [["Block", *(f"{what} of {x}" for what in ("Share", "Strength") for x in letters)]]
    for block, found in [("all", lora.fidelity), *blocks.items()]:
        table.append([block, *(format_number(v, 3) for v in (*found.shares, *found.strengths))])
    note = (
        "Loaded together at these strengths, the inputs come nearest to the result. A share is the "
        "size of an input's change at its strength, over the sum of those sizes."
    )
    series = {x: [block.shares[i] for block in blocks.values()] for i, x in enumerate(letters)}
    chart = Chart.over("Each input's share of the result", list(blocks), series)
    return [Section("Shares", [note], table, [chart])]


def _sweep(lora: LoraReport) -> list[Section]:
    if not lora.sweep:
        return []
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
    series: dict[str, list[Point]] = {}
    for row in lora.sweep:
        point = float(str(row.settings["diversity_beta"])), row.mean_effective
        series.setdefault(f"alpha {format_setting(row.settings['power_alpha'])}", []).append(point)
    chart = Chart("Effective inputs under each setting", "Diversity beta", series)
    return [Section("Sweep", [note], table, [chart])]


def lora_sections(lora: LoraReport, letters: Sequence[str]) -> list[Section]:
    return (
        _group_sections(lora.groups) + _exceptions(lora) + _fidelity(lora, letters) + _sweep(lora)
    )
