"""The files of a dense merge: one safetensors file, or a folder that loads as Model A's did."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from engine.errors import StudioError, writing
from engine.execution.plan import Copy, OutputFile
from engine.files.header import ScaledTensor, StoredTensor, TensorSpec
from engine.files.model import weight_sets
from engine.files.names import is_safetensors
from engine.files.source import InputPath, Stamp, read_bytes
from engine.operations.inputs import Opened
from engine.operations.outputs import Layout, file_path, user_path, wants_folder, weights_file
from engine.recipes import Record

# Loaders pick these up wherever they find them.
_LOADED_FILES = re.compile(
    r"(\w+_)?config\.json|(tokenizer|chat_template|special_tokens_map|added_tokens|vocab|merges)\.\w+"
)
_DTYPE_FIELD = re.compile(rb'("(?:torch_)?dtype"\s*:\s*")b?float\d\d"')
_TORCH_NAMES = {"BF16": b"bfloat16", "F16": b"float16", "F32": b"float32"}


def component_prefix(opened: Opened, name: str) -> str:
    """The folder, as a prefix, of the component that holds the tensor `name`."""
    folder, slash, _ = name.partition("/")
    return folder + slash if slash and opened.inputs[0].model.is_pipeline else ""


def _refuse_leftovers(paths: Collection[Path]) -> None:
    for folder in {path.parent for path in paths}:
        with writing(folder):
            found = [path for path in folder.glob("*") if _LOADED_FILES.fullmatch(path.name)]
            others = sorted({*weight_sets(folder).values(), *found}.difference(paths))
        if others:
            raise StudioError(
                f"{folder}: holds another model's files ({others[0].name}), which loaders would "
                "take for the result's. Choose a new folder."
            )


def _main_dtype(tensors: Sequence[TensorSpec]) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _configuration(path: InputPath, dtype: str | None, *, dequantised: bool) -> bytes:
    text = read_bytes(path)
    if dequantised:
        try:
            table = json.loads(text)
            if table.pop("quantization_config", None):
                text = json.dumps(table, indent=2).encode()
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise StudioError(f"{path}: is not a configuration. Download it again.") from error
    name = _TORCH_NAMES.get(dtype or "")
    return _DTYPE_FIELD.sub(rb'\1%b"' % name, text) if name else text


def _model_folder(
    opened: Opened, folder: Path, tensors: Sequence[TensorSpec], record: Record
) -> Layout:
    anchor, title = opened.inputs[0].model, folder.resolve().name
    layout, sides = Layout(folder, []), anchor.side_files()
    for component in anchor.components:
        path, prefix = folder / component.prefix / component.file_name, component.prefix
        own = [tensor for tensor in tensors if component_prefix(opened, tensor.name) == prefix]
        layout.files.append(weights_file(opened, path, own, record, title=title, prefix=prefix))
        # Transformers casts the weights to the dtype that the configuration states.
        dtype = _main_dtype(own)
        before = [tensor for header in component.headers for tensor in header.tensors]
        changed = dtype in _TORCH_NAMES and dtype != _main_dtype(before)
        undone = any(isinstance(tensor, ScaledTensor) for tensor in before)
        if (changed or undone) and (config := sides.pop(f"{prefix}config.json", None)):
            text = _configuration(config, dtype, dequantised=undone)
            layout.files.append(OutputFile(path.with_name(config.name), len(text), text))
    for name, side in sides.items():
        layout.sources[side] = Stamp.of(side)
        size = layout.sources[side].size_bytes
        layout.files.append(OutputFile(folder / name, size, offsets={f"file:{name}": 0}))
        layout.steps.append(Copy(f"file:{name}", StoredTensor(name, "U8", (size,), side, 0)))
    _refuse_leftovers([file.path for file in layout.files])
    return layout


def model_files(opened: Opened, tensors: Sequence[TensorSpec], record: Record) -> Layout:
    """One file or, if asked for, a folder that loads as Model A's did."""
    output, anchor = opened.request.output, opened.inputs[0].model
    if anchor.folder and wants_folder(output):
        return _model_folder(opened, user_path(output), tensors, record)
    if anchor.is_pipeline:
        folder = Path(output).with_suffix("") if is_safetensors(output) else output
        raise StudioError(
            f"{anchor.path}: has several components, so the result is a folder too. "
            f"End the output with a slash: -o {folder}/"
        )
    path = file_path(output)
    return Layout(path, [weights_file(opened, path, tensors, record)])
