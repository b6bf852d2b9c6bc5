"""Planning `components`, which blends the factors of LoRAs."""

from dataclasses import dataclass, replace

import numpy as np

from engine.errors import StudioError
from engine.lora.identity import spellings_of
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.method import Components
from engine.operations.merge.decisions import TOO_FAINT, VECTOR, Decision, decide
from engine.operations.merge.lora.layers import Candidates, MergedLora
from engine.operations.merge.lora.pieces import ComponentPiece, Providers


@dataclass(frozen=True)
class ComponentPlanner:
    result: MergedLora
    method: Components

    def add_layer(self, providers: Providers) -> None:
        result = self.result
        first_layer, first_other = len(result.layers), len(result.other_tensors)
        eligible = self._eligible(providers)
        if eligible:
            result.add_layer(eligible, self._plan_piece)
        decisions = [p.decision for layer in result.layers[first_layer:] for p in layer.pieces]
        decisions += [planned.decision for planned in result.other_tensors[first_other:]]
        result.usage.add_layer(providers, decisions)

    def _eligible(self, providers: Providers) -> Providers:
        """Drop the faint inputs of a layer that can only be copied, as a copy cannot fade."""
        entries = [located.entry for located in spellings_of(providers)]
        roles = {role for entry in entries for role in entry.patches}
        if not (any(entry.whole for entry in entries) or roles >= {"pair", "diff"}):
            return providers
        for source, group in providers.items():
            if source.is_faint:
                tensors = [tensor for located in group for tensor in located.entry.tensors]
                self.result.drop(tensors, Decision("dropped", TOO_FAINT, [source]))
        return {source: group for source, group in providers.items() if not source.is_faint}

    def _decide(self, found: Candidates) -> Decision:
        merge, name, names, shapes = self.result.merge, found.name, found.names, found.shapes
        if found.obstacle:
            decision = decide(merge, name, shapes, names, found.obstacle.reason)
            mismatched = found.obstacle.mismatched and decision.reason == found.obstacle.reason
            return replace(decision, mismatched=mismatched)
        if found.anchor.is_vector and not self.method.include_1d_diffs:
            return decide(merge, name, shapes, names, VECTOR, can_fade=True)
        if found.rivals and merge.mismatch == "error" and not merge.filters.verdict(names):
            source, (located, patch) = next(iter(found.rivals.items()))
            raise StudioError(
                f"{source.model.path}: {located.entry.root.text} is {patch.form}, but "
                f"{next(iter(shapes)).model.name} has it as {found.anchor.form}. Exclude it, or "
                "use --mismatch skip to keep that."
            )
        # No patch has the empty shape, so the other form counts as another shape.
        shapes |= dict.fromkeys(found.rivals, ())
        return decide(merge, name, shapes, names, None, can_fade=True)

    def _plan_piece(self, found: Candidates) -> ComponentPiece:
        decision = self._decide(found)
        fitting = {source: found.patches[source] for source in decision.fitting or found.patches}
        if decision.action != "blended":
            dtypes = {tensor.dtype for tensor in found.anchor.tensors}
            dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
            return ComponentPiece(found.name, found.block, found.part, decision, fitting, dtype)
        return ComponentPiece(
            found.name,
            found.block,
            found.part,
            decision,
            patches={source: fitting.get(source) for source in decision.sources},
            dtype=self.result.dtype_for(list(fitting.values())),
            blender=Blender(self.method.settings, np.array([s.prior for s in decision.sources])),
            grid=self.method.grid,
        )
