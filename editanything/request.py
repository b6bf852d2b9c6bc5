"""What a user asks of an edit."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Literal, Self

from pydantic import Field

from editanything.base_model import FOLDERS_USED
from editanything.keys import EXTRAS, parse_file_name
from editanything.knobs import Knobs
from editanything.machine import probe
from editanything.placement import LTX_2_3, require_room
from engine.files.hub import HubClient
from engine.files.names import SAFETENSORS_SUFFIXES
from engine.files.references import Reference
from engine.files.source import Location, resolve
from engine.tasks import Request

MAX_FRAMES = 2001
ResizeMode = Literal["pad_to_fit", "center_crop", "stretch"]

_DISTILLED = Reference("hf://diffusers/LTX-2.3-Distilled-Diffusers")
_DEV = Reference("hf://diffusers/LTX-2.3-Diffusers")
_LORAS = "hf://Alissonerdx/EditAnything"
_WITH_REFERENCE = f"edit_anything_reference_v0.1_r128_{'-'.join(EXTRAS)}.standard.safetensors"
_WITHOUT_REFERENCE = "edit_anything_v1.1_r256.safetensors"
_MODULE_HALVES = ("module", "editanything_module")


class _Edit(Request):
    guide: Location = Field(description="The video to edit.")
    prompt: str = Field(
        pattern=r"\S", max_length=4000, description="One instruction, in English: add, replace, ..."
    )
    output: str = Field(min_length=1, description="The MP4 file to write.")
    reference: Location | None = Field(
        None, description="A picture of what to add: one clean subject, seen from the front."
    )
    resize_mode: ResizeMode = Field(
        "pad_to_fit", description="How the reference is brought to the video's shape."
    )
    model: Location | None = Field(
        None,
        description="LTX-2.3 for diffusers, as a repository or folder. By default the real one.",
    )
    lora: Location | None = Field(
        None, description="A standard half, an unsplit or a plain LoRA. By default the author's."
    )
    module: Location | None = Field(
        None, description="The module half. By default the one beside the standard half."
    )
    width: int | None = Field(
        None,
        ge=32,
        le=4096,
        description="In steps of 32. By default the guide's, capped near 720p.",
    )
    height: int | None = Field(None, ge=32, le=4096, description="Likewise.")
    frames: int | None = Field(
        None, ge=1, le=MAX_FRAMES, description="8k + 1. By default the guide's, up to 241."
    )
    seed: int = Field(0, ge=0, lt=2**53, description="The same seed gives the same frames.")
    sampling: Literal["auto", "distilled", "dev"] = Field(
        "auto", description="The schedule and guidance; auto follows the model."
    )
    steps: int | None = Field(None, ge=1, le=200, description="8 distilled, 30 dev.")
    guidance_scale: float | None = Field(
        None, ge=1, le=30, description="Raise it if the edit is weak. 1 distilled, 3 dev."
    )
    stg_scale: float | None = Field(
        None, ge=0, le=10, description="Spatio-temporal guidance. 0 distilled, 1 dev."
    )
    guidance_rescale: float | None = Field(
        None, ge=0, le=1, description="Tames the contrast that guidance adds. 0 distilled, 0.7 dev."
    )
    negative_prompt: str = Field(
        "", max_length=4000, description="What to avoid, where the guidance scale is above 1."
    )
    tile_frames: int | None = Field(
        None, ge=16, description="Frames made at a time. By default as many as fit."
    )
    tile_overlap: int = Field(24, ge=0, description="Frames that neighbouring tiles share.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto prefers CUDA.")
    storage: Literal["auto", "full", "fp8"] = Field(
        "auto", description="fp8 halves the weights' memory and rounds them; auto goes by memory."
    )
    offload: Literal["auto", "all", "none"] = Field(
        "auto", description="Which blocks wait in main memory; auto is those that do not fit."
    )
    force: bool = Field(False, description="Allow ref_attn in blocks that were never trained.")
    overwrite: bool = Field(False, description="Replace an existing output. Inputs never are.")


class EditRequest(Knobs, _Edit):
    """Edit a video with EditAnything on LTX-2.3."""

    fixed_when_shared = MappingProxyType({"model": None})

    @property
    def wants_gpu(self) -> bool:
        return True

    @property
    def parts_used(self) -> Mapping[Location, Collection[str]]:
        return {self.model: FOLDERS_USED} if self.model else {}

    def completed(self, hub: HubClient | None = None) -> Self:
        model = self.model or (_DEV if self.sampling == "dev" else _DISTILLED)
        if isinstance(model, Path) and _names_repository(model):
            model = Reference(f"hf://{model.as_posix()}")
        if model in {_DISTILLED, _DEV}:
            require_room(model.name, LTX_2_3, probe(self.device))
        usual = _WITH_REFERENCE if self.reference else _WITHOUT_REFERENCE
        lora = self.lora or Reference(f"{_LORAS}/{usual}")
        module = self.module or (_module_beside(lora, hub) if self.reference else None)
        return self.model_copy(update={"model": model, "lora": lora, "module": module})


def _names_repository(path: Path) -> bool:
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.@%-]*", path.as_posix())) and not path.parent.exists()
    )


def _module_beside(lora: Location, hub: HubClient | None) -> Location | None:
    if parse_file_name(lora.name)[2] != "standard":
        return None
    stem = lora.name[: lora.name.lower().rindex(".standard")]
    names = [f"{stem}.{half}{end}" for half in _MODULE_HALVES for end in SAFETENSORS_SUFFIXES]
    path = resolve(lora, hub) if hub else lora
    if isinstance(path, Reference):  # without the Hub, the usual name is assumed
        return Reference(path.removesuffix(path.name) + names[0])
    return next((path.with_name(name) for name in names if path.with_name(name).is_file()), None)
