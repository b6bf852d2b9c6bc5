"""The safetensors header: read and checked, or laid out for writing."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from engine.errors import StudioError
from engine.files.source import InputPath, Range, Stamp, read_bytes
from engine.files.texts import TooManyValuesError, parse_json

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 200_000
_MOST_VALUES = 15 * MAX_TENSORS  # a tensor takes seven, and one for each dimension

DTYPE_BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["BOOL", "U8", "I8"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}

PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))
_PICKLE = (
    "is a PyTorch pickle (.ckpt, .pt or .bin), which can run code when loaded. "
    "Use the .safetensors version of the model"
)
# How other files that pass for models begin, and what to say of each.
_LOOKALIKES = {
    b"GGUF": (
        "is a GGUF file, which is quantised. Use the model's FP16 or BF16 .safetensors file, or "
        "give the .gguf file to merge, bake or convert with --dequantize"
    ),
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Fetch it with `git lfs pull`",
    **dict.fromkeys(PICKLE_STARTS, _PICKLE),
    b"<": "is a web page, not a model. Download the file itself, signed in if the site asks",
}

_Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _Entry(TypedDict):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Field(max_length=64, fail_fast=True)]
    data_offsets: tuple[_Count, _Count]


_ENTRY = TypeAdapter(_Entry)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor as a header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * DTYPE_BITS[self.dtype] // 8


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorSpec):
    """A tensor, and the byte of a file at which it starts."""

    path: InputPath
    offset: int

    def ranges(self) -> Iterator[Range]:
        """The bytes that its values are read from."""
        yield self.path, self.offset, self.size_bytes


@dataclass(frozen=True, slots=True)
class ScaledTensor(StoredTensor):
    """Stands for `stored` times `scale`, which has one value or one for each row."""

    stored: StoredTensor
    scale: StoredTensor | None
    rotation: int = 0  # if each run of so many values was rotated before it was quantised

    def ranges(self) -> Iterator[Range]:
        yield from self.stored.ranges()
        if self.scale:
            yield from self.scale.ranges()


@dataclass(frozen=True, slots=True)
class PackedTensor(StoredTensor):
    """Stands for the values in blocks of one of GGUF's types."""

    gguf_type: int
    block_values: int
    block_bytes: int

    def ranges(self) -> Iterator[Range]:
        yield self.path, self.offset, self.size // self.block_values * self.block_bytes


@dataclass(frozen=True, slots=True)
class JoinedTensor(StoredTensor):
    """Stands for runs of float tensors, one after another: each a tensor, a start and a stop."""

    runs: tuple[tuple[StoredTensor, int, int], ...]  # counted in elements
    transposed: bool = False  # its one run is a whole matrix, to be read by columns

    def ranges(self) -> Iterator[Range]:
        for source, _, _ in self.runs:
            yield from source.ranges()


@dataclass(frozen=True, slots=True)
class Header:
    """One file's tensors, in the order in which they are stored."""

    path: InputPath
    stamp: Stamp
    metadata: dict[str, str]
    tensors: list[StoredTensor]
    content: bytes | None = None  # of a pickle: what the offsets refer to


def _damaged(path: InputPath, cause: str) -> StudioError:
    return StudioError(f"{path}: is damaged: {cause}. Download or save it again.")


def _truncated(path: InputPath, size: int, needed: int) -> StudioError:
    return StudioError(
        f"{path}: is truncated: it has {size:,} bytes of at least {needed:,}. "
        "Let the download or copy finish, or fetch it again."
    )


def _header_length(path: InputPath, start: bytes, size: int) -> int:
    if not size:
        raise StudioError(f"{path}: is empty. Download or save it again.")
    length = int.from_bytes(start[:8], "little")
    opens_json = start[8:].lstrip().startswith(b"{")
    if size > 8 and (not opens_json or length > MAX_HEADER_BYTES):
        for magic, verdict in _LOOKALIKES.items():
            if start.startswith(magic):
                raise StudioError(f"{path}: {verdict}.")
        if not opens_json:
            raise StudioError(f"{path}: is not a safetensors file. Choose a .safetensors model.")
        raise _damaged(path, f"its header claims {length:,} bytes, and the limit is 100 MB")
    if size < 8 + length:
        raise _truncated(path, size, 8 + min(length, MAX_HEADER_BYTES))
    return length


