"""The places outside its tensors where a LoRA's strength is kept."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from engine.errors import StudioError, explain_invalid, reading
from engine.expressions import ExpressionError
from engine.families.roots import Root, parse_root
from engine.files.model import Model, open_model
from engine.files.names import is_safetensors
from engine.files.source import InputPath, entries_of, may_lack_files
from engine.files.texts import parse_json, read_text
from engine.lora.keys import split_key
from engine.lora.peft_config import Alpha, PeftConfig
from engine.recipes import RECORD_KEY

CONFIG_NAME = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
HEADER_KEY = "lora_adapter_metadata"

_PEFT_STEM = "adapter_model"
_COPY = re.compile(rf"{_PEFT_STEM}(\s*\(\d+\)|[ _-]\d+|[ -]+copy.*)", re.IGNORECASE)
_HEADER_ALPHAS = ("lora_alpha", "network_alpha", "alpha")
_SECTIONS = {
    "model": ("transformer", "unet", ""),
    "te1": ("text_encoder",),
    "te2": ("text_encoder_2",),
    "te3": ("text_encoder_3",),
}
_TABLE = TypeAdapter(dict[str, Any])


def _section_for(root: Root, sections: Mapping[str, PeftConfig]) -> PeftConfig | None:
    return next((sections[name] for name in _SECTIONS[root.component] if name in sections), None)


@dataclass(frozen=True)
class FileScales:
    """What scales the layers that have no alpha of their own."""

    path: InputPath
    config_path: InputPath | None
    sections: dict[str, PeftConfig]  # by the name of a pipeline's component; "" is the model
    alpha: float | None
    doubt: str | None = None  # why the scale cannot be known

    def require_known(self) -> None:
        """Refuse a file whose layers can be listed, but not applied."""
        if self.doubt:
            raise StudioError(
                f"{self.path}: its strength cannot be known: {self.doubt}. Give a folder that "
                f"holds only this file and its own {CONFIG_NAME} (in the app, upload the two "
                'together). If it has none, write one: {"lora_alpha": N}, with the rank for N, '
                "is the scale 1 that ComfyUI applies."
            )

    @property
    def stated_rank(self) -> int | None:
        """PEFT divides alpha by this even for a LoKr layer that has no rank of its own."""
        rank = self.sections[""].r if "" in self.sections else None
        return rank if rank and rank > 0 else None

    def scale(self, root: Root, rank: int) -> float:
        config = _section_for(root, self.sections)
        if config is None:
            return 1.0 if self.alpha is None else self.alpha / rank
        with _interpreting(self.config_path or self.path):
            return config.scale(root.name, rank)


@contextmanager
def _interpreting(path: InputPath) -> Iterator[None]:
    try:
        yield
    except (ValueError, ExpressionError) as error:
        cause = explain_invalid(error) if isinstance(error, ValueError) else f"a pattern {error}"
        raise StudioError(
            f"{path}: the LoRA's strength cannot be read from it ({cause}). "
            "Download or save it again."
        ) from error


def _unscaled_layers(model: Model) -> dict[Root, int | None]:
    """The layers that need a scale and have no tensor that gives it, with their ranks.

    LoHa and LoKr layers have None: their factors need not have the rank that is stated.
    """
    ranks: dict[str, int | None] = {}
    scaled = set()
    for name, tensor in model.tensors.items():
        root, role = split_key(name) or ("", "")
        if role in {"alpha", "scale"}:
            scaled.add(root)
        elif role == "down" and tensor.shape:
            ranks[root] = tensor.shape[0]
        elif role in {"LoHa", "LoKr"}:
            ranks[root] = None
    return {parse_root(root): rank for root, rank in ranks.items() if root not in scaled}


def _misfit(model: Model, sections: Mapping[str, PeftConfig]) -> str | None:
    """The first contradiction between a file and the configurations of its components."""
    for root, rank in _unscaled_layers(model).items():
        config = _section_for(root, sections)
        if config and (misfit := config.misfit(root.name, rank)):
            return misfit
    return None


def _has_peft_names(model: Model) -> bool:
    return all(name.startswith("base_model.") for name in model.tensors)


def _names_through_links(path: InputPath) -> list[InputPath]:
    """A file's path and that of each link on the way to it. In the Hub's cache the last is bare."""
    paths = [path]
    with reading(path):
        while isinstance(path, Path) and path.is_symlink():
            path = path.parent / path.readlink()
            paths.append(path)
    return paths


def _config_beside(weights: InputPath) -> InputPath:
    """Browsers number a second download, and `adapter_model (1)` is not the first one's."""
    copy = _COPY.fullmatch(weights.stem)
    return weights.with_name(f"adapter_config{copy[1]}.json" if copy else CONFIG_NAME)


