"""Planning `components`, which blends the factors of LoRAs."""

from dataclasses import dataclass, replace

import numpy as np

from engine.errors import StudioError
from engine.lora.identity import pattern_names, spellings_of
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.method import Components
from engine.operations.merge.decisions import (
    AT_ZERO,
    EXCLUDED,
    TOO_FAINT,
    VECTOR,
    WEIGHTLESS,
    Decision,
    decide,
)
from engine.operations.merge.lora.layers import Candidates, MergedLora
from engine.operations.merge.lora.pieces import ComponentPiece, Providers
from engine.operations.merge.weights import Weights, fades, layer_weights, without_weightless
from engine.operations.strengths import Strengths


def _weighed(decision: Decision, weights: Weights) -> Decision:
    """Leave out the inputs of weight 0. A copy is then taken from another, if one has the layer."""
    holders = [source for source in decision.fitting if weights[source]]
    if not holders:
        return Decision("dropped", WEIGHTLESS)
    if decision.action == "copied":
        decision = replace(decision, sources=holders[:1])
    return without_weightless(decision, weights)


@dataclass(frozen=True)
class ComponentPlanner:
    result: MergedLora
    method: Components
    strengths: Strengths  # of which only the blocks' factors can be other than 1

    def add_layer(self, providers: Providers) -> None:
        result = self.result
        first_layer, first_other = len(result.layers), len(result.other_tensors)
        self._refuse_ruled_copies(providers)
        eligible = self._eligible(providers)
        if eligible:
            result.add_layer(eligible, self._plan_piece)
        decisions = [p.decision for layer in result.layers[first_layer:] for p in layer.pieces]
        decisions += [planned.decision for planned in result.other_tensors[first_other:]]
        result.usage.add_layer(providers, decisions)

    def _refuse_ruled_copies(self, providers: Providers) -> None:
        """A layer that is copied whole cannot follow a weight of 0 or a block's factor."""
        merge, spellings = self.result.merge, spellings_of(providers)
        for source, group in providers.items():
            for located in (item for item in group if item.entry.whole):
                entry = located.entry
                names = pattern_names(spellings, located.part, entry.tensors)
                factor = self.strengths.of_layer(names, located.layer_name)[source.letter]
                is_ruled = factor != 1 or not layer_weights(merge, names)[source]
                if is_ruled and not merge.filters.verdict(names):
                    raise StudioError(
                        f"{source.model.path}: {entry.root.text} can only be copied "
                        f"({entry.whole}), so --blocks and --weight-for cannot change it. "
                        "--exclude or --discard it."
                    )

    def _factor(self, found: Candidates) -> float:
        factors = set(self.strengths.of_layer(found.names, found.layer_name, found.name).values())
        if len(factors) > 1:
            raise StudioError(
                "--method components scales its result, and not each LoRA. Give --blocks one "
                "number for each block, or use --weight-for or --method spectral."
            )
        return factors.pop()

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
        decision, scale, weights = self._decide(found), 1.0, {}
        if decision.action != "dropped" and decision.reason != EXCLUDED:
            weights = dict(layer_weights(self.result.merge, found.names, noted_as=found.name))
            factor = self._factor(found)
            decision = _weighed(decision, weights) if factor else Decision("dropped", AT_ZERO)
            # A layer that only faint inputs have fades with their weights.
            presences = fades(weights)
            scale = factor * max((presences[source] for source in decision.sources), default=0)
        holders = [source for source in decision.fitting if source not in decision.weightless]
        fitting = {source: found.patches[source] for source in holders or found.patches}
        if decision.action != "blended":
            dtypes = {tensor.dtype for tensor in found.anchor.tensors}
            dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
            return ComponentPiece(
                found.name, found.block, found.part, decision, fitting, dtype, scale=scale
            )
        return ComponentPiece(
            found.name,
            found.block,
            found.part,
            decision,
            patches={source: fitting.get(source) for source in decision.sources},
            dtype=self.result.dtype_for(list(fitting.values())),
            blender=Blender(self.method.settings, np.array([weights[s] for s in decision.sources])),
            grid=self.method.grid,
            scale=scale,
        )
