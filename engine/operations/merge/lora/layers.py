"""The contents of a merged LoRA, gathered layer by layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from engine.errors import StudioError
from engine.execution.plan import Copy, Step
from engine.files.header import StoredTensor, TensorSpec
from engine.lora.adapter import INCOMPLETE, STRAY, Role, refuse_stray
from engine.lora.identity import Located, pattern_names, spellings_of
from engine.lora.naming import PEFT_PREFIX, Naming
from engine.lora.patches import Patch
from engine.operations.inputs import Input
from engine.operations.lora_files import OutputLayer, alpha_tensor
from engine.operations.merge.blocks import block_of
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import Decision, decide
from engine.operations.merge.lora.checks import OTHER_FORM_KEPT
from engine.operations.merge.lora.pieces import (
    OTHER_FORM,
    Patches,
    Piece,
    Providers,
    arrange,
    line_up,
    split_rivals,
)
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.summary import TensorPlan
from engine.operations.merge.usage import Usage


def _find_obstacle(providers: Providers) -> Decision | None:
    """Why a layer can only be copied. It is a mismatch if a later input causes that."""
    for place, (source, spellings) in enumerate(providers.items()):
        kinds = [located.entry.whole for located in spellings if located.entry.whole]
        if kinds and place == 0:
            return Decision("copied", kinds[0])
        if kinds:
            return Decision(
                "copied", f"another kind in {source.letter} ({kinds[0]})", mismatched=True
            )
    return None


class Candidates:
    """What the inputs have for one piece. `rivals` have it in the form that is not written."""

    def __init__(
        self,
        part: int | None,
        found: Patches,
        rivals: Patches,
        spellings: Sequence[Located],
        obstacle: Decision | None,
    ) -> None:
        self.part, self.rivals, self.obstacle = part, rivals, obstacle
        self.patches = {source: patch for source, (_, patch) in found.items()}
        self.shapes: dict[Input, tuple[int, ...]] = {s: p.shape for s, p in self.patches.items()}
        first, self.anchor = next(iter(found.values()))
        self.layer_name, self.name = first.layer_name, first.entry.root.text
        if part is not None and part != first.part:
            self.name += f" ({first.layer.parts[part]})"
        self.block = block_of(first.layer.native) if first.component == "model" else first.component
        tensors = [t for _, patch in (*found.values(), *rivals.values()) for t in patch.tensors]
        self.names = pattern_names(spellings, part, tensors)


class MergedLora:
    """`layers` are computed. `other_tensors` are copied, by `other_steps`, or dropped."""

    def __init__(self, merge: Merge, naming: Naming) -> None:
        self.merge, self.naming = merge, naming
        self.layers: list[LoraLayer] = []
        self.other_steps: list[Step] = []
        self.other_tensors: list[TensorPlan] = []
        self.usage = Usage("layers")

    def add_layer(self, providers: Providers, plan_piece: Callable[[Candidates], Piece]) -> None:
        """Add a layer's pair, direct delta and bias, with `plan_piece` deciding on each piece."""
        spellings, obstacle = spellings_of(providers), _find_obstacle(providers)
        if obstacle:
            owner = next(iter(providers))
            providers = {owner: providers[owner]}
            for located in providers[owner]:
                if located.entry.whole:
                    self._copy_whole(owner, located, spellings)
        roles = [r for r in get_args(Role) if any(r in s.entry.patches for s in spellings)]
        for role in roles:
            pieces = []
            others = line_up(providers, OTHER_FORM[role]) if OTHER_FORM.get(role) in roles else {}
            for part, lined_up in line_up(providers, role).items():
                found, rivals = split_rivals(providers, lined_up, others.get(part, {}))
                if found:
                    piece = plan_piece(Candidates(part, found, rivals, spellings, obstacle))
                    if self._keeps(piece, role, found, rivals):
                        pieces.append(piece)
            if pieces:
                self._add_outputs(pieces, role, spellings)

    def drop(self, tensors: Iterable[StoredTensor], decision: Decision) -> None:
        self.other_tensors += [TensorPlan(tensor, decision) for tensor in tensors]

    def dtype_for(self, patches: Sequence[Patch]) -> str:
        """The dtype in which a merge of these is saved."""
        if patches[0].is_vector:
            return "F32"
        return self.merge.saving.dtype_for([t for patch in patches for t in patch.tensors])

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
            self._require_nameable(decision, tensor, STRAY)
        self._copy(tensor.name, tensor, decision)

    def _copy(self, name: str, tensor: StoredTensor, decision: Decision) -> None:
        spec = TensorSpec(name, tensor.dtype, tensor.shape)
        self.other_tensors.append(TensorPlan(spec, decision))
        if decision.action != "dropped":
            self.other_steps.append(Copy.of(name, tensor))

    def _require_nameable(self, decision: Decision, tensor: StoredTensor, what: str) -> None:
        """Refuse a tensor that diffusers and PEFT would reject or pass over, under their names."""
        if self.naming.splits and decision.action != "dropped":
            raise StudioError(
                f"{tensor.path}: {tensor.name} ({what}) cannot be written under "
                f"{self.naming.style} names. Use --names comfy or kohya, or --discard such tensors."
            )

    def _copy_whole(self, owner: Input, located: Located, spellings: Sequence[Located]) -> None:
        entry, layer = located.entry, located.layer
        names = {n for part in located.parts for n in pattern_names(spellings, part, entry.tensors)}
        decision = decide(self.merge, entry.root.text, {owner: ()}, names, entry.whole)
        self._require_nameable(decision, entry.tensors[0], str(entry.whole))
        # Its rows cannot be moved, and ComfyUI reads such layers under their diffusers names too.
        stays = located.part is not None and (layer.fused or layer.swapped)
        stays |= entry.whole == INCOMPLETE or decision.action == "dropped"
        root = entry.root.text if stays else self.naming.root(spellings)
        for tensor in entry.tensors:
            self._copy(root + tensor.name.removeprefix(entry.root.text), tensor, decision)
        if entry.alpha is not None and decision.action != "dropped":
            spec, step = alpha_tensor(root, entry.alpha)
            self.other_tensors.append(TensorPlan(spec, decision))
            self.other_steps.append(step)

    def _keeps(self, piece: Piece, role: Role, found: Patches, rivals: Patches) -> bool:
        """Whether a piece is written. Either it or its rivals are noted as dropped."""
        if piece.decision.action == "dropped":
            self.drop(piece.anchor.tensors, piece.decision)
            return False
        for source, (_, patch) in rivals.items():
            self.drop(patch.tensors, Decision("dropped", OTHER_FORM_KEPT, [source]))
        has_pair = any("pair" in located.entry.patches for located, _ in found.values())
        if role == "diff" or not has_pair:
            self._require_nameable(piece.decision, piece.anchor.up, "a direct change")
        return True

    def _add_outputs(self, pieces: list[Piece], role: Role, spellings: Sequence[Located]) -> None:
        naming, first, outputs = self.naming, spellings[0], {}
        kernel = naming.family.kernel_of(first.layer) if naming.family and first.known else 0
        for assembly in arrange(first.layer, pieces, splits=naming.splits):
            root = naming.root(spellings, assembly.part)
            down_name, up_name = naming.keys(role, root, pieces[0].anchor.up.name)
            down_shape, up_shape = assembly.shapes(kernel, self.merge.ranks.get(root, 0))
            dtypes = {piece.dtype for piece in assembly.pieces}
            dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
            down = TensorSpec(down_name, dtype, down_shape) if down_shape else None
            outputs[OutputLayer(root, TensorSpec(up_name, dtype, up_shape), down)] = assembly
        self.layers.append(LoraLayer(pieces, outputs, strict=self.merge.mismatch == "error"))
