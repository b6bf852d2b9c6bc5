"""Which family some LoRAs are for, and which of their layers are the same one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from engine.errors import StudioError
from engine.families.recognition import Evidence, Sighting, choose_family, weigh
from engine.families.roots import Found, find_layer
from engine.families.tables import Family, Shape, denoiser_families, flatten
from engine.files.header import StoredTensor
from engine.lora.adapter import Adapter, Entry
from engine.units import format_shape

Owner = TypeVar("Owner")


@dataclass(frozen=True, slots=True)
class Located(Found):
    """An entry, and the layer that it changes."""

    entry: Entry

    @property
    def known(self) -> bool:
        return self.table is not None

    @property
    def is_part(self) -> bool:
        """Whether it is one part of a fused layer, such as the q of qkv."""
        return self.layer.fused and self.part is not None

    @property
    def parts(self) -> Sequence[int]:
        """The numbers of the layer's parts that it covers."""
        return range(len(self.layer.parts)) if self.part is None else [self.part]


def _weight_shape(entry: Entry) -> Shape | None:
    patch = entry.patches.get("pair") or entry.patches.get("diff")
    return patch.shape if patch and not patch.is_vector else None


def locate(entry: Entry, family: Family | None) -> Located:
    bias = entry.patches.get("diff_b")
    found = find_layer(entry.root, family, _weight_shape(entry) or (bias.shape if bias else None))
    return Located(found.component, found.layer, found.part, found.table, entry)


def _split_span(entry: Entry, family: Family | None) -> list[Entry]:
    """An entry that holds some of a fused layer's parts, as one entry for each."""
    match = family.find(entry.root.flat) if family and entry.patches else None
    if match is None or match.span == 1:
        return [entry]
    entries = []
    for i, part in enumerate(match.layer.parts[match.part :][: match.span]):
        patches = {}
        for role, patch in entry.patches.items():
            rows = patch.shape[0] // match.span
            patches[role] = replace(patch, rows=((i * rows, (i + 1) * rows),))
        entries.append(
            replace(entry, root=replace(entry.root, flat=flatten(part)), patches=patches)
        )
    return entries


def match_layers(
    adapters: Mapping[Owner, Adapter], family: Family | None
) -> list[dict[Owner, list[Located]]]:
    """For each native layer, the entries that each adapter has for it or for its parts."""
    layers: dict[tuple[str, str], dict[Owner, list[Located]]] = {}
    for owner, adapter in adapters.items():
        for entry in adapter.entries:
            for part in _split_span(entry, family):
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


def _weigh_for_all(adapter: Adapter) -> dict[str, Evidence]:
    sightings = [
        Sighting(entry.root, _weight_shape(entry), bool(entry.whole or "pair" in entry.patches))
        for entry in adapter.entries
    ]
    return {family.name: weigh(sightings, family) for family in denoiser_families()}


def _covers(evidence: dict[str, Evidence], family: Family) -> bool:
    return any(evidence[family.name].has_depth(size) for size in family.sizes)


def _mixture(adapter: Adapter, cause: str, witness: Adapter, family: Family) -> StudioError:
    return StudioError(
        f"{adapter.model.path}: {cause}, and {witness.model.name} is a LoRA for {family.name}. "
        "Choose LoRAs trained on one model family, or add --force to merge them all the same."
    )


def _refuse_mixture(
    adapters: Sequence[Adapter], files: Sequence[dict[str, Evidence]], common: Family | None
) -> None:
    """Refuse a LoRA that cannot be for the family that another one shows."""
    inputs = [(a, e, choose_family([e])) for a, e in zip(adapters, files, strict=True)]
    for witness, shown, family in inputs:
        if family is None or family is common:
            continue
        # Flux's layers are all in HunyuanVideo too, but a LoRA of exactly Flux's blocks is Flux's.
        if common and (_covers(shown, common) or not _covers(shown, family)):
            continue
        for adapter, evidence, own in inputs:
            misfit = evidence[family.name].misfit
            if misfit and own:
                raise _mixture(adapter, f"is a LoRA for {own.name}", witness, family)
            if misfit:
                shape = f" ({format_shape(misfit.shape)})" if misfit.shape else ""
                cause = f"{misfit.root.text}{shape} is no layer of {family.name}"
                raise _mixture(adapter, cause, witness, family)


def is_for_another(adapter: Adapter, family: Family) -> Family | None:
    """Another family, if the LoRA has exactly that one's blocks and not `family`'s."""
    evidence = _weigh_for_all(adapter)
    own = choose_family([evidence])
    return own if own and _covers(evidence, own) and not _covers(evidence, family) else None


def find_family(adapters: Sequence[Adapter], *, force: bool = False) -> Family | None:
    """The family that all of the LoRAs fit. It is enough for one of them to show it."""
    files = [_weigh_for_all(adapter) for adapter in adapters]
    family = choose_family(files)
    if not force and len(adapters) > 1:
        _refuse_mixture(adapters, files, family)
    return family
