"""The groups of an EditAnything file, its build, and the settings that go with it."""

from typing import Literal

from pydantic import BaseModel

from editanything.keys import PAIR_KEY, ROLES, Build, build_of, group_of, in_module, stated_extras
from editanything.knobs import Knobs
from engine.files.header import StoredTensor
from engine.files.model import Model, open_model
from engine.files.source import Location
from engine.operations.inspect import Inspection, inspect_model
from engine.reports.section import Section, settings_section
from engine.units import format_bytes

Half = Literal["standard", "module"]


class Group(BaseModel):
    name: str
    half: Half
    role: str
    tensors: int
    size_bytes: int


class Contents(BaseModel):
    """`settings` are the values that the build was trained with."""

    build: Build
    extras: tuple[str, ...]
    holds: Half | Literal["both halves"]
    pair_id: str | None
    groups: list[Group]
    settings: dict[str, float | bool | str]

    def sections(self) -> list[Section]:
        pair = f", of pair {self.pair_id}" if self.pair_id else ""
        holds = self.holds if self.holds == "both halves" else f"The {self.holds} half"
        line = f"{holds.capitalize()} of the {self.build} build ({', '.join(self.extras)}){pair}."
        table = [("Group", "Half", "Tensors", "Size", "Role")]
        table += [
            (g.name, g.half, f"{g.tensors:,}", format_bytes(g.size_bytes), g.role)
            for g in self.groups
        ]
        return [
            Section("EditAnything", [line], table),
            settings_section("The right settings for this build", self.settings),
        ]


def read_contents(model: Model) -> Contents | None:
    """Nothing, unless the file shows or says that it is part of a build."""
    extras = stated_extras(model)
    if (build := build_of(extras)) is None:
        return None
    members: dict[str, list[StoredTensor]] = {name: [] for name in ROLES}
    for key, tensor in model.tensors.items():
        members[group_of(key)].append(tensor)
    groups = [
        Group(
            name=name,
            half="module" if in_module(tensors[0].name) else "standard",
            role=ROLES[name],
            tensors=len(tensors),
            size_bytes=sum(tensor.size_bytes for tensor in tensors),
        )
        for name, tensors in members.items()
        if tensors
    ]
    halves = {group.half for group in groups}
    return Contents(
        build=build,
        extras=extras,
        holds=halves.pop() if len(halves) == 1 else "both halves",
        pair_id=model.metadata.get(PAIR_KEY),
        groups=groups,
        settings=Knobs().for_build(build).acting(extras),
    )


class FileInspection(Inspection):
    editanything: Contents | None

    def sections(self) -> list[Section]:
        first, *rest = super().sections()
        return [first, *(self.editanything.sections() if self.editanything else ()), *rest]


def inspect_file(path: Location) -> FileInspection:
    model = open_model(path)
    return FileInspection(**dict(inspect_model(model)), editanything=read_contents(model))
