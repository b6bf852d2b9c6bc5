"""Saving a model's weights in FP8 as ComfyUI does: codes, one scale and a marker for each layer."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.errors import StudioError
from engine.execution.plan import Constant, Convert, Copy, RunOptions, Step, Unit
from engine.execution.workspace import Workspace
from engine.families.delicate import fp8_weights
from engine.files.header import ScaledTensor, StoredTensor, TensorSpec
from engine.numerics.arrays import F32, FP8_FORMATS, STORAGE, Stored
from engine.operations.inputs import Opened
from engine.operations.outputs import wants_folder

FP8 = "F8_E4M3"
# Without calibration there is no scale for activations, so they must not be quantised.
_MARKER = json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}).encode()
_HELD_BYTES = 300_000_000  # by all threads together, if that leaves two of them
_CHUNK_VALUES = 1 << 20


class _Holder(Workspace):
    """A workspace whose output is an array."""

    def __init__(self, space: Workspace, held: Stored) -> None:
        vars(self).update(vars(space))
        self._bytes = held.view(np.uint8)

    def write(self, name: str, first: int, values: Stored) -> None:  # noqa: ARG002
        start = first * values.itemsize
        self._bytes[start : start + values.nbytes] = values.reshape(-1).view(np.uint8)


@dataclass(frozen=True, slots=True)
class Quantise:
    """A `Step` of one unit. It holds what `inner` writes, as the scale depends on all of that."""

    inner: Step
    held: TensorSpec
    at_random: bool

    @property
    def name(self) -> str:
        return self.held.name

    @property
    def reads(self) -> Iterable[StoredTensor | None]:
        return self.inner.reads

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        yield partial(self._run, tile_bytes)

    def _run(self, tile_bytes: int, space: Workspace) -> None:
        from engine.numerics.fp8 import narrow_fp8, scale_for_fp8  # planning needs no Numba

        held = space.buffer("held", (self.held.size,), STORAGE[self.held.dtype])
        holder = _Holder(space, held)
        for unit in self.inner.units(tile_bytes):
            unit(holder)
        scale = scale_for_fp8(held)
        space.write(f"{self.name}_scale", 0, np.array([scale], F32))
        # With the same random numbers, a second bake would pass over what the first one left.
        seed = zlib.crc32(held[:4096].data)
        for first in range(0, len(held), _CHUNK_VALUES):
            values = held[first : first + _CHUNK_VALUES]
            codes = space.buffer("fp8", values.shape, np.dtype(np.uint8))
            narrow_fp8(values, scale, codes, seed + first if self.at_random else None)
            space.write(self.name, first, codes)


def _quantising(step: Step, tensor: TensorSpec, *, unbiased: bool) -> list[Step]:
    """The steps that write the codes and the scale of what `step` would have written."""
    if not isinstance(step, Copy | Convert):
        # An FP8 weight lies on a step of the format, and the nearest step takes a change back.
        was_fp8 = any(
            isinstance(source, ScaledTensor) and source.stored.dtype in FP8_FORMATS
            for source in step.reads
        )
        return [Quantise(step, tensor, at_random=unbiased and was_fp8)]
    source, scale_name = step.source, f"{tensor.name}_scale"
    if isinstance(source, ScaledTensor) and source.stored.dtype == FP8:
        if source.scale is None:
            return [Copy(tensor.name, source.stored), Constant(scale_name, F32.type(1).tobytes())]
        if source.scale.size == 1:
            return [Copy(tensor.name, source.stored), Convert(scale_name, source.scale, "F32")]
    return [Quantise(step, tensor, at_random=False)]


def as_saved(
    opened: Opened,
    tensors: Sequence[TensorSpec],
    steps: Sequence[Step],
    options: RunOptions | None = None,
    *,
    spared: frozenset[str] = frozenset(),
    unchanged: frozenset[str] = frozenset(),
    unbiased: bool = True,
) -> tuple[Sequence[TensorSpec], Sequence[Step], RunOptions]:
    """A model's tensors, the step for each and the options, changed for FP8 if it is asked for.

    `spared` tensors are not quantised. `unchanged` ones are computed, but equal a source."""
    options, anchor = options or RunOptions(), opened.inputs[0]
    if opened.request.saving.save_dtype != "fp8":
        return tensors, steps, options
    if wants_folder(opened.request.output) or anchor.model.is_pipeline:
        raise StudioError(
            f"{anchor.model.path}: FP8 is saved for ComfyUI, and a folder's loaders would ignore "
            "its scales. Give one model rather than a pipeline, and name a .safetensors output."
        )
    wanted = fp8_weights(anchor.model, anchor.identity) - spared
    chosen = {tensor.name: tensor for tensor in tensors if tensor.name in wanted}
    if not chosen:
        raise StudioError(
            f"{anchor.model.path}: has no attention or MLP weights in numbered blocks to save in "
            "FP8. Choose another --save-dtype."
        )
    saved = [tensor for tensor in tensors if tensor.name not in chosen]
    writing: list[Step] = []
    for step in steps:
        tensor = chosen.get(step.name)
        if tensor is None:
            writing.append(step)
            continue
        marker = tensor.name.removesuffix("weight") + "comfy_quant"
        saved += [
            TensorSpec(tensor.name, FP8, tensor.shape),
            TensorSpec(f"{tensor.name}_scale", "F32", ()),
            TensorSpec(marker, "U8", (len(_MARKER),)),
        ]
        may_change = tensor.name not in unchanged
        writing += [
            *_quantising(step, tensor, unbiased=unbiased and may_change),
            Constant(marker, _MARKER),
        ]
    if len({tensor.name for tensor in saved}) < len(saved):
        raise StudioError(f"{anchor.model.path}: has scales already. Add --dequantize.")
    threads = max(_HELD_BYTES // max(tensor.size_bytes for tensor in chosen.values()), 2)
    return saved, writing, replace(options, max_threads=min(options.max_threads, threads))
