"""The files of a merge: one safetensors file, or a folder laid out like Model A's."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from engine.errors import StudioError, reading, writing
from engine.files.header import Stamp, TensorSpec
from engine.files.model import Component, weight_sets
from engine.files.publish import Destination
from engine.merge.inputs import Merge
from engine.merge.metadata import merge_metadata, metadata_warnings
from engine.merge.plan import Copy, OutputFile, Plan, Step
from engine.merge.record import RECORD_KEY, Record
from engine.reports.report import Report

SUFFIX = ".safetensors"


def wants_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).name in {"", ".."}


def file_path(output: str) -> Path:
    """The path for a single result, with the suffix that loaders look for."""
    path = Path(output).expanduser()
    if wants_folder(output):
        raise StudioError(
            f"{output}: is a folder, but Model A is a single file. "
            f"Name the file to write, such as {path / ('merged' + SUFFIX)}."
        )
    return path if path.suffix.lower() == SUFFIX else path.with_name(path.name + SUFFIX)


def component_prefix(merge: Merge, name: str) -> str:
    """The folder, as a prefix, of the component that holds the tensor `name`."""
    folder, slash, _ = name.partition("/")
    return folder + slash if slash and merge.inputs[0].model.is_pipeline else ""


def _metadata(merge: Merge, component: Component, record: Record, title: str) -> dict[str, str]:
    sources = [
        next((c.metadata for c in source.model.components if c.prefix == component.prefix), {})
        for source in merge.inputs
    ]
    merge.warnings += metadata_warnings(sources, merge.names)
    return merge_metadata(sources, merge.names, title) | {RECORD_KEY: record.text()}


def _refuse_other_weights(path: Path) -> None:
    with writing(path):
        others = [entry for entry in weight_sets(path.parent).values() if entry != path]
    if others:
        raise StudioError(
            f"{path.parent}: holds other weights ({others[0].name}), which loaders could take for "
            "the result. Choose a new folder."
        )


def _folder_files(
    merge: Merge, folder: Path, tensors: Sequence[TensorSpec], record: Record
) -> list[OutputFile]:
    files = []
    for component in merge.inputs[0].model.components:
        path = folder / component.prefix / component.file_name
        _refuse_other_weights(path)
        own = [t for t in tensors if component_prefix(merge, t.name) == component.prefix]
        metadata = _metadata(merge, component, record, folder.resolve().name)
        files.append(OutputFile.of_tensors(path, own, metadata, component.prefix))
    return files


def assemble_plan(
    merge: Merge,
    tensors: Sequence[TensorSpec],
    steps: Sequence[Step],
    record: Record,
    report: Callable[[Destination], Report],
) -> Plan:
    """Lay the tensors out in files, and check that those can be published."""
    request, anchor = merge.request, merge.inputs[0].model
    sources = {h.path: h.stamp for source in merge.inputs for h in source.model.headers}
    steps = list(steps)
    if anchor.folder and wants_folder(request.output):
        path = Path(request.output).expanduser()
        files = _folder_files(merge, path, tensors, record)
        for name, side in anchor.side_files().items():
            with reading(side):
                sources[side] = stamp = Stamp.of(side.stat())
            key = f"file:{name}"
            files.append(OutputFile(path / name, stamp.size_bytes, offsets={key: 0}))
            steps.append(Copy(key, side, 0, stamp.size_bytes))
    elif anchor.is_pipeline:
        raise StudioError(
            f"{anchor.path}: has several components, so the result is a folder too. "
            f"End the output with a slash: -o {request.output.removesuffix(SUFFIX)}/"
        )
    else:
        path = file_path(request.output)
        metadata = _metadata(merge, anchor.components[0], record, path.stem)
        files = [OutputFile.of_tensors(path, tensors, metadata)]
    protected = [h.path for model in merge.models for h in model.headers]
    protected += [side for model in merge.models for side in model.side_files().values()]
    sizes = {file.path: file.size_bytes for file in files}
    destination = Destination(path, sizes, request.overwrite, [*request.inputs, *protected])
    destination.check()
    return Plan(sources, files, destination, steps, merge.options, lambda: report(destination))
