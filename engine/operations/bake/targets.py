"""Finding the rows of a model that a LoRA's layer changes, whatever names each of them uses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from engine.families.kinds import Identity
from engine.families.tables import Family
from engine.files.model import Model
from engine.lora.adapter import Entry, Role
from engine.lora.identity import Located, locate
from engine.lora.keys import parse_root
from engine.lora.patches import Patch
from engine.numerics.arrays import STORAGE
from engine.operations.merge.lora.pieces import Run, part_rows

# What checkpoints and folders put before a component's names, and what LoRAs put there.
_PREFIXES = {
    **dict.fromkeys(["net.", "unet/", "transformer/"], "diffusion_model."),
    **dict.fromkeys(["cond_stage_model.transformer.", "cond_stage_model.model."], "text_encoder."),
    **dict.fromkeys(["conditioner.embedders.0.transformer.", "text_encoder/"], "text_encoder."),
    "conditioner.embedders.1.model.": "text_encoder_2.",
    "text_encoder_2/": "text_encoder_2.",
    "text_encoder_3/": "text_encoder_3.",
}
_FIRST_EMBEDDER = "conditioner.embedders.0.model."  # SD-Turbo's encoder, or the SDXL refiner's
# SD2's and SDXL's checkpoints hold OpenCLIP, whose LoRAs have transformers' names.
_OPEN_CLIP = re.compile(r"(text_encoder(?:_2)?\.)transformer\.resblocks\.(\d+)\.(.+)")
_OPEN_CLIP_LAYERS = {
    "attn.in_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.out_proj": ("self_attn.out_proj",),
    "mlp.c_fc": ("mlp.fc1",),
    "mlp.c_proj": ("mlp.fc2",),
    "ln_1": ("layer_norm1",),
    "ln_2": ("layer_norm2",),
}
_CLIP_G_WIDTH = 1280
_PARAMETER = re.compile(r"(.+?)(?:[._](weight|bias)|\.scale)?", re.DOTALL)
_GPT2_LAYER = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")

_Key = tuple[str, str, bool, int]  # component, native layer, whether the bias, and the part


@dataclass(frozen=True, slots=True)
class Addition:
    """A patch, for the rows of `tensor` from `start` on. A `turned` one is for its columns."""

    tensor: str
    start: int
    patch: Patch
    turned: bool
    columns: int  # that the tensor has for it
    rows: int

    @property
    def fits(self) -> bool:
        return self.patch.shape == (self.rows, self.columns)


def _parts(located: Located, bias: bool, rows: int) -> Iterator[tuple[_Key, Run]]:
    """The runs of rows that every naming of a layer keeps together."""
    layer, part, runs = located.layer, located.part, {located.part or 0: (0, rows)}
    if layer.fused and part is None and not rows % sum(layer.shares):
        runs = dict(enumerate(part_rows(layer, rows)))
    elif layer.swapped:
        halves = (0, rows // 2), (rows // 2, rows)
        runs = dict(enumerate(halves if part is None else halves[::-1]))
    return (((located.component, layer.native, bias, n), run) for n, run in runs.items())


def _joined(additions: list[Addition]) -> list[Addition]:
    """Parts that follow each other in the model are one again."""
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
    """A model's tensors, as `family`'s table names them."""

    model: Model
    identity: Identity
    family: Family | None

    def _roots(self, name: str) -> Iterator[tuple[str, int, int]]:
        """What a LoRA may call a tensor's layer, and which of how many equal parts that is."""
        prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
        root = _PREFIXES.get(prefix, "") + name.removeprefix(prefix)
        if self.identity.kind == "text-encoder" or prefix == "net.":
            yield name, 0, 1
        if name.startswith(_FIRST_EMBEDDER) or (
            self.identity.kind == "text-encoder" and not prefix
        ):
            root = self._lone_encoder + name.removeprefix(_FIRST_EMBEDDER)
        if (match := _OPEN_CLIP.fullmatch(root)) and match[3] in _OPEN_CLIP_LAYERS:
            for i, layer in enumerate(layers := _OPEN_CLIP_LAYERS[match[3]]):
                yield f"{match[1]}text_model.encoder.layers.{match[2]}.{layer}", i, len(layers)
        else:
            yield root, 0, 1

    @cached_property
    def _lone_encoder(self) -> str:
        widths = {
            t.shape[-1] for name, t in self.model.tensors.items() if "token_embedding" in name
        }
        return "text_encoder_2." if _CLIP_G_WIDTH in widths else "text_encoder."

    @cached_property
    def _has_gpt2_layers(self) -> bool:
        """They are inputs x outputs. Later models have their names, and ordinary layers."""
        tensors = self.model.tensors.items()
        shapes = (t.shape for name, t in tensors if name.endswith(".c_attn.weight"))
        return any(len(shape) == 2 and shape[0] < shape[1] for shape in shapes)

    @cached_property
    def _index(self) -> dict[_Key, tuple[str, Run]]:
        index: dict[_Key, tuple[str, Run]] = {}
        for name, tensor in self.model.tensors.items():
            if tensor.dtype in STORAGE and tensor.size and (match := _PARAMETER.fullmatch(name)):
                for root, i, count in self._roots(match[1]):
                    located = locate(Entry(parse_root(root), []), self.family)
                    rows = (*tensor.shape, 1)[0] // count
                    for key, (start, stop) in _parts(located, match[2] == "bias", rows):
                        index.setdefault(key, (name, (i * rows + start, i * rows + stop)))
        return index

    def additions(self, entry: Entry, role: Role) -> list[Addition]:
        """Nothing, unless the model has all of the layer."""
        found, patch = [], entry.patches[role]
        for key, run in _parts(locate(entry, self.family), role == "diff_b", patch.shape[0]):
            if key not in self._index:
                return []
            name, (start, stop) = self._index[key]
            tensor = self.model.tensors[name]
            shape = stop - start, tensor.size // (*tensor.shape, 1)[0]
            turned = len(tensor.shape) == 2 and bool(
                (patch.down and _GPT2_LAYER.search(name) and self._has_gpt2_layers)
                or patch.up.name.endswith(".lora_embedding_B")
                or name.rpartition(".")[2] == "text_projection"  # OpenCLIP's is a bare matrix
            )
            rows, columns = shape[::-1] if turned else shape
            found.append(Addition(name, start, replace(patch, rows=(run,)), turned, columns, rows))
        return _joined(found)
