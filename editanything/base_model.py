"""LTX-2.3 in a diffusers folder, from its headers and configurations."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from editanything.placement import Footprint
from engine.errors import StudioError, explain_invalid
from engine.files.header import StoredTensor
from engine.files.model import Model, open_model
from engine.files.quantisation import find_quantisation
from engine.files.source import InputPath, Location
from engine.files.texts import parse_json, read_text

_PARTS = ("transformer", "vae", "text_encoder", "connectors")
FOLDERS_USED = (*_PARTS, "tokenizer", "scheduler")
# One of each is needed. Without a vocabulary, transformers makes an empty one and says nothing.
_TOKENIZER_FILES = (("tokenizer_config.json",), ("tokenizer.json", "tokenizer.model"))
_AUDIO = re.compile(r"audio|^av_cross_attn|a2v")
# What sets LTX-2.3 apart from 2.0 and 2.5, with what diffusers assumes where it is absent.
_VERSION = {
    "cross_attn_mod": (True, False),
    "perturbed_attn": (True, False),
    "use_prompt_embeddings": (False, True),
    "use_prompt_adaln_single": (True, True),
    "use_keyframes_abs_pos_embedding": (False, False),
}
_REMEDY = "Give LTX-2.3 as a diffusers folder, such as diffusers/LTX-2.3-Distilled-Diffusers."


def is_audio(name: str) -> bool:
    return _AUDIO.search(name) is not None


def _read_config(path: InputPath) -> dict[str, Any]:
    try:
        return TypeAdapter(dict[str, Any]).validate_python(parse_json(read_text(path)))
    except ValueError as error:
        raise StudioError(f"{path}: {explain_invalid(error)}. Download it again.") from error


@dataclass(frozen=True)
class BaseModelFiles:
    """`weights` are the transformer's video half, by their names within it."""

    model: Model
    config: dict[str, Any]
    weights: dict[str, StoredTensor]

    @property
    def folder(self) -> Path:
        """For the libraries that load it. An edit that runs has downloaded it."""
        assert isinstance(self.model.path, Path)
        return self.model.path

    @property
    def width(self) -> int:
        return self.weights["proj_in.weight"].shape[0]

    @property
    def channels(self) -> int:
        return self.weights["proj_in.weight"].shape[1]

    @property
    def blocks(self) -> int:
        return sum(name.endswith(".attn1.to_q.weight") for name in self.weights)

    @property
    def is_distilled(self) -> bool:
        """Only the dev model's scheduler shifts with the length."""
        if "distil" in self.model.name.lower():
            return True
        scheduler = _read_config(self.model.path / "scheduler/scheduler_config.json")
        return not scheduler.get("use_dynamic_shifting")

    def dtype_on(self, device: str) -> str:
        """A processor is quicker in FP32, where that is what the model has."""
        stored = self.weights["transformer_blocks.0.attn1.to_q.weight"].dtype
        return "F32" if device == "cpu" and stored == "F32" else "BF16"

    def footprint(self, device: str, module_parameters: int) -> Footprint:
        def count(tensors: dict[str, StoredTensor], prefix: str) -> int:
            return sum(tensor.size for name, tensor in tensors.items() if name.startswith(prefix))

        everything, blocks = self.model.tensors, count(self.weights, "transformer_blocks.")
        text = "text_encoder/", "connectors/"
        outermost = everything.get("vae/decoder.conv_out.conv.weight")
        return Footprint(
            blocks=self.blocks,
            block=blocks // self.blocks,
            rest=count(self.weights, "") - blocks + count(everything, "vae/") + module_parameters,
            text_encoder=count(everything, "text_encoder/"),
            connectors=count(everything, "connectors/"),
            text_layer=max(t.size for name, t in everything.items() if name.startswith(text)),
            width=self.width,
            # That stage works on patches of 4 x 4 pixels, and ends in 48 values for each.
            vae_width=max(outermost.shape[1] if outermost else 0, 48) // 16,
            value_bytes=4 if self.dtype_on(device) == "F32" else 2,
        )


def open_base_model(location: Location) -> BaseModelFiles:
    model = open_model(location)
    path = model.path
    present = {component.prefix.rstrip("/") for component in model.components}
    if missing := [part for part in _PARTS if part not in present]:
        raise StudioError(f"{path}: has no {missing[0]} folder with weights. {_REMEDY}")
    for names in _TOKENIZER_FILES:
        if not any((path / "tokenizer" / name).is_file() for name in names):
            raise StudioError(f"{path}: has no tokenizer/{names[0]}. {_REMEDY}")
    config = {part: _read_config(path / part / "config.json") for part in _PARTS}["transformer"]
    weights = {
        name: tensor
        for key, tensor in model.tensors.items()
        if (name := key.removeprefix("transformer/")) != key and not is_audio(name)
    }
    if config.get("_class_name") != "LTX2VideoTransformer3DModel" or not (
        {"proj_in.weight", "transformer_blocks.0.attn1.to_q.weight"} <= weights.keys()
    ):
        raise StudioError(f"{path}: its transformer is not LTX-2's. {_REMEDY}")
    for flag, (wanted, assumed) in _VERSION.items():
        if config.get(flag, assumed) != wanted:
            raise StudioError(f"{path}: is another version of LTX-2 (see {flag}). {_REMEDY}")
    if evidence := find_quantisation(model):
        raise StudioError(
            f"{path}: is quantised ({evidence}), and the LoRA would round away in it. "
            "Give the BF16 model; --storage fp8 saves the same memory."
        )
    return BaseModelFiles(model, config, weights)
