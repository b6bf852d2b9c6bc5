"""Deciding on each layer of a LoRA merge."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from engine.errors import StudioError
from engine.execution.plan import Constant, Copy, Step
from engine.files.header import StoredTensor, TensorSpec
from engine.lora.adapter import INCOMPLETE, Role, refuse_stray
from engine.lora.identity import Located
from engine.lora.loaders import Contents
from engine.lora.naming import PEFT_PREFIX, Naming
from engine.operations.inputs import Input
from engine.operations.merge.blocks import block_of
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import Decision, decide
from engine.operations.merge.lora.checks import (
    OTHER_FORM_KEPT,
)
from engine.operations.merge.lora.pieces import (
    OTHER_FORM,
    Found,
    Output,
    Piece,
    Providers,
    arrange,
    line_up,
    split_rivals,
)
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.summary import TensorPlan
from engine.operations.merge.usage import Usage

STRAY = "not part of a LoRA layer"


def names_of(
    spellings: Sequence[Located], part: int | None, tensors: Iterable[StoredTensor]
) -> set[str]:
    """What a pattern may call `tensors`: their names, and any input's for all of their rows."""
    roots = {s.entry.root.text for s in spellings if not s.layer.fused or s.part in {None, part}}
    return roots | {tensor.name for tensor in tensors}


@dataclass(frozen=True, slots=True)
class Hindrance:
    """Why a layer's patches can only be copied. It is `foreign` if another input causes it."""

    reason: str
    foreign: bool


def _hindrance(providers: Providers) -> Hindrance | None:
    for source, spellings in providers.items():
        if kind := next((s.entry.whole for s in spellings if s.entry.whole), None):
            foreign = source is not next(iter(providers))
            return Hindrance(
                f"another kind in {source.letter} ({kind})" if foreign else kind, foreign
            )
    return None


class LayerPlanner(ABC):
    """Lays layers out one by one. Each kind of method decides in its own way what they hold."""

    def __init__(self, merge: Merge, naming: Naming) -> None:
        self.merge, self.naming = merge, naming
        self.layers: list[LoraLayer] = []
        self.other_steps: list[Step] = []
        self.other_tensors: list[TensorPlan] = []
        self.usage = Usage("layers")

    def add_layer(self, providers: Providers) -> None:
        spellings = [located for group in providers.values() for located in group]
        if whole := _hindrance(providers):
            owner = next(iter(providers))
            providers = {owner: providers[owner]}
            for located in providers[owner]:
                if located.entry.whole:
                    self._copy_whole(owner, located, spellings)
        for role in get_args(Role):
            if any(role in located.entry.patches for located in spellings):
                self._add_patches(providers, role, spellings, whole)

    def add_stray(self, owner: Input, tensor: StoredTensor) -> None:
        decision = decide(self.merge, tensor.name, {owner: ()}, [tensor.name], STRAY)
        saved_module = self.naming.style == "peft" and tensor.name.startswith(PEFT_PREFIX)
        if not saved_module:
            if decision.reason == STRAY and not self.merge.force:
                refuse_stray(
                    tensor,
                    self.naming.family,
                    "Leave it out with --discard, or copy it unchanged with --exclude",
                )
            self._check_holds(decision, tensor, STRAY)
        self._copy(tensor.name, tensor, decision)

    def contents(self, strays: Collection[str]) -> Contents:
        copies = [f.tensor.name for f in self.other_tensors if f.decision.action != "dropped"]
        return Contents(
            [t.name for layer in self.layers for output in layer.outputs for t in output.tensors],
            [name for name in copies if name not in strays],
            [name for name in copies if name in strays],
        )

    def _copy(self, name: str, tensor: StoredTensor, decision: Decision) -> None:
        self.other_tensors.append(
            TensorPlan(TensorSpec(name, tensor.dtype, tensor.shape), decision)
        )
        if decision.action != "dropped":
            self.other_steps.append(Copy.of(name, tensor))

    def _check_holds(self, decision: Decision, tensor: StoredTensor, what: str) -> None:
        """Those loaders reject a file with a key that they do not know, or pass over the key."""
        if self.naming.splits and decision.action != "dropped":
            raise StudioError(
                f"{tensor.path}: {tensor.name} ({what}) cannot be written under "
                f"{self.naming.style} names. Use --names comfy or kohya, or --discard such tensors."
            )

    def _copy_whole(self, owner: Input, located: Located, spellings: Sequence[Located]) -> None:
        entry, layer = located.entry, located.layer
        names = [*(s.entry.root.text for s in spellings), *(t.name for t in entry.tensors)]
        decision = decide(self.merge, entry.root.text, {owner: ()}, names, entry.whole)
        self._check_holds(decision, entry.tensors[0], str(entry.whole))
        # Its rows cannot be moved, and ComfyUI reads such layers under their diffusers names too.
        stays = located.part is not None and (layer.fused or layer.swapped)
        stays |= entry.whole == INCOMPLETE or decision.action == "dropped"
        root = entry.root.text if stays else self.naming.root(spellings)
        for tensor in entry.tensors:
            self._copy(root + tensor.name.removeprefix(entry.root.text), tensor, decision)
        if entry.alpha is not None and decision.action != "dropped":
            self.other_tensors.append(TensorPlan(TensorSpec(f"{root}.alpha", "F32", ()), decision))
            self.other_steps.append(Constant(f"{root}.alpha", struct.pack("<f", entry.alpha)))

    def _add_patches(
        self,
        providers: Providers,
        role: Role,
        spellings: Sequence[Located],
        whole: Hindrance | None,
    ) -> None:
        pieces, other_role = [], OTHER_FORM.get(role)
        both = any(other_role in located.entry.patches for located in spellings)
        others = line_up(providers, other_role) if other_role and both else {}
        for part, lined_up in line_up(providers, role).items():
            found, rivals = split_rivals(providers, lined_up, others.get(part, {}))
            if not found:
                continue
            piece = self._piece(part, found, rivals, spellings, whole)
            if piece.decision.action == "dropped":
                self.other_tensors += [TensorPlan(t, piece.decision) for t in piece.anchor.tensors]
                continue
            for source, (_, patch) in rivals.items():
                decision = Decision("dropped", OTHER_FORM_KEPT, [source])
                self.other_tensors += [TensorPlan(tensor, decision) for tensor in patch.tensors]
            has_pair = any("pair" in located.entry.patches for located, _ in found.values())
            if role == "diff" or not has_pair:
                self._check_holds(piece.decision, piece.anchor.up, "a direct change")
            pieces.append(piece)
        if pieces:
            outputs, family = [], self.naming.family
            kernel = family.kernel_of(spellings[0].layer) if family and spellings[0].known else 0
            for form in arrange(spellings[0].layer, pieces, splits=self.naming.splits):
                root = self.naming.root(spellings, form.part)
                outputs.append(
                    Output.of(root, self.naming.keys(role, root, pieces[0].anchor), form, kernel)
                )
            strict = self.merge.mismatch == "error"
            self.layers.append(LoraLayer(pieces, outputs, strict))

    def place_of(self, first: Located, part: int | None) -> tuple[str, str]:
        """A piece's name, and that of its block."""
        apart = "" if first.part == part or part is None else f" ({first.layer.parts[part]})"
        block = block_of(first.layer.native) if first.component == "model" else first.component
        return first.entry.root.text + apart, block

    @abstractmethod
    def _piece(
        self,
        part: int | None,
        found: Found,
        rivals: Found,
        spellings: Sequence[Located],
        whole: Hindrance | None,
    ) -> Piece:
        """Decide on a layer, or on one part of it."""
