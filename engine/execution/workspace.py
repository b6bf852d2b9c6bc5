"""What one thread of the executor lends to the units that it runs."""

import io
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import StudioError
from engine.execution.devices import Processor
from engine.files.header import JoinedTensor, PackedTensor, ScaledTensor, StoredTensor, TensorSpec
from engine.files.reader import Reader
from engine.numerics.arrays import F32, STORAGE, Floats, Stored, decode
from engine.numerics.formulas import Backend
from engine.numerics.int8 import rotate
from engine.numerics.rows import SavedDtypeOverflowError

Places = Sequence[tuple[Path, Mapping[str, int]]]  # each output file, with its offsets by name

_CACHE_LINE, _PAGE = 64, 4096
_BYTE = np.dtype(np.uint8)


def overflow_error(out: TensorSpec) -> StudioError:
    return StudioError(
        f"{out.name}: a value is too large for {out.dtype}. "
        "Use --save-dtype bf16 or fp32, or lower the scale."
    )


def _whole_blocks(first: int, count: int, block: int) -> tuple[int, int]:
    """How many values of its block come before `first`, and how many the blocks of a run hold."""
    skipped = first % block
    return skipped, -(-(skipped + count) // block) * block


class Workspace:
    """Reusable buffers, the inputs, the outputs and the back end."""

    def __init__(self, reader: Reader, places: Places, processor: Processor) -> None:
        self.reader, self.processor = reader, processor
        self.written_bytes = 0
        self.output_prefix = ""  # tells the outputs of joined plans apart
        self._places = places
        self._buffers: dict[Hashable, Stored] = {}
        self._loaded: dict[Hashable, tuple[object, Stored]] = {}  # by slot: what it has, and where
        self._outputs: dict[Path, io.FileIO] = {}

    @property
    def backend(self) -> Backend:
        return self.processor.backend

    def buffer(
        self, slot: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any], file_offset: int = 0
    ) -> Stored:
        """An uninitialised array that is good until `slot` is asked for again."""
        size = math.prod(shape) * dtype.itemsize + _PAGE
        self._loaded.pop(slot, None)
        memory = self._buffers.get(slot)
        if memory is None or len(memory) < size:
            memory = np.empty(size + _PAGE, np.uint8)
            memory = self._buffers[slot] = memory[-memory.ctypes.data % _PAGE :]
        # AMD's Zen 3 copies five times slower to a place in a page just past that of the source.
        start = (file_offset + _PAGE // 2) % _PAGE // _CACHE_LINE * _CACHE_LINE
        return np.ndarray(shape, dtype, memory, start)

    def load(
        self, slot: Hashable, tensor: StoredTensor, first: int, shape: tuple[int, ...]
    ) -> Stored:
        """Read a float tensor's elements from `first` on into a buffer."""
        if isinstance(tensor, ScaledTensor):
            return self._load_scaled(slot, tensor, first, math.prod(shape)).reshape(shape)
        if isinstance(tensor, PackedTensor):
            return self._load_packed(slot, tensor, first, math.prod(shape)).reshape(shape)
        if isinstance(tensor, JoinedTensor):
            return self._load_joined(slot, tensor, first, math.prod(shape)).reshape(shape)
        dtype = STORAGE.get(tensor.dtype, _BYTE)
        offset = tensor.offset + first * dtype.itemsize
        values = self.buffer(slot, shape, dtype, offset)
        self.reader.read(tensor.path, offset, values)
        return values

    def view(
        self, slot: Hashable, tensor: StoredTensor, first: int, shape: tuple[int, ...]
    ) -> Stored:
        """`load` for callers that change no value. What the slot still holds is not read again."""
        wanted, held = (first, shape, tensor), self._loaded.get(slot)
        if held is None or held[0] != wanted:
            held = self._loaded[slot] = wanted, self.load(slot, tensor, first, shape)
        return held[1]

    def _load_joined(self, slot: Hashable, tensor: JoinedTensor, first: int, count: int) -> Stored:
        if tensor.transposed:
            matrix = tensor.runs[0][0]
            return self.load("run", matrix, 0, matrix.shape).T.flat[first : first + count]
        is_scaled = any(
            isinstance(source, ScaledTensor | PackedTensor) for source, _, _ in tensor.runs
        )
        values, done = self.buffer(slot, (count,), F32 if is_scaled else STORAGE[tensor.dtype]), 0
        for source, start, stop in tensor.runs:
            length = min(stop - start - first, count - done)
            if length > 0:
                run = self.load("run", source, start + first, (length,))
                values[done : done + length] = run if run.dtype == values.dtype else decode(run)
                done += length
            first = max(first - (stop - start), 0)
        return values

    def _load_scaled(self, slot: Hashable, tensor: ScaledTensor, first: int, count: int) -> Stored:
        from engine.numerics.fp8 import widen_fp8  # a plan that only copies never loads Numba

        values, scale = self.buffer(slot, (count,), F32), tensor.scale
        scales = decode(self.load("scales", scale, 0, (scale.size,))) if scale else np.ones(1, F32)
        skipped, length = _whole_blocks(first, count, tensor.rotation or 1)
        stored = self.load("codes", tensor.stored, first - skipped, (length,))
        common = len(scales) == 1
        if tensor.stored.dtype == "I8":
            codes: Stored = stored.view(np.int8)
            if tensor.rotation:
                codes = rotate(codes.astype(F32), tensor.rotation)[skipped : skipped + count]
            np.multiply(codes, scales[0] if common else F32.type(1), out=values)
        elif stored.dtype == _BYTE:
            widen_fp8(stored, tensor.stored.dtype, values, scales[0] if common else 1)
        else:
            np.multiply(decode(stored), scales[0] if common else 1, out=values)
        if not common:
            width = tensor.size // len(scales)
            rows = scales[first // width : -(-(first + count) // width)]
            values *= rows.repeat(width)[first % width :][:count]
        return values

    def _load_packed(self, slot: Hashable, tensor: PackedTensor, first: int, count: int) -> Stored:
        import gguf

        skipped, length = _whole_blocks(first, count, tensor.block_values)
        blocks = self.buffer("codes", (length // tensor.block_values, tensor.block_bytes), _BYTE)
        offset = tensor.offset + first // tensor.block_values * tensor.block_bytes
        self.reader.read(tensor.path, offset, blocks)
        # One row, as the package loops over groups of rows in Python.
        with np.errstate(invalid="ignore"):
            unpacked = gguf.dequantize(blocks.ravel(), gguf.GGMLQuantizationType(tensor.gguf_type))
        values = self.buffer(slot, (count,), F32)
        values[:] = unpacked[skipped : skipped + count]
        return values

    def store(self, out: TensorSpec, first: int, values: Floats) -> None:
        """Round a matrix to the dtype of `out`, and write it there."""
        from engine.numerics.conversion import narrow

        try:
            narrow(values, stored := self.buffer("rounded", values.shape, STORAGE[out.dtype]))
        except SavedDtypeOverflowError:
            raise overflow_error(out) from None
        self.write(out.name, first, stored)

    def write(self, name: str, first: int, values: Stored) -> None:
        """Write a contiguous array to the output `name`, from its element `first` on."""
        name = self.output_prefix + name
        path, offsets = next(place for place in self._places if name in place[1])
        if (file := self._outputs.get(path)) is None:
            file = self._outputs[path] = io.FileIO(path, "r+")
        file.seek(offsets[name] + first * values.itemsize)
        rest = values.data.cast("B")
        while rest:
            rest = rest[file.write(rest) :]
        self.written_bytes += values.nbytes

    def close(self) -> None:
        self.reader.close()
        for file in self._outputs.values():
            file.close()
