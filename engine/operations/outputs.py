"""What the outputs of all operations share: their paths, their metadata, and the finished plan."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine.errors import StudioError
from engine.execution.plan import OutputFile, Plan, R, RunOptions, Step
from engine.files.header import TensorSpec
from engine.files.names import is_safetensors
from engine.files.publish import Destination
from engine.files.source import InputPath, Stamp
from engine.operations.inputs import Opened
from engine.operations.metadata import converted_metadata, merge_metadata, settle_inference
from engine.recipes import RECORD_KEY, Record

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Layout:
    """The one file or the folder at `path`. `steps` copy its side files from `sources`."""

    path: Path
    files: list[OutputFile]
    steps: list[Step] = field(default_factory=list)
    sources: dict[InputPath, Stamp] = field(default_factory=dict)


def user_path(text: str | Path) -> Path:
    """Expand `~`, which shells leave alone after `=`. A name like `~draft` stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for that name)


def wants_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).name in {"", ".."}


def file_path(output: str, suffix: str = SUFFIX) -> Path:
    """The path for a single result, with the suffix that loaders look for."""
    path = user_path(output)
    if wants_folder(output):
        raise StudioError(
            f"{output}: is a folder, but this result is a single file. "
            f"Name the file to write, such as {path / ('result' + suffix)}."
        )
    has_suffix = is_safetensors(path) if suffix == SUFFIX else path.suffix.lower() == suffix
    return path if has_suffix else path.with_name(path.name + suffix)


def weights_file(
    opened: Opened,
    path: Path,
    tensors: Sequence[TensorSpec],
    record: Record,
    *,
    title: str | None = None,
    prefix: str = "",
) -> OutputFile:
    """The file for the component `prefix`, with its metadata."""
    if opened.request.saving.save_dtype == "fp8" and all(t.dtype != "F8_E4M3" for t in tensors):
        raise StudioError(
            f"{path}: only whole models are saved in FP8. Choose another --save-dtype."
        )
    sources = [
        next((c.metadata for c in source.model.components if c.prefix == prefix), {})
        for source in opened.inputs
    ]
    if record.operation == "convert":
        metadata = converted_metadata(sources[0], tensors)
    else:
        metadata = merge_metadata(sources, opened.names, title or path.stem)
    stated = [
        (source.model.name, own)
        for source, own in zip(opened.inputs, sources, strict=True)
        if not source.is_faint
    ]
    opened.warnings += settle_inference(metadata, stated, force=opened.request.reading.force)
    return OutputFile.of_tensors(path, tensors, {**metadata, RECORD_KEY: record.text()}, prefix)


def check_destination(opened: Opened, path: Path, sizes: dict[Path, int]) -> Destination:
    destination = Destination(path, sizes, opened.request.saving.overwrite, opened.protected)
    destination.check()
    return destination


def assemble_plan(
    opened: Opened,
    layout: Layout,
    steps: Sequence[Step],
    report: Callable[[Destination], R],
    options: RunOptions | None = None,
) -> Plan[R]:
    """Check that the files can be published, and put the plan together."""
    read = [*opened.inputs, *opened.also_read]
    sources = {h.path: h.stamp for source in read for h in source.model.headers}
    destination = check_destination(
        opened, layout.path, {file.path: file.size_bytes for file in layout.files}
    )
    steps = [*steps, *layout.steps]
    return Plan(
        sources | layout.sources,
        layout.files,
        destination,
        steps,
        options or RunOptions(),
        lambda: report(destination),
        time.perf_counter() - opened.started,
    )
