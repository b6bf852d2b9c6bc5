"""Finding the rows of a model that a LoRA's layer changes, whatever names each of them uses."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from engine.families.kinds import Identity
from engine.families.layout import Key, Place, keys_of, locate_tensors, lone_encoder
from engine.families.roots import Component
from engine.families.tables import Family
from engine.files.header import StoredTensor
from engine.files.model import Model
from engine.lora.adapter import Entry, Role
from engine.lora.identity import Located, locate
from engine.lora.naming import PEFT_PREFIX
from engine.lora.patches import Patch
from engine.numerics.arrays import STORAGE

_GPT2_LAYER = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


def is_turned_layer(model: Model, name: str) -> bool:
    """Whether a weight is inputs x outputs, as in GPT-2. Later models keep only its names."""
    if not _GPT2_LAYER.search(name):
        return False
    shapes = (t.shape for n, t in model.tensors.items() if n.endswith(".c_attn.weight"))
    return any(len(shape) == 2 and shape[0] < shape[1] for shape in shapes)


@dataclass(frozen=True, slots=True)
class Addition:
    """A patch, for the rows of `tensor` from `start` on. A `turned` one is for its columns."""

    tensor: str
    start: int
    patch: Patch
    turned: bool
    columns: int  # with `rows`, the shape that the tensor has for it
    rows: int
    strength: float

    @property
    def dora_axis(self) -> Literal["outputs", "inputs"] | None:
        """What DoRA has a magnitude for each of. None if there are none, or they fit neither."""
        patch, magnitude = self.patch, self.patch.magnitude
        if magnitude is None:
            return None
        outputs = patch.up.shape[0]
        from_peft = "lora_magnitude_vector" in magnitude.name
        if magnitude.size == outputs and (from_peft or magnitude.shape[:1] == (outputs,)):
            return "outputs"
        if patch.shape[0] == outputs and not from_peft and patch.shape[1] % magnitude.size == 0:
            return "inputs"
        return None

    @property
    def scales_columns(self) -> bool:
        """Whether DoRA's magnitudes are for the columns of the tensor as it is stored."""
        return self.dora_axis == ("outputs" if self.turned else "inputs")


def _joined(additions: list[Addition]) -> list[Addition]:
    """Join the additions whose rows follow each other in one tensor."""
    joined: list[Addition] = []
    for item in sorted(additions, key=lambda item: item.start):
        last = joined[-1] if joined else None
        if last and (last.tensor, last.start + last.rows) == (item.tensor, item.start):
            *earlier, before, after = *last.patch.rows, *item.patch.rows
            runs = [(before[0], after[1])] if before[1] == after[0] else [before, after]
            patch = replace(last.patch, rows=(*earlier, *runs))
            joined[-1] = replace(last, patch=patch, rows=last.rows + item.rows)
        else:
            joined.append(item)
    return joined


@dataclass(frozen=True)
class Targets:
    """A model's tensors, as `family`'s table names them. `denoiser` is the one that LoRAs go in."""

    model: Model
    identity: Identity
    family: Family | None
    denoiser: str = "model"

    @cached_property
    def _places(self) -> dict[Key, Place]:
        places = locate_tensors(self.model, self.identity, self.family)
        tensors = self.model.tensors
        return {key: place for key, place in places.items() if _can_change(tensors[place.tensor])}

    @cached_property
    def _components(self) -> set[str]:
        return {key.component for key in self._places}

    @cached_property
    def _lone_encoder(self) -> Component:
        return lone_encoder(self.model)

    def _locate(self, entry: Entry) -> Located:
        located, root = locate(entry, self.family), entry.root
        # A language model's own adapter does not call it a text encoder.
        unmarked = root.prefix in {"", PEFT_PREFIX, "transformer."} and root.component == "model"
        if self.identity.kind == "text-encoder" and unmarked and not located.known:
            return locate(replace(entry, root=replace(root, component=self._lone_encoder)), None)
        return located

    def why_lacking(self, entry: Entry) -> str | None:
        """Why the model is known not to have a layer. None if nothing explains its absence."""
        located = self._locate(entry)
        if located.component not in self._components:
            part = "denoiser" if located.component == "model" else "such text encoder"
            return f"the model has no {part}"
        table = self.identity.table if located.component == "model" else located.table
        if table and table.may_lack(located.layer.native):
            return f"this {table.name} model has no such layer"
        return None

    def additions(self, entry: Entry, role: Role, strength: float) -> list[Addition]:
        """Where one of an entry's patches goes. It is empty unless the model has all its rows."""
        found, patch = [], entry.patches[role]
        for key, run in keys_of(self._locate(entry), bias=role == "diff_b", rows=patch.shape[0]):
            component = self.denoiser if key.component == "model" else key.component
            place = self._places.get(key._replace(component=component))
            if place is None:
                return []
            name = place.tensor
            start, stop = place.rows
            tensor = self.model.tensors[name]
            shape = stop - start, tensor.size // (*tensor.shape, 1)[0]
            turned = len(tensor.shape) == 2 and bool(
                place.transposed
                or (patch.down and is_turned_layer(self.model, name))
                or patch.up.name.endswith(".lora_embedding_B")
            )
            rows, columns = shape[::-1] if turned else shape
            first = patch.rows[0][0]
            own = replace(patch, rows=((first + run[0], first + run[1]),))
            found.append(Addition(name, start, own, turned, columns, rows, strength))
        return _joined(found)


def _can_change(tensor: StoredTensor) -> bool:
    return tensor.dtype in STORAGE and tensor.size > 0
