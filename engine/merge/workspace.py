"""What one thread of the executor lends to the units that it runs."""

import io
import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from engine.cwb.arrays import STORAGE, Stored
from engine.cwb.formulas import Backend
from engine.files.header import StoredTensor
from engine.files.reader import Reader
from engine.merge.devices import Processor

Place = tuple[Path, int]

_CACHE_LINE, _PAGE = 64, 4096


class Workspace:
    """Reusable buffers, the inputs, the outputs and the back end."""

    def __init__(self, reader: Reader, places: Mapping[str, Place], processor: Processor) -> None:
        self.reader, self.processor = reader, processor
        self.written_bytes = 0
        self._places = places
        self._buffers: dict[Hashable, Stored] = {}
        self._outputs: dict[Path, io.FileIO] = {}

    @property
    def backend(self) -> Backend:
        return self.processor.backend

    def buffer(
        self, slot: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any], file_offset: int = 0
    ) -> Stored:
        """An uninitialised array that is good until `slot` is asked for again."""
        size = math.prod(shape) * dtype.itemsize + _PAGE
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
        dtype = STORAGE[tensor.dtype]
        offset = tensor.offset + first * dtype.itemsize
        values = self.buffer(slot, shape, dtype, offset)
        self.reader.read(tensor.path, offset, values)
        return values

    def write(self, name: str, first: int, values: Stored) -> None:
        """Write a contiguous array to the output `name`, from its element `first` on."""
        path, offset = self._places[name]
        if (file := self._outputs.get(path)) is None:
            file = self._outputs[path] = io.FileIO(path, "r+")
        file.seek(offset + first * values.itemsize)
        rest = values.data.cast("B")
        while rest:
            rest = rest[file.write(rest) :]
        self.written_bytes += values.nbytes

    def close(self) -> None:
        self.reader.close()
        for file in self._outputs.values():
            file.close()
