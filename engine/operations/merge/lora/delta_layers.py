"""Planning the methods that combine the LoRAs' deltas, whatever form those are stored in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.errors import StudioError
from engine.files.header import StoredTensor
from engine.lora.identity import Located, pattern_names, spellings_of
from engine.lora.patches import Construction, Patch
from engine.methods.protocol import DeltaMethod
from engine.methods.stack import Stack
from engine.operations.inputs import Input
from engine.operations.merge.decisions import (
    AT_ZERO,
    DISCARDED,
    VECTOR,
    Decision,
    decide_among,
)
from engine.operations.merge.lora.layers import Candidates, MergedLora
from engine.operations.merge.lora.pieces import OTHER_FORM, DeltaPiece, Providers
from engine.operations.merge.weights import fades, layer_weights
from engine.operations.strengths import Strengths
from engine.units import format_shape


def _in_one_form(located: Located, rank: int) -> Located:
    """Sum an entry's pair and direct delta into a pair of this rank or, at 0, a direct delta."""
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
    """The tensors that change the weight or, where there are none, all of the entry's."""
    patches = [patch for role, patch in located.entry.patches.items() if role != "diff_b"]
    return [tensor for patch in patches for tensor in patch.tensors] or located.entry.tensors


def _refuse_whole(located: Located) -> None:
    entry = located.entry
    cause = f"cannot be scaled or added up ({entry.whole}). Copy it"
    if entry.whole == "DoRA layer":
        cause = (
            "is a DoRA layer, whose change depends on the base model. Add it to one with "
            "`consensus bake`, copy it"
        )
    raise StudioError(
        f"{entry.tensors[0].path}: {entry.root.text} {cause} with "
        "`consensus merge --method components`, or --discard it."
    )


@dataclass(frozen=True)
class DeltaPlanner:
    result: MergedLora
    method: DeltaMethod
    strengths: Strengths

    def add_layer(self, providers: Providers) -> None:
        spellings, filters = spellings_of(providers), self.result.merge.filters
        verdicts = (
            filters.verdict(pattern_names(spellings, s.part, _tensors(s))) for s in spellings
        )
        if any(verdict != "exclude" for verdict in verdicts):
            in_use = {
                source: [self._in_use(source, located, spellings) for located in group]
                for source, group in providers.items()
            }
            providers = self._unified(in_use)
        self.result.add_layer(providers, self._plan_piece)

    def _in_use(self, source: Input, located: Located, spellings: Sequence[Located]) -> Located:
        """Drop what takes no part, but would stop the merge or have other inputs expanded."""

        def drop_if_idle(tensors: Sequence[StoredTensor]) -> bool:
            """They are idle if they are discarded or at strength 0 in all of their rows."""
            for part in located.parts:
                names = pattern_names(spellings, part, tensors)
                verdict = self.result.merge.filters.verdict(names)
                if verdict == "exclude":
                    return False
                strength = self.strengths.of_layer(names, located.layer_name)[source.letter]
                if verdict is None and strength and layer_weights(self.result.merge, names)[source]:
                    return False
            reason = DISCARDED if verdict else AT_ZERO
            self.result.drop(tensors, Decision("dropped", reason, [source]))
            return True

        entry, patches = located.entry, dict(located.entry.patches)
        if entry.whole and not drop_if_idle(entry.tensors):
            _refuse_whole(located)
        if any("diff" in other.entry.patches for other in spellings):
            for role in OTHER_FORM:
                if role in patches and drop_if_idle(patches[role].tensors):
                    del patches[role]
        return replace(located, entry=replace(entry, patches=patches, whole=None))

    def _unified(self, providers: Providers) -> Providers:
        """Where a direct delta meets a pair, both are expanded. With a rank, it becomes a pair."""
        entries = [located.entry for located in spellings_of(providers)]
        has_pair = any("pair" in entry.patches for entry in entries)
        shapes = [entry.patches["diff"].up.shape for entry in entries if "diff" in entry.patches]
        # A table of one row, such as Wan's modulation, is no layer that a pair could stand for.
        direct = any(len(shape) > 1 and (shape[0] > 1 or has_pair) for shape in shapes)
        rank = self.method.rank or 0
        if not (direct and (rank or has_pair)):
            return providers
        return {s: [_in_one_form(item, rank) for item in group] for s, group in providers.items()}

    def _plan_piece(self, found: Candidates) -> DeltaPiece:
        merge = self.result.merge
        noted_as = None if merge.filters.verdict(found.names) else found.name
        strengths = self.strengths.of_layer(found.names, found.layer_name, noted_as)
        weights = layer_weights(merge, found.names, noted_as=noted_as)
        acting = [source for source in merge.inputs if strengths[source.letter] and weights[source]]
        decision = decide_among(merge, found.name, found.shapes, acting, found.names)
        patches = {source: found.patches[source] for source in decision.sources or found.patches}
        method, used = self.method, [strengths[source.letter] for source in patches]
        # What is copied is a stack of one.
        if decision.action != "blended":
            method, used = Stack(), [1.0] * len(patches)
        elif found.anchor.is_vector and method.include_1d_diffs is False:
            presences = fades(weights)
            owner = max(decision.sources, key=presences.__getitem__)
            decision, patches = Decision("copied", VECTOR, [owner]), {owner: patches[owner]}
            method, used = Stack(), [strengths[owner.letter] * presences[owner]]
        largest = max(weights[source] for source in acting or merge.inputs)
        return DeltaPiece(
            found.name,
            found.block,
            found.part,
            decision,
            patches,
            dtype=self.result.dtype_for(list(patches.values())),
            method=method,
            strengths=used,
            weights=[weights[source] / largest for source in patches],
        )
