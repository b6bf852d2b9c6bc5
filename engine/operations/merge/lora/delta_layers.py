"""Planning the methods that work on the weight changes and not on their factors."""

from collections.abc import Sequence
from dataclasses import replace

from engine.errors import StudioError
from engine.files.header import StoredTensor
from engine.lora.identity import Located
from engine.lora.naming import Naming
from engine.lora.patches import Construction, Patch
from engine.methods.protocol import DeltaMethod
from engine.methods.stack import Stack
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import AT_ZERO, DISCARDED, Decision, decide_among
from engine.operations.merge.lora.layers import LayerPlanner, names_of
from engine.operations.merge.lora.pieces import OTHER_FORM, Found, Piece, Providers
from engine.operations.merge.summary import TensorPlan
from engine.operations.strengths import Strengths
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
    whole = Patch.made_by(Construction("sum", terms), terms[-1].weight_shape, rank)
    patches["pair" if rank else "diff"] = whole
    return replace(located, entry=replace(located.entry, patches=patches))


def _tensors(located: Located) -> list[StoredTensor]:
    """Those that change the weight."""
    patches = [patch for role, patch in located.entry.patches.items() if role != "diff_b"]
    return [tensor for patch in patches for tensor in patch.tensors] or located.entry.tensors


def _refuse_whole(located: Located) -> None:
    entry = located.entry
    cause = (
        "is a DoRA layer, whose change depends on the base model. Add it to one with "
        "`consensus bake`, copy it with `consensus merge --method components`"
        if entry.whole == "DoRA layer"
        else f"cannot be scaled or added up ({entry.whole}). "
        "Copy it with `consensus merge --method components`"
    )
    raise StudioError(f"{entry.tensors[0].path}: {entry.root.text} {cause}, or --discard it.")


class DeltaPlanner(LayerPlanner):
    def __init__(
        self, merge: Merge, naming: Naming, method: DeltaMethod, strengths: Strengths
    ) -> None:
        super().__init__(merge, naming)
        self.method, self.strengths = method, strengths

    def add_layer(self, providers: Providers) -> None:
        spellings = [located for group in providers.values() for located in group]
        verdicts = (
            self.merge.filters.verdict(names_of(spellings, s.part, _tensors(s))) for s in spellings
        )
        if any(verdict != "exclude" for verdict in verdicts):
            providers = self._unified(
                {
                    source: [self._in_use(source, located, spellings) for located in group]
                    for source, group in providers.items()
                }
            )
        super().add_layer(providers)

    def _drops(
        self,
        source: Input,
        located: Located,
        tensors: Sequence[StoredTensor],
        spellings: Sequence[Located],
    ) -> bool:
        """Drop tensors, if they are discarded or at strength 0 in all of their rows."""
        parts = range(len(located.layer.parts)) if located.part is None else [located.part]
        for part in parts:
            verdict = self.merge.filters.verdict(names := names_of(spellings, part, tensors))
            if verdict != "discard" and (verdict or self.strengths.of_layer(names)[source.letter]):
                return False
        decision = Decision("dropped", DISCARDED if verdict else AT_ZERO, [source])
        self.other_tensors += [TensorPlan(tensor, decision) for tensor in tensors]
        return True

    def _in_use(self, source: Input, located: Located, spellings: Sequence[Located]) -> Located:
        """Without what takes no part, but would stop the merge or have other inputs expanded."""
        entry = located.entry
        if entry.whole and not self._drops(source, located, entry.tensors, spellings):
            _refuse_whole(located)
        patches = dict(entry.patches)
        if any("diff" in other.entry.patches for other in spellings):
            for role in OTHER_FORM:
                if role in patches and self._drops(
                    source, located, patches[role].tensors, spellings
                ):
                    del patches[role]
        return replace(located, entry=replace(entry, patches=patches, whole=None))

    def _unified(self, providers: Providers) -> Providers:
        """Where a direct change meets a pair, both are expanded. With a rank, it becomes a pair."""
        entries = [located.entry for group in providers.values() for located in group]
        has_pair = any("pair" in entry.patches for entry in entries)
        shapes = [entry.patches["diff"].up.shape for entry in entries if "diff" in entry.patches]
        # A table of one row, such as Wan's modulation, is no layer that a pair could stand for.
        direct = any(len(shape) > 1 and (shape[0] > 1 or has_pair) for shape in shapes)
        rank = self.method.rank or 0
        if not (direct and (rank or has_pair)):
            return providers
        return {s: [_in_one_form(item, rank) for item in group] for s, group in providers.items()}

    def _piece(
        self,
        part: int | None,
        found: Found,
        rivals: Found,  # noqa: ARG002
        spellings: Sequence[Located],
        whole: object,  # noqa: ARG002
    ) -> Piece:
        merge, (first, _) = self.merge, next(iter(found.values()))
        name, block = self.place_of(first, part)
        names = names_of(spellings, part, (t for _, p in found.values() for t in p.tensors))
        strengths = self.strengths.of_layer(names)
        acting = [source for source in merge.inputs if strengths[source.letter]]
        flat = len(next(iter(found.values()))[1].up.shape) < 2
        only_first = flat and not self.method.combines_vectors
        decision = decide_among(
            merge, name, {s: patch.shape for s, (_, patch) in found.items()}, acting, names
        )
        if decision.action == "blended" and only_first:
            owner = max(decision.sources, key=lambda source: source.presence)
            decision = Decision("copied", "1-D change", [owner])
        patches = {source: found[source][1] for source in decision.sources or found}
        used = [strengths[source.letter] for source in patches]
        is_blended = decision.action == "blended"
        if decision.reason == "1-D change":
            used = [used[0] * decision.sources[0].presence]
        elif not is_blended:
            used = [1.0] * len(used)
        tensors = [tensor for patch in patches.values() for tensor in patch.tensors]
        dtype = "F32" if flat else merge.saving.dtype_for(tensors)
        # What is copied is a stack of one.
        method = self.method if is_blended else Stack()
        piece = Piece(name, block, part, decision, patches, dtype, None, used, method.rank, method)
        piece.largest_prior = max(source.prior for source in acting or merge.inputs)
        return piece
