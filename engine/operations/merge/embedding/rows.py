"""The rows of one embedding tensor, or of SDXL's two: trim, merge, coalesce, scale, frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.errors import StudioError
from engine.methods.cwb.alignment import UNMATCHED
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.boundaries import Boundary
from engine.methods.cwb.coalescing import Coalesced, coalesce
from engine.methods.cwb.limits import Coalescing
from engine.methods.cwb.sequences import Mapped, blend_half, count_rows, finite_rows, map_rows
from engine.methods.cwb.settings import Settings, load_menu
from engine.methods.statistics import RowStatistics
from engine.numerics.arrays import Doubles, Floats, Integers, decode
from engine.operations.inputs import Input
from engine.operations.merge.embedding.frames import Frame
from engine.operations.merge.embedding.inputs import Tensors, read_stored
from engine.operations.merge.report.embedding import InputRows, Join, OutputRow, RowKind, RowMap
from engine.operations.merge.usage import LeftOutError
from engine.units import round_down


@dataclass(frozen=True)
class Group:
    """Tensors that share their rows. An input in `zeros[key]` stands in for that key as zeros."""

    keys: Sequence[str]
    tensors: Mapping[Input, Tensors]
    zeros: Mapping[str, Sequence[Input]]


@dataclass(frozen=True)
class MergedRows:
    """A group's result, by key, and where each of its rows came from."""

    values: Mapping[str, Floats]
    row_stats: Mapping[str, RowStatistics]
    rows: RowMap
    best_cosine: float | None
    has_partners: bool
    frame: Frame | None


def no_partner_error(
    inputs: Sequence[Input], made: Sequence[MergedRows], settings: Settings
) -> StudioError:
    best = max((item.best_cosine for item in made if item.best_cosine is not None), default=None)
    if best is None:
        letters = {found.letter for item in made for found in item.rows.inputs if found.not_finite}
        damaged = [source for source in inputs if source.letter in letters]
        if damaged:
            return StudioError(
                f"{damaged[0].model.path}: there is nothing to blend: its rows hold NaN "
                "or infinity. Use another copy, or an earlier snapshot of its training."
            )
        return StudioError(
            f"{inputs[0].model.path}: there is nothing to blend: no tensor that is left is in two "
            "inputs. Narrow the patterns."
        )
    admitting = [
        name
        for name, preset in load_menu("embedding").items()
        if preset.alignment_method == "similarity" and preset.alignment_threshold <= best
    ]
    preset = f"use --preset {admitting[0]}, " if admitting else ""
    return LeftOutError(
        f"{inputs[0].model.path}: there is nothing to blend: no row found a partner. "
        f"The best cosine is {best:.4f}, under the alignment_threshold of "
        f"{settings.alignment_threshold:g}. Set that to "
        f"{round_down(best):g} with --config, {preset}or pair the rows by position with "
        "--preset balanced_idx_mean."
    )


def _trim(
    group: Group, inputs: dict[Input, dict[str, Floats]], request: Coalescing
) -> tuple[Frame, dict[Input, Boundary]]:
    """Cut `inputs` down to the rows between their boundaries."""
    key, first = group.keys[0], next(iter(inputs))
    if len(group.keys) > 1:
        raise StudioError(
            f"{first.model.path}: is an SDXL textual inversion, which has no vision boundaries. "
            "Leave the boundary options out."
        )
    frame = Frame.choose(request, first.model, group.tensors[first][key])
    found = {}
    for source, halves in inputs.items():
        if halves:
            found[source] = boundary = frame.locate(group.tensors[source][key], halves[key])
            halves[key] = halves[key][boundary.start + 1 : boundary.end]
    return frame, found


def _merge(
    group: Group, inputs: Mapping[Input, Mapping[str, Floats]], blender: Blender
) -> tuple[Mapped, dict[str, tuple[Floats, RowStatistics, Doubles]]]:
    mapped = map_rows(list(inputs.values()), blender)
    blended = {}
    for key in group.keys:
        values = [halves.get(key) for halves in inputs.values()]
        zeros = [source in group.zeros[key] for source in inputs]
        covered = (mapped.rows[:, [v is not None for v in values]] != UNMATCHED).any(axis=1)
        if not (covered.all() or any(zeros)):
            longest = max(inputs, key=lambda source: count_rows(inputs[source]))
            # Zeros stand in only for what Model A has.
            order = "" if key in next(iter(inputs.values())) else "put one with both first and "
            raise StudioError(
                f"{longest.model.path}: has the most rows but no {key}, so some tokens would have "
                f"only one half. Use --discard {key}, or {order}use --mismatch zeros."
            )
        blended[key] = _, row_stats, _ = blend_half(values, zeros, mapped, blender)
        # Those that are in no group count too.
        row_stats.unusable_rows[:] = [0 if v is None else (~finite_rows(v)).sum() for v in values]
    return mapped, blended


