"""What a model is, from its headers."""

from collections import Counter

from pydantic import BaseModel, JsonValue

from engine.families.kinds import identify
from engine.families.layout import variants_of
from engine.files.model import Model
from engine.files.quantisation import find_quantisation
from engine.files.texts import parse_json
from engine.lora.adapter import read_adapter
from engine.lora.identity import find_family
from engine.recipes import RECORD_KEY
from engine.reports.section import Section, format_setting
from engine.units import count_of, format_bytes, format_shape

_LONGEST_VALUE = 200


class Inspection(BaseModel):
    """`dtypes` counts tensors, `ranks` and `unblendable` layers.

    `quantised` is the evidence, and `record` is `cwb.merge`."""

    name: str
    kind: str
    family: str | None
    variants: list[str] = []
    files: int
    size_bytes: int
    tensors: int
    parameters: int
    dtypes: dict[str, int]
    quantised: str | None
    shapes: dict[str, tuple[int, ...]] = {}  # of an embedding
    ranks: dict[int, int] = {}
    unblendable: dict[str, int] = {}
    record: JsonValue
    metadata: dict[str, str]

    def sections(self) -> list[Section]:
        facts = {
            "Kind": self.kind,
            "Family": ", ".join([self.family or "not recognised", *self.variants]),
            "Size": format_bytes(self.size_bytes),
            "Tensors": ", ".join(f"{count:,} {dtype}" for dtype, count in self.dtypes.items()),
            "Parameters": f"{self.parameters:,}",
            "Quantised": f"yes: {self.quantised}" if self.quantised else "no",
        }
        if self.files > 1:
            facts["Size"] += f" in {self.files} files"
        facts |= {f"Shape of {name}": format_shape(shape) for name, shape in self.shapes.items()}
        if self.kind == "lora":
            ranks = (f"{rank} in {count_of(count, 'layer')}" for rank, count in self.ranks.items())
            facts["Ranks"] = ", ".join(ranks) or "no plain layers recognised"
            facts["Only copied"] = (
                ", ".join(f"{n:,} x {why}" for why, n in self.unblendable.items()) or "nothing"
            )
        parts = [Section("Model", table=[("Name", self.name), *facts.items()])]
        for title, table in ((RECORD_KEY, self.record), ("Metadata", self.metadata)):
            if table and isinstance(table, dict):
                parts.append(Section(title, table=[("Field", "Value"), *_flatten(dict(table))]))
        return parts


def _flatten(table: dict[str, JsonValue]) -> list[tuple[str, str]]:
    rows = []
    for key, value in table.items():
        if isinstance(value, dict):
            rows += _flatten({f"{key}.{name}": inner for name, inner in value.items()})
        else:
            text = ", ".join(map(format_setting, value if isinstance(value, list) else [value]))
            if len(text) > _LONGEST_VALUE:
                text = text[:_LONGEST_VALUE] + "..."
            rows.append((key, text))
    return rows


def inspect_model(model: Model) -> Inspection:
    identity, metadata = identify(model), dict(model.metadata)
    try:
        record = parse_json(metadata.get(RECORD_KEY, "null"))
        metadata.pop(RECORD_KEY, None)
    except ValueError:
        record = None  # it stays in the metadata, as the text that it is
    inspection = Inspection(
        name=model.name,
        kind=identity.kind,
        family=identity.family,
        variants=variants_of(model, identity),
        files=len(model.headers),
        size_bytes=sum(header.stamp.size_bytes for header in model.headers),
        tensors=len(model.tensors),
        parameters=model.parameters,
        dtypes=dict(Counter(tensor.dtype for tensor in model.tensors.values()).most_common()),
        quantised=find_quantisation(model),
        record=record,
        metadata=metadata,
    )
    if identity.kind == "embedding":
        inspection.shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    if identity.kind == "lora":
        adapter = read_adapter(model)
        ranks = Counter(e.patches["pair"].rank for e in adapter.entries if "pair" in e.patches)
        inspection.family = family.name if (family := find_family([adapter])) else None
        inspection.ranks = dict(ranks.most_common())
        inspection.unblendable = dict(Counter(e.whole for e in adapter.entries if e.whole))
    return inspection
