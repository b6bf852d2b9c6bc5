"""Planning `components`, which blends the factors of LoRAs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.errors import StudioError
from engine.lora.identity import Located
from engine.lora.naming import Naming
from engine.methods.cwb.blend import Blender
from engine.methods.cwb.method import Components
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import TOO_FAINT, Decision, decide
from engine.operations.merge.lora.layers import Hindrance, LayerPlanner
from engine.operations.merge.lora.pieces import Found, Piece, Providers
from engine.operations.merge.summary import TensorPlan


class ComponentPlanner(LayerPlanner):
    def __init__(self, merge: Merge, naming: Naming, method: Components) -> None:
        super().__init__(merge, naming)
        self.method, self._grid = method, method.grid

    def add_layer(self, providers: Providers) -> None:
        layers, tensor_plans = len(self.layers), len(self.other_tensors)
        if blendable := self._without_faint_odd_ones(providers):
            super().add_layer(blendable)
        decisions = [piece.decision for layer in self.layers[layers:] for piece in layer.pieces]
        decisions += [planned.decision for planned in self.other_tensors[tensor_plans:]]
        self.usage.add_layer(providers, decisions)

    def _without_faint_odd_ones(self, providers: Providers) -> Providers:
        """Where a layer is whole or in both forms, one input's is copied. That is no faint one."""
        entries = [located.entry for group in providers.values() for located in group]
        roles = {role for entry in entries for role in entry.patches}
        if not (any(entry.whole for entry in entries) or roles >= {"pair", "diff"}):
            return providers
        for source, group in providers.items():
            if source.is_faint:
                dropped = Decision("dropped", TOO_FAINT, [source])
                self.other_tensors += [
                    TensorPlan(t, dropped) for s in group for t in s.entry.tensors
                ]
        return {source: group for source, group in providers.items() if not source.is_faint}

    def _decide(self, name: str, found: Found, rivals: Found, whole: Hindrance | None) -> Decision:
        merge, (owner, (_, anchor)) = self.merge, next(iter(found.items()))
        spelled = [*found.values(), *rivals.values()]
        names = {located.entry.root.text for located, _ in spelled}
        names |= {tensor.name for _, patch in spelled for tensor in patch.tensors}
        shapes = {source: patch.shape for source, (_, patch) in found.items()}
        if whole:
            decision = decide(merge, name, shapes, names, whole.reason)
            return replace(decision, mismatched=whole.foreign and decision.reason == whole.reason)
        if len(anchor.up.shape) < 2 and not self.method.include_1d_diffs:
            return decide(merge, name, shapes, names, "1-D change", can_fade=True)
        if rivals and merge.mismatch == "error" and not merge.filters.verdict(names):
            source, (located, patch) = next(iter(rivals.items()))
            raise StudioError(
                f"{source.model.path}: {located.entry.root.text} is {patch.form}, but "
                f"{owner.model.name} has it as {anchor.form}. Exclude it, or use --mismatch skip "
                "to keep that."
            )
        # No patch has the empty shape, so the other form counts as another shape.
        return decide(
            merge, name, {**shapes, **dict.fromkeys(rivals, ())}, names, None, can_fade=True
        )

    def _piece(
        self,
        part: int | None,
        found: Found,
        rivals: Found,
        spellings: Sequence[Located],  # noqa: ARG002
        whole: Hindrance | None,
    ) -> Piece:
        merge, (first, anchor) = self.merge, next(iter(found.values()))
        name, block = self.place_of(first, part)
        flat, decision = len(anchor.up.shape) < 2, self._decide(name, found, rivals, whole)
        fitting = {source: found[source][1] for source in decision.fitting or found}
        if decision.action != "blended":
            same = len({tensor.dtype for tensor in anchor.tensors}) == 1
            return Piece(
                name, block, part, decision, fitting, anchor.up.dtype if same else "F32", None
            )
        tensors = [tensor for patch in fitting.values() for tensor in patch.tensors]
        blender = Blender(
            self.method.settings, np.array([source.prior for source in decision.sources])
        )
        patches = {source: fitting.get(source) for source in decision.sources}
        return Piece(
            name,
            block,
            part,
            decision,
            patches,
            "F32" if flat else merge.saving.dtype_for(tensors),
            blender,
            grid=self._grid,
        )
