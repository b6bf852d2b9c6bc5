"""Planning `delta` and `stack`, which work on the weight changes and not on their factors."""

from dataclasses import dataclass, replace

import numpy as np

from engine.cwb.blend import Blender
from engine.errors import StudioError
from engine.lora.identity import Located
from engine.lora.patches import Patch, Recipe
from engine.merge.decisions import Decision, decide_among
from engine.merge.lora_layers import LayerPlanner, names_of
from engine.merge.lora_pieces import Found, Piece, Providers
from engine.units import format_shape


def _in_one_form(located: Located, rank: int) -> Located:
    """Its pair and its direct change as one patch: a pair of this rank, or at 0 a direct change."""
    patches = dict(located.entry.patches)
    terms = tuple(patches.pop(role) for role in ("pair", "diff") if role in patches)
    if not terms or (len(terms) == 1 and bool(terms[0].rank) == bool(rank)):
        return located
    if terms[0].shape != terms[-1].shape:
        raise StudioError(
            f"{terms[0].up.path}: {located.entry.root.text} has a pair for "
            f"{format_shape(terms[0].shape)} and a direct change for "
            f"{format_shape(terms[-1].shape)}. Download or save the LoRA again."
        )
    whole = Patch.made_by(Recipe("sum", terms), terms[-1].weight_shape, rank)
    patches["pair" if rank else "diff"] = whole
    return replace(located, entry=replace(located.entry, patches=patches))


def _refuse_whole(located: Located) -> None:
    entry = located.entry
    cause = (
        "is a DoRA layer, whose change depends on the base model. Add it to one with "
        "`consensus bake`"
        if entry.whole == "DoRA layer"
        else f"cannot be scaled or added up ({entry.whole}). Copy it with --method components"
    )
    raise StudioError(f"{entry.tensors[0].path}: {entry.root.text} {cause}, or --discard it.")


@dataclass
class ChangePlanner(LayerPlanner):
    """Without settings, the changes are added up."""

    def add_layer(self, providers: Providers) -> None:
        spellings = [located for group in providers.values() for located in group]
        if not self.merge.filters.verdict(names := names_of(spellings)):
            strengths = self.merge.strengths.of_layer(names)
            for source, group in providers.items():
                for located in group if strengths[source.letter] else ():
                    if located.entry.whole:
                        _refuse_whole(located)
            if any(located.entry.whole for located in spellings):
                providers = {s: group for s, group in providers.items() if strengths[s.letter]}
            providers = self._unified(providers)
        if providers:
            super().add_layer(providers)

    def _unified(self, providers: Providers) -> Providers:
        """Where a direct change meets a pair, both are expanded. With a rank, it becomes a pair."""
        entries = [located.entry for group in providers.values() for located in group]
        direct = any("diff" in e.patches and len(e.patches["diff"].up.shape) > 1 for e in entries)
        rank = self.merge.request.rank or 0
        if not (direct and (rank or any("pair" in entry.patches for entry in entries))):
            return providers
        return {s: [_in_one_form(item, rank) for item in group] for s, group in providers.items()}

    def _piece(self, part: int | None, found: Found, rivals: Found, whole: object) -> Piece:  # noqa: ARG002
        merge, (first, _) = self.merge, next(iter(found.values()))
        name, block = self.place_of(first, part)
        names = names_of([located for located, _ in found.values()])
        strengths = merge.strengths.of_layer(names)
        acting = {s: patch.shape for s, (_, patch) in found.items() if strengths[s.letter]}
        flat = len(next(iter(found.values()))[1].up.shape) < 2
        only_first = flat and self.settings and not merge.request.include_1d_diffs
        decision = decide_among(
            merge, name, {s: patch.shape for s, (_, patch) in found.items()}, acting, names
        )
        if decision.action == "blended" and only_first:
            decision = Decision("copied", "1-D change", decision.sources[:1])
        patches = {source: found[source][1] for source in decision.sources or found}
        used = [strengths[source.letter] for source in patches]
        blender = None
        if decision.action == "blended" and self.settings:
            blender = Blender(self.settings, np.abs(used) * [source.prior for source in patches])
        elif decision.action != "blended" and decision.reason != "1-D change":
            used = [1.0] * len(used)
        tensors = [tensor for patch in patches.values() for tensor in patch.tensors]
        dtype = "F32" if flat else merge.saved_dtype(tensors)
        limit = merge.request.rank if decision.action == "blended" else None
        return Piece(name, block, part, decision, patches, dtype, blender, used, limit)
