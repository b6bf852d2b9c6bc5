"""Splitting a checkpoint into the LoRA that any loader takes and the module that none does."""

import hashlib
import time
from contextlib import closing
from typing import Literal

import numpy as np
from pydantic import Field

from editanything.contents import Contents, read_contents
from editanything.keys import EXTRAS, EXTRAS_KEY, PAIR_KEY, UNAPPLIED, in_module, parse_file_name
from engine.errors import StudioError
from engine.execution.executor import PlannedTask
from engine.execution.plan import Copy, OutputFile, Plan, RunOptions
from engine.files.model import Model, open_model
from engine.files.publish import Destination
from engine.files.reader import Reader
from engine.files.source import Location
from engine.operations.outputs import SUFFIX, user_path
from engine.operations.request import StreamOptions
from engine.reports.report import JobReport
from engine.reports.section import Document, Section
from engine.tasks import Request
from engine.units import format_bytes

_SAMPLED_BYTES = 1024


class SplitRequest(Request):
    """Split an EditAnything checkpoint into its standard LoRA and its module."""

    checkpoint: Location = Field(description="An unsplit EditAnything .safetensors file.")
    output: str = Field(min_length=1, description="The folder for the two halves.")
    overwrite: bool = Field(False, description="Replace existing halves.")
    reading: StreamOptions = StreamOptions()


class SplitReport(JobReport):
    """`files` gives each half's size in bytes."""

    kind: Literal["split"] = "split"
    source: str
    files: dict[str, int]
    contents: Contents


def _pair_id(model: Model) -> str:
    """Steps of one training run have equal headers, so every tensor's start counts too."""
    digest = hashlib.sha256()
    sampled = [(t, min(t.size_bytes, _SAMPLED_BYTES)) for _, t in sorted(model.tensors.items())]
    with closing(Reader({})) as reader:
        reader.expect((tensor.path, tensor.offset, count) for tensor, count in sampled)
        for tensor, count in sampled:
            start = np.empty(count, np.uint8)
            reader.read(tensor.path, tensor.offset, start)
            digest.update(f"{tensor.name} {tensor.dtype} {tensor.shape}".encode() + start.tobytes())
    return digest.hexdigest()[:16]


def _describe(report: SplitReport) -> Document:
    what = f"the two halves of {report.source} ({format_bytes(sum(report.files.values()))})"
    headline = f"{report.wrote(what)}."
    uses = ("Any LoRA loader, or `consensus edit --lora`", "The module loader, or --module")
    rows = (
        (n, format_bytes(s), use) for (n, s), use in zip(report.files.items(), uses, strict=True)
    )
    files = Section("Files", table=[("Name", "Size", "Goes to"), *rows])
    return Document("Split report", headline, report, [files, *report.contents.sections()])


def _unsplit_contents(model: Model) -> Contents:
    contents = read_contents(model)
    if contents is None:
        raise StudioError(
            f"{model.path}: has none of {', '.join(EXTRAS)}, so there is nothing to split off. "
            "A plain LoRA loads as it is."
        )
    if contents.holds != "both halves":
        raise StudioError(
            f"{model.path}: is already the {contents.holds} half of a pair. "
            "Use it as it is, or give the unsplit checkpoint."
        )
    if model.folder:
        raise StudioError(f"{model.path}: is a folder. Give the .safetensors file to split.")
    return contents


def plan_split(request: SplitRequest) -> PlannedTask[SplitReport]:
    started = time.perf_counter()
    model, folder = open_model(request.checkpoint), user_path(request.output)
    contents = _unsplit_contents(model)
    contents.pair_id, extras = _pair_id(model), "-".join(contents.extras)
    metadata = {"format": "pt", **model.metadata, PAIR_KEY: contents.pair_id, EXTRAS_KEY: extras}
    files = [
        OutputFile.of_tensors(
            folder / f"{parse_file_name(model.name)[0]}_{extras}.{half}{SUFFIX}",
            [t for name, t in model.tensors.items() if in_module(name) == (half == "module")],
            metadata,
        )
        for half in ("standard", "module")
    ]
    sizes = {file.path: file.size_bytes for file in files}
    destination = Destination(folder, sizes, request.overwrite, [request.checkpoint])
    destination.check()
    unapplied = any(group.name == UNAPPLIED for group in contents.groups)
    report = SplitReport(
        source=model.name,
        files={path.name: size for path, size in sizes.items()},
        contents=contents,
        warnings=[f"The {UNAPPLIED} tensors go to the module, and are never applied."] * unapplied,
    )
    plan = Plan(
        model.stamps,
        files,
        destination,
        [Copy.of(name, tensor) for name, tensor in model.tensors.items()],
        RunOptions(),
        lambda: report,
        time.perf_counter() - started,
    )
    return PlannedTask(plan, _describe)