def _other_owner(weights: InputPath, config: PeftConfig) -> InputPath | None:
    """Another file in the same folder that the configuration may have come with."""
    for path in entries_of(weights.parent, "*"):
        if path.name == weights.name:
            continue
        if path.stem == _PEFT_STEM:
            return path
        if is_safetensors(path):
            with suppress(StudioError):  # what cannot be opened is no LoRA
                other = open_model(path)
                is_peft = _has_peft_names(other) and RECORD_KEY not in other.metadata
                if is_peft and not _misfit(other, {"": config}):
                    return path
    return None


def _find_config(model: Model) -> tuple[InputPath, PeftConfig] | str | None:
    """The file's own configuration, or why its lack leaves the strength unknown, or neither.

    PEFT's file name claims the configuration beside it. A renamed file with PEFT's tensor names
    takes one that fits it and no neighbour. Without any, it is what some trainers write, and
    every loader applies at scale 1.
    """
    peft_names, doubt = _has_peft_names(model), None
    places = _names_through_links(model.headers[0].path)
    as_saved = [path for path in places if path.name.startswith(_PEFT_STEM)]
    if RECORD_KEY in model.metadata:
        # A merge has its scale folded in, so only the configuration written with it applies.
        places = [path for path in places if peft_names and path.name == PEFT_WEIGHTS]
    elif as_saved and peft_names:
        doubt = f"PEFT keeps it in {_config_beside(as_saved[0]).name}, which is not beside it"
    elif peft_names and may_lack_files(model.path):
        doubt = f"the cache may lack its {CONFIG_NAME}, and the Hub cannot be reached"
    for weights in sorted(places, key=lambda path: path not in as_saved):
        path = weights.with_name(CONFIG_NAME) if model.folder else _config_beside(weights)
        claims = bool(model.folder) or weights.stem == _PEFT_STEM or path.name != CONFIG_NAME
        if not ((claims or peft_names or weights in as_saved) and path.is_file()):
            continue
        with _interpreting(path):
            config = PeftConfig.model_validate(parse_json(read_text(path)))
            misfit = _misfit(model, {"": config})
            rival = None if claims or misfit else _other_owner(weights, config)
        if not (misfit or rival):
            return path, config
        matters = doubt or not config.is_neutral
        if matters and rival:
            doubt = f"the {path.name} beside it may belong to {rival.name}"
        elif matters and (claims or doubt):
            doubt = f"the {path.name} beside it {misfit}"
    return doubt


def _header_sections(text: str) -> dict[str, PeftConfig]:
    tables: dict[str, dict[str, Any]] = {}
    for key, value in _TABLE.validate_python(parse_json(text)).items():
        section, _, field = key.rpartition(".")
        tables.setdefault(section, {})[field] = value
    return {section: PeftConfig.model_validate(table) for section, table in tables.items()}


def read_scales(model: Model) -> FileScales:
    """Find what scales a LoRA's layers. Only a configuration that fits the file is used."""
    stated = (model.metadata.get(key, "None") for key in _HEADER_ALPHAS)
    text = next((text for text in stated if text not in {"", "None"}), None)
    with _interpreting(model.path):
        alpha = None if text is None else TypeAdapter(Alpha).validate_python(text)
    found = _find_config(model)
    if isinstance(found, tuple):
        return FileScales(model.path, found[0], {"": found[1]}, alpha)
    with _interpreting(model.path):
        sections = _header_sections(model.metadata.get(HEADER_KEY, "{}"))
        misfit = _misfit(model, sections) if sections else None
    doubt = found
    if misfit:
        # Whatever changed the file kept its header. That is harmless if it never scaled anything.
        if not all(config.is_neutral for config in sections.values()):
            doubt = f"the {HEADER_KEY} in its header {misfit}"
        sections = {}
    elif doubt and (sections or alpha is not None or not _unscaled_layers(model)):
        doubt = None
    return FileScales(model.path, None, sections, alpha, doubt)