def _not_finite(halves: Mapping[str, Floats]) -> list[int]:
    return sorted({int(row) for v in halves.values() for row in np.flatnonzero(~finite_rows(v))})


def _input_rows(
    source: Input, total: int, used: Integers, not_finite: list[int], boundary: Boundary | None
) -> InputRows:
    body = range(boundary.start + 1, boundary.end) if boundary else range(total)
    explained = {*used.tolist(), *not_finite}
    rows = InputRows(
        letter=source.letter,
        rows=total,
        unmatched=[row for row in body if row - body.start not in explained],
        not_finite=[body[row] for row in not_finite],
    )
    if boundary:
        rows.trimmed = [*range(boundary.start), *range(boundary.end + 1, total)]
        rows.boundary_rows = boundary.start, boundary.end
        rows.boundary_cosines = boundary.start_cosine, boundary.end_cosine
    return rows


def _body_rows(
    mapped: Mapped, members: Sequence[Sequence[int]], starts: Mapping[Input, int]
) -> list[OutputRow]:
    rows, table = [], mapped.rows.tolist()
    for joined in members:
        sources = {
            source.letter: sorted(
                start + table[row][i] for row in joined if table[row][i] != UNMATCHED
            )
            for i, (source, start) in enumerate(starts.items())
        }
        kind: RowKind = "blended" if sum(map(len, sources.values())) > 1 else "single"
        if len(joined) == 1 and joined[0] < mapped.prefix:
            kind = "prefix"
        rows.append(OutputRow(kind=kind, sources={k: v for k, v in sources.items() if v}))
    return rows


def _reduce(halves: list[Floats], settings: Settings, request: Coalescing | None) -> Coalesced:
    if request is None:
        count = len(halves[0])
        members = [[row] for row in range(count)]
        return Coalesced(halves, members, np.ones((len(halves), count)), [], "")
    return coalesce(halves, settings, request)


def _sum_shares(lengths: Doubles, members: Sequence[Sequence[int]]) -> Doubles:
    """Add up each input's shares in the final rows, from the length that it adds to each member."""
    joined = np.array([lengths[list(rows)].sum(axis=0) for rows in members])
    totals = joined.sum(axis=1, keepdims=True)
    shares: Doubles = (joined / np.where(totals > 0, totals, 1)).sum(axis=0)
    return shares


def make_rows(group: Group, settings: Settings, request: Coalescing | None) -> MergedRows:
    inputs = {
        source: {key: decode(read_stored(source.model, tensor)) for key, tensor in tensors.items()}
        for source, tensors in group.tensors.items()
    }
    totals = {source: count_rows(halves) for source, halves in inputs.items()}
    frame = None
    found: dict[Input, Boundary] = {}
    if request and request.has_boundaries:
        frame, found = _trim(group, inputs, request)
    # However often a row is blended, it is scaled once.
    unscaled = settings.model_copy(update={"global_scale": 1.0})
    priors = np.array([source.prior for source in inputs])
    mapped, blended = _merge(group, inputs, Blender(unscaled, priors))
    not_finite = {source: _not_finite(halves) for source, halves in inputs.items()}
    del inputs
    reduced = _reduce([values for values, _, _ in blended.values()], unscaled, request)
    starts = {source: found[source].start + 1 if source in found else 0 for source in totals}
    rows = _body_rows(mapped, reduced.members, starts)
    unjoined = Blender(settings, priors).row_scales(mapped.prefixes, len(mapped.rows))
    scales = [settings.global_scale if rest else unjoined[row] for row, *rest in reduced.members]
    values = dict(zip(group.keys, reduced.halves, strict=True))
    for half in values.values():
        half[:] *= np.array(scales, np.float32)[:, None]
    if frame:
        values = {key: np.vstack([frame.rows[0], v, frame.rows[1]]) for key, v in values.items()}
        anchor, outer = next(iter(found.items()))
        start, end = (
            OutputRow(kind="boundary", sources={} if frame.searches else {anchor.letter: [row]})
            for row in (outer.start, outer.end)
        )
        rows = [start, *rows, end]
    row_map = RowMap(
        tensors=list(group.keys),
        inputs=[
            _input_rows(source, total, used, not_finite[source], found.get(source))
            for (source, total), used in zip(totals.items(), mapped.rows.T, strict=True)
        ],
        rows=rows,
        joins=[Join(rows=(i, j), cosine=cosine) for i, j, cosine in reduced.joins],
        stopped=reduced.stopped or None,
    )
    has_partners = bool(((mapped.rows != UNMATCHED).sum(axis=1) > 1).any())
    row_stats = {}
    for key, factors in zip(blended, reduced.factors, strict=True):
        _, row_stats[key], lengths = blended[key]
        row_stats[key].shares[:] = _sum_shares(lengths * factors[:, None], reduced.members)
    return MergedRows(values, row_stats, row_map, mapped.best_cosine, has_partners, frame)
