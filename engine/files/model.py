"""A model on disk: one file, a set of shards, or a folder with one or several components."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel

from engine.errors import StudioError, explain_invalid, reading
from engine.files.header import Header, StoredTensor, check_tensor_count, read_header
from engine.files.names import is_safetensors
from engine.files.pickles import may_be_pickled_embedding, not_an_embedding, read_pickle
from engine.files.source import InputPath, Location, Stamp, entries_of, input_path, may_lack_files
from engine.files.texts import parse_json, read_text
from engine.numerics.arrays import STORAGE

_LAYER = re.compile(r"\.(weight|bias|lora_\w+|diff\w*|[hl]\w+_w\d\w*)$")
MOST_TOKENS = 256
SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
_INDEX = re.compile(r"(.+)\.(?:safetensors|sft)\.index(\.[^.]+)?\.json", re.IGNORECASE)
_FILE_NAME = re.compile(r"(?!\.\Z|\w:)[^/\\]+")  # with no folder or drive, on any system
# With one of these, subfolders are components: diffusers and sentence-transformers write them.
MANIFESTS = ("model_index.json", "modules.json")
_USUAL_NAMES = ("model", "diffusion_pytorch_model", "adapter_model")
_OTHER_WEIGHTS = ("*model*.bin", "*.ckpt", "*.gguf", "*.pt", "*.pth")
_SIDE_SUFFIXES = {".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".py", ".yaml"}


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class WeightSet:
    """The weights of one folder."""

    prefix: str  # "unet/", or "" for the model's own folder
    file_name: str  # what its weights are called when they are in one file
    headers: list[Header]

    @property
    def metadata(self) -> dict[str, str]:
        return self.headers[0].metadata


@dataclass(frozen=True)
class Model:
    """An input. A component's tensors are listed as `unet/conv_in.weight`."""

    path: InputPath
    components: list[WeightSet]
    folder: InputPath | None  # holds its configuration, if it was given as a folder or an index
    tensors: dict[str, StoredTensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for component in self.components:
            for header in component.headers:
                for tensor in header.tensors:
                    first = self.tensors.setdefault(component.prefix + tensor.name, tensor)
                    if first is not tensor:
                        raise StudioError(
                            f"{header.path}: repeats {tensor.name} from {first.path.name}. "
                            "These shards are from different saves: download the model again."
                        )
        check_tensor_count(self.path, len(self.tensors))

    @property
    def name(self) -> str:
        """A name that says nothing of where the model is kept."""
        name = (self.folder or self.path).name
        if isinstance(self.folder, Path):
            place = self.folder.resolve()
            is_cached = place.parent.name == "snapshots"  # by the Hub's client: models--owner--repo
            name = place.parents[1].name.rpartition("--")[2] if is_cached else place.name
        return os.fsencode(name).decode(errors="replace")  # a header must be valid Unicode

    @property
    def headers(self) -> list[Header]:
        return [header for component in self.components for header in component.headers]

    @property
    def stamps(self) -> dict[InputPath, Stamp]:
        return {header.path: header.stamp for header in self.headers}

    @property
    def metadata(self) -> dict[str, str]:
        return self.components[0].metadata

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def is_pipeline(self) -> bool:
        return any(component.prefix for component in self.components)

    def with_headers(self, change: Callable[[Header], Header]) -> "Model":
        parts = [replace(part, headers=list(map(change, part.headers))) for part in self.components]
        return replace(self, components=parts)

    def only(self, wanted: Callable[[StoredTensor], bool]) -> "Model":
        return self.with_headers(lambda h: replace(h, tensors=list(filter(wanted, h.tensors))))

    def side_files(self) -> dict[str, InputPath]:
        """The configuration, tokenizer and licence files, by their path within the folder."""
        if self.folder is None:
            return {}
        patterns = ["*", "additional_chat_templates/*"]
        if _has_manifest(self.folder):
            patterns.append("[!.]*/*")
        found = {
            f"{path.parent.name}/{path.name}" if "/" in pattern else path.name: path
            for pattern in patterns
            for path in self.folder.glob(pattern)
            if path.is_file() and _is_side_file(path)
        }
        return dict(sorted(found.items()))


def _is_side_file(path: InputPath) -> bool:
    if path.name.startswith(".") or ".index." in path.name.lower():
        return False
    return path.suffix.lower() in _SIDE_SUFFIXES or path.stem.upper() in {"LICENSE", "NOTICE"}


def _has_manifest(folder: InputPath) -> bool:
    return any((folder / name).is_file() for name in MANIFESTS)


def _indexed(index: InputPath) -> list[Header]:
    try:
        weight_map = _Index.model_validate(parse_json(read_text(index))).weight_map
    except ValueError as error:
        raise StudioError(
            f"{index}: is not a shard index ({explain_invalid(error)}). "
            "Give a .safetensors file, a model's folder, or its .safetensors.index.json."
        ) from error
    names = sorted(set(weight_map.values()))
    if not names or not all(map(_FILE_NAME.fullmatch, names)):
        raise StudioError(f"{index}: must list shards that lie beside it. Download it again.")
    headers = _shards([index.with_name(name) for name in names])
    if missing := weight_map.keys() - {t.name for header in headers for t in header.tensors}:
        raise StudioError(
            f"{index}: lists {min(missing)}, which no shard holds. Download the model again."
        )
    return headers


def _shards(paths: list[InputPath]) -> list[Header]:
    for path in paths:
        with reading(path):
            if not path.is_file():
                raise StudioError(f"{path}: this shard is missing. Download the rest of the model.")
    return [read_header(path) for path in paths]


def _index_stem(index: InputPath) -> str | None:
    """`model.fp16` for the index of the FP16 variant of `model`."""
    match = _INDEX.fullmatch(index.name)
    return match[1] + (match[2] or "") if match else None


def weight_sets(folder: InputPath) -> dict[str, InputPath]:
    """The sets of safetensors weights in a folder: for each, its index or one of its files."""
    paths = entries_of(folder)
    sets = {SHARD.sub("", p.stem): p for p in paths if is_safetensors(p)}
    return sets | {stem: path for path in paths if (stem := _index_stem(path))}


def _component(prefix: str, stem: str, entry: InputPath) -> WeightSet:
    if entry.suffix.lower() == ".json":
        headers = _indexed(entry)
    elif shard := SHARD.search(entry.name):
        numbers = [f"-{number:05}-of-{shard[2]}" for number in range(1, max(int(shard[2]), 1) + 1)]
        headers = _shards([entry.with_name(SHARD.sub(number, entry.name)) for number in numbers])
    else:
        headers = [read_header(entry)]
    # A variant such as model.fp16 is written under the plain name, which loads by default.
    plain = stem.split(".")[0]
    return WeightSet(prefix, f"{plain if plain in _USUAL_NAMES else stem}.safetensors", headers)


def _folder_component(folder: InputPath, prefix: str) -> WeightSet | None:
    sets = weight_sets(folder)
    if not sets:
        for other in (path for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)):
            read_header(other)  # refuses it, by its format
        return None
    usual = [stem for stem in sets if stem in _USUAL_NAMES]
    if prefix.startswith("text_encoder") and "model" in usual:
        usual = ["model"]  # what transformers loads; some pipelines ship a second copy
    usual = usual or [stem for stem in sets if stem.split(".")[0] in _USUAL_NAMES]
    stems = usual or list(sets)
    if len(stems) > 1:
        raise StudioError(
            f"{folder}: holds several models ({', '.join(sets[stem].name for stem in stems[:4])}). "
            "Name the file or index that you mean."
        )
    return _component(prefix, stems[0], sets[stems[0]])


