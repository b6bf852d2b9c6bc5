"""The header of a diffusion model in GGUF. The `gguf` package knows the types, and unpacks them.

Its reader is not used: it maps a local file, and believes the lengths that a damaged one states.
"""

import math
import re
import struct
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from engine.errors import StudioError
from engine.files.header import Header, PackedTensor, StoredTensor
from engine.files.source import InputPath, Stamp, read_bytes

_MOST_HEADER_BYTES = 4_000_000  # ten times that of the largest diffusion models
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = ("F32", "F16", "BF16")
_PACKED = (
    *("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
    *("IQ4_NL", "IQ4_XS"),
)
_LLAMA_CPP = re.compile(r"tokenizer\.|token_embd\.|(\w+\.)?blk\.\d")


class _Cursor:
    """Reads a header's values in order. Raises `struct.error` at its end."""

    def __init__(self, path: InputPath, content: bytes) -> None:
        self._path, self._content, self.position = path, content, 0

    def read(self, code: str) -> Any:
        [value] = struct.unpack_from(f"<{code}", self._content, self.position)
        self.position += struct.calcsize(f"<{code}")
        return value

    def text(self) -> str:
        return str(self.read(f"{self.read('Q')}s"), "utf-8")

    def name(self) -> str:
        name = self.text()
        if _LLAMA_CPP.match(name):
            raise StudioError(
                f"{self._path}: is a language model or text encoder in GGUF, whose weights "
                "llama.cpp renames and reorders. Use its .safetensors version."
            )
        return name

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind == GGUFValueType.ARRAY:
            item, count = self.read("I"), self.read("Q")
            return [self.value(item) for _ in range(count)]
        return self.read(_NUMBERS[kind])


def _parse(path: InputPath, stamp: Stamp) -> Header:
    cursor = _Cursor(path, read_bytes(path, min(stamp.size_bytes, _MOST_HEADER_BYTES)))
    if cursor.read("4s") != b"GGUF" or cursor.read("I") not in {2, 3}:
        raise ValueError("it does not start as version 2 or 3 does")
    tensor_count, field_count = cursor.read("Q"), cursor.read("Q")
    fields = {cursor.name(): cursor.value(cursor.read("I")) for _ in range(field_count)}
    entries = []
    for _ in range(tensor_count):
        name, lengths = cursor.name(), [cursor.read("Q") for _ in range(cursor.read("I"))]
        entries.append((name, lengths, GGMLQuantizationType(cursor.read("I")), cursor.read("Q")))
    start = cursor.position + -cursor.position % int(fields.get("general.alignment", 32))
    halves = "F16" if any(kind.name == "F16" for _, _, kind, _ in entries) else "BF16"
    tensors, end = [], start
    for name, lengths, kind, place in sorted(entries, key=lambda entry: entry[3]):
        if kind.name not in _PLAIN + _PACKED:
            raise StudioError(
                f"{path}: cannot be dequantised: {name} is {kind.name}. Use another version."
            )
        shape = tuple(map(int, fields.get(f"comfy.gguf.orig_shape.{name}", lengths[::-1])))
        block, size = GGML_QUANT_SIZES[kind], math.prod(lengths)
        offset, size_bytes = start + place, size // block[0] * block[1]
        if math.prod(shape) != size or min(shape, default=1) < 1 or size % block[0] or offset < end:
            raise ValueError(f"the bytes given for {name} do not fit its shape and place")
        end = offset + size_bytes
        if kind.name in _PLAIN:
            tensors.append(StoredTensor(name, kind.name, shape, path, offset))
        else:
            tensors.append(PackedTensor(name, halves, shape, path, offset, kind, *block))
    if end > stamp.size_bytes:
        raise ValueError(f"it has {stamp.size_bytes:,} bytes of {end:,}")
    config = fields.get("config")  # ComfyUI builds LTX models from it
    return Header(path, stamp, {"config": config} if isinstance(config, str) else {}, tensors)


def read_gguf(path: InputPath) -> Header:
    """Packed tensors count as BF16, or as FP16 if the file has others in that."""
    try:
        return _parse(path, Stamp.of(path))
    except (
        struct.error,
        ValueError,
        KeyError,
        TypeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise StudioError(
            f"{path}: is a damaged GGUF file ({error}). Download it again."
        ) from error
