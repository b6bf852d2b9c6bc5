"""Matching the layers of several LoRAs, whatever names each gives them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from engine.families.tables import Family
from engine.files.header import StoredTensor
from engine.lora.adapter import Adapter
from engine.lora.identity import Located, locate, split_span

Owner = TypeVar("Owner")


def match_layers(
    adapters: Mapping[Owner, Adapter], family: Family | None
) -> list[dict[Owner, list[Located]]]:
    """For each native layer, the entries that each adapter has for it or for its parts."""
    layers: dict[tuple[str, str], dict[Owner, list[Located]]] = {}
    for owner, adapter in adapters.items():
        for entry in adapter.entries:
            for part in split_span(entry, family):
                located = locate(part, family)
                key = located.component, located.layer.native
                layers.setdefault(key, {}).setdefault(owner, []).append(located)
    return list(layers.values())


def spellings_of(layer: Mapping[Owner, Sequence[Located]]) -> list[Located]:
    """All adapters' entries for one layer, in order."""
    return [located for entries in layer.values() for located in entries]


def pattern_names(
    spellings: Sequence[Located], part: int | None, tensors: Iterable[StoredTensor]
) -> set[str]:
    """What a pattern may call `tensors`: their names, and any input's for all of their rows."""
    roots = {s.entry.root.text for s in spellings if not s.layer.fused or s.part in {None, part}}
    return roots | {tensor.name for tensor in tensors}