def _require_whole(folder: InputPath) -> None:
    """Without a list of a repository's files, only one configured model is known to be whole.

    Its shards are numbered. Nothing says which components a pipeline should have."""
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if may_lack_files(folder) and (_has_manifest(folder) or not has_config):
        raise StudioError(
            f"{folder}: the Hub cannot be reached, and the cache may hold only a part of it. "
            "Use it once with a connection, or name the file or component that you mean."
        )


def _folder_components(folder: InputPath) -> list[WeightSet]:
    with reading(folder):
        _require_whole(folder)
        places = {} if (folder / "model_index.json").is_file() else {"": folder}
        if _has_manifest(folder):
            places |= {f"{p.name}/": p for p in entries_of(folder) if p.is_dir()}
        found = [_folder_component(place, prefix) for prefix, place in places.items()]
    if not any(found):
        raise StudioError(f"{folder}: holds no .safetensors weights. Give the folder that does.")
    return [component for component in found if component]


def has_rows(tensor: StoredTensor) -> bool:
    """Scalars and empty, integer or low-bit tensors have none, and are only ever copied."""
    return bool(tensor.dtype in STORAGE and tensor.shape and tensor.size)


def could_be_embedding(model: Model) -> bool:
    """Whether it holds only a few sequences of vectors, none named like a layer's weights."""
    return len(model.tensors) <= MOST_TOKENS and all(
        1 <= len(tensor.shape) <= 3
        and tensor.size
        and tensor.dtype in STORAGE
        and not _LAYER.search(name)
        for name, tensor in model.tensors.items()
    )


def open_model(location: Location, *, gguf: bool = False) -> Model:
    """Read the headers of a model. No tensor is read. GGUF is refused unless it is asked for."""
    path = input_path(location)
    if path.is_dir():
        return Model(path, _folder_components(path), path)
    if path.suffix.lower() == ".json":
        return Model(path, [_component("", _index_stem(path) or "model", path)], path.parent)
    if gguf and path.suffix.lower() == ".gguf":
        from engine.files.gguf import read_gguf  # its package is slow to import

        return Model(path, [WeightSet("", path.name, [read_gguf(path)])], None)
    header = read_pickle(path) if may_be_pickled_embedding(path) else read_header(path)
    model = Model(path, [WeightSet("", path.name, [header])], None)
    if header.content is not None and not could_be_embedding(model):
        raise not_an_embedding(path)
    return model