def check_tensor_count(path: InputPath, count: int) -> None:
    if count > MAX_TENSORS:
        raise StudioError(
            f"{path}: holds {count:,} tensors, and the limit is {MAX_TENSORS:,}. "
            "Split it into smaller files."
        )


def _metadata(path: InputPath, table: object) -> dict[str, str]:
    if table is None:
        return {}
    if not (isinstance(table, dict) and all(isinstance(text, str) for text in table.values())):
        raise _damaged(path, "its metadata is not a table of texts")
    return table


def _parse(path: InputPath, text: bytes) -> dict[str, Any]:
    try:
        table: dict[str, Any] = parse_json(text, _MOST_VALUES)
    except TooManyValuesError as error:
        raise StudioError(
            f"{path}: its header lists too much ({error}), and the limit is {MAX_TENSORS:,} "
            "tensors. Split it into smaller files."
        ) from error
    except ValueError as error:
        raise _damaged(path, f"its header is not JSON ({error})") from error
    return table


def _tensors(path: InputPath, table: dict[str, Any], data_start: int) -> Iterator[StoredTensor]:
    """Empties the table as it goes, and shares equal dtypes and shapes, to save memory."""
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for name in list(table):
        try:
            entry = _ENTRY.validate_python(table.pop(name))
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise _damaged(path, f"header entry {name!r} is invalid ({cause})") from error
        dtype, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if dtype not in DTYPE_BITS:
            raise _damaged(path, f"{name} has the unknown dtype {dtype!r}")
        if (stop - start) * 8 != math.prod(shape) * DTYPE_BITS[dtype]:
            raise _misplaced(path, name)
        if start == stop and math.prod(filter(None, shape)) >= 2**63:
            raise _damaged(path, f"{name} is empty, and has a shape that no loader can hold")
        shape = shapes.setdefault(shape, shape)
        yield StoredTensor(name, sys.intern(dtype), shape, path, data_start + start)


def _misplaced(path: InputPath, name: str) -> StudioError:
    return _damaged(path, f"the bytes given for {name} do not fit its shape and place")


def read_header(path: InputPath) -> Header:
    """Read a header, and check that its tensors fill the rest of the file exactly."""
    stamp = Stamp.of(path)
    length = _header_length(path, read_bytes(path, min(stamp.size_bytes, 64)), stamp.size_bytes)
    table = _parse(path, read_bytes(path, length, offset=8))
    metadata = _metadata(path, table.pop("__metadata__", None))
    check_tensor_count(path, len(table))
    end = 8 + length
    tensors = sorted(_tensors(path, table, end), key=lambda t: (t.offset, 0 not in t.shape))
    for tensor in tensors:
        if tensor.offset != end:
            raise _misplaced(path, tensor.name)
        end += tensor.size_bytes
    if stamp.size_bytes < end:
        raise _truncated(path, stamp.size_bytes, end)
    if stamp.size_bytes > end:
        raise _damaged(path, f"{stamp.size_bytes - end:,} bytes follow its last tensor")
    return Header(path, stamp, metadata, tensors)


def lay_out(
    tensors: Iterable[TensorSpec], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Return the bytes that start a file of these tensors, and where in it each one goes."""
    encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
    # Written entry by entry: a table of them all would take ten times the memory.
    text = bytearray(f'{{"__metadata__":{encode(dict(metadata))}'.encode())
    starts, position = {}, 0
    # Widest first, so that every tensor is aligned for loaders that map the file.
    for tensor in sorted(tensors, key=lambda tensor: -DTYPE_BITS[tensor.dtype]):
        stop, shape = position + tensor.size_bytes, ",".join(map(str, tensor.shape))
        entry = f'"dtype":"{tensor.dtype}","shape":[{shape}],"data_offsets":[{position},{stop}]'
        text += f",{encode(tensor.name)}:{{{entry}}}".encode()
        starts[tensor.name], position = position, stop
    text += b"}"
    text += b" " * (-(8 + len(text)) % 64)  # the data starts on a cache line
    for name in starts:
        starts[name] += 8 + len(text)
    return len(text).to_bytes(8, "little") + text, starts
