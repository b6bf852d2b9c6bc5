"""Reading embeddings, and finding which of their tensors belong together."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from engine.errors import StudioError
from engine.families.kinds import DESCRIPTIONS, identify
from engine.files.header import StoredTensor
from engine.files.model import Model, could_be_embedding, has_rows
from engine.files.reader import Reader
from engine.files.source import MemorySource
from engine.numerics.arrays import STORAGE, Stored
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.units import format_shape

MAX_ROWS = 16_384
SDXL_HALVES = ("clip_l", "clip_g")
_MOST_STRAYS = 2

Tensors = Mapping[str, StoredTensor]


def count_rows(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape[:-1])


def list_sequences(model: Model) -> Tensors:
    """The tensors that hold an embedding's rows. Any other kind of file is refused."""
    proper = model.only(has_rows)
    sequences = proper.tensors
    few_strays = len(model.tensors) - len(sequences) <= _MOST_STRAYS
    if few_strays and not sequences:
        held = ", ".join(
            f"{name} ({t.dtype}, {format_shape(t.shape)})" for name, t in model.tensors.items()
        )
        raise StudioError(
            f"{model.path}: is no embedding: it holds {held or 'nothing'}, and no rows in FP16, "
            "BF16 or FP32. Choose a textual inversion or a vision embedding in one of those."
        )
    if not (few_strays and could_be_embedding(proper)):
        raise StudioError(
            f"{model.path}: is no embedding, but {DESCRIPTIONS[identify(model).kind]}. "
            "Choose a textual inversion or a vision embedding."
        )
    for name, tensor in sequences.items():
        if len(tensor.shape) == 3 and tensor.shape[0] > 1:
            raise StudioError(
                f"{model.path}: {name} is a batch of {tensor.shape[0]} embeddings "
                f"({format_shape(tensor.shape)}). Save each in a file of its own."
            )
        if count_rows(tensor) > MAX_ROWS:
            raise StudioError(
                f"{model.path}: {name} has {count_rows(tensor):,} rows, and the limit is "
                f"{MAX_ROWS:,}. Use a shorter embedding."
            )
    counts = [count_rows(sequences[key]) for key in SDXL_HALVES if key in sequences]
    if len(set(counts)) > 1:
        raise StudioError(
            f"{model.path}: clip_l has {counts[0]} rows and clip_g {counts[1]}, but each token "
            "needs one in both. Download or save it again."
        )
    return sequences


def check_width(tensor: StoredTensor, anchor: StoredTensor) -> None:
    if tensor.shape[-1] != anchor.shape[-1]:
        raise StudioError(
            f"{tensor.path}: {tensor.name} is {tensor.shape[-1]} wide, but {anchor.name} in "
            f"{anchor.path.name} is {anchor.shape[-1]}. Choose embeddings for one encoder."
        )


def _widths(tensors: Tensors) -> str:
    return ", ".join(f"{tensor.name} ({tensor.shape[-1]} wide)" for tensor in tensors.values())


def list_tensors(merge: Merge) -> dict[Input, Tensors]:
    """Each input's sequences. Files of one tensor pair up whatever its key, under the anchor's."""
    first = merge.inputs[0]
    tables: dict[Input, Tensors] = {}
    for source in merge.inputs:
        tensors = list_sequences(source.model)
        known = tables.get(first, tensors)
        if len(tensors) == len(known) == 1:
            tensors = dict(zip(known, tensors.values(), strict=True))
        if not tensors.keys() & known.keys():
            raise StudioError(
                f"{source.model.path}: has nothing to blend: it holds {_widths(tensors)}, and "
                f"{first.model.name} holds {_widths(known)}. Choose embeddings for one model."
            )
        tables[source] = tensors
    return tables


def group_keys(keys: Sequence[str]) -> list[list[str]]:
    """The keys that share one row mapping."""
    halves = [key for key in SDXL_HALVES if key in keys]
    return [group for group in (halves, *([key] for key in keys if key not in halves)) if group]


def read_stored(model: Model, tensor: StoredTensor) -> Stored:
    stored = np.empty((count_rows(tensor), tensor.shape[-1]), STORAGE[tensor.dtype])
    pickled = {h.path: MemorySource(h.content) for h in model.headers if h.content}
    with closing(Reader(pickled)) as reader:
        reader.read(tensor.path, tensor.offset, stored)
    return stored
