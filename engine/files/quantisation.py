"""Telling a quantised model from one that has a stray low-bit tensor, and undoing FP8 and int8."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, ValidationError

from engine.errors import StudioError
from engine.files.header import DTYPE_BITS, Header, ScaledTensor, StoredTensor, TensorSpec
from engine.files.model import Model
from engine.files.reader import Reader
from engine.numerics.arrays import FP8_FORMATS, STORAGE
from engine.numerics.int8 import GROUP_SIZES
from engine.units import format_shape

_MARKERS = (".comfy_quant", ".qweight", ".qzeros", ".weight_packed", ".absmax")
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv", "scales")
_FP8_SCALES = _SCALES[:3]
_FP8_NOTES = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant")
_OTHER_SCHEMES = ("weight_scale_2", "pre_quant_scale", "weight_zero_point")
_HEADER_KEY = "_quantization_metadata"
_MOST_MARKER_BYTES = 4096


class _Rotation(BaseModel):
    convrot: bool | None = None
    convrot_groupsize: int | None = None


class _Marker(_Rotation):
    """What ComfyUI stores of a quantised layer. Its options may also be under `params`."""

    format: str
    params: _Rotation = _Rotation()

    @property
    def rotation(self) -> int:
        if not (self.convrot or self.params.convrot):
            return 0
        return self.convrot_groupsize or self.params.convrot_groupsize or 256


class _Markers(BaseModel):
    layers: dict[str, _Marker]


def is_low_bit(tensor: TensorSpec) -> bool:
    """Whether a tensor holds numbers of eight bits or fewer. ComfyUI keeps some text as U8."""
    narrow = DTYPE_BITS[tensor.dtype] <= 8 and tensor.dtype != "BOOL"
    return narrow and not tensor.name.endswith("comfy_attention.config")


def find_quantisation(model: Model) -> str | None:
    """Return the evidence that a model is quantised, if there is any."""
    if any(_HEADER_KEY in header.metadata for header in model.headers):
        return "its header has _quantization_metadata"
    for name, tensor in model.tensors.items():
        if name.endswith(_MARKERS) or name.rpartition(".")[2] == "scaled_fp8":
            return f"it holds {name}"
        if name.endswith("weight") and (is_low_bit(tensor) or tensor.dtype in {"U32", "I32"}):
            layer = name.removesuffix("weight")
            if any(layer + scale in model.tensors for scale in _SCALES):
                return f"{name} is {tensor.dtype} with a scale"
    low = [tensor for tensor in model.tensors.values() if is_low_bit(tensor)]
    if len(low) >= 3:
        return f"{len(low):,} tensors are {' or '.join(sorted({t.dtype for t in low}))}"
    return None


def guard_quantisation(
    model: Model, remedy: str = "Use the FP16, BF16 or FP32 version"
) -> list[str]:
    """Refuse a quantised model. Return a warning if it has one or two low-bit tensors."""
    if evidence := find_quantisation(model):
        raise StudioError(
            f"{model.path}: is quantised ({evidence}), and blending its stored numbers would give "
            f"a wrong model. {remedy}."
        )
    if low := [name for name, tensor in model.tensors.items() if is_low_bit(tensor)]:
        return [f"{model.name} has low-bit tensors, which are never blended: {', '.join(low)}."]
    return []


def _refusal(tensor: StoredTensor, cause: str) -> StudioError:
    return StudioError(
        f"{tensor.path}: cannot be dequantised: {tensor.name} {cause}. --dequantize takes FP8 "
        "and ComfyUI's int8 with a scale for each tensor or row, plain FP8, and GGUF. Use the "
        "FP16 or BF16 version."
    )


def _scales(model: Model) -> dict[StoredTensor, StoredTensor]:
    """By the weight that each belongs to."""
    found = {}
    for name, scale in model.tensors.items():
        if (last := name.rpartition(".")[2]) in _OTHER_SCHEMES:
            raise _refusal(scale, "belongs to another scheme")
        if last not in _FP8_SCALES:
            continue
        if (weight := model.tensors.get(name.removesuffix(last) + "weight")) is None:
            raise _refusal(scale, "has no weight beside it")
        if weight.dtype not in {*FP8_FORMATS, *STORAGE, "I8"}:
            raise _refusal(weight, f"is {weight.dtype}")
        by_row = scale.shape[:1] == weight.shape[:1] == (scale.size,)
        if scale.dtype not in STORAGE or not (scale.size == 1 or by_row) or weight in found:
            raise _refusal(scale, f"is {scale.dtype} of shape {format_shape(scale.shape)}")
        found[weight] = scale
    return found


def _markers(model: Model, weights: list[StoredTensor]) -> dict[StoredTensor, _Marker]:
    """The marker of each weight that has one. Those in the header override those in tensors."""
    by_name = {(tensor.path, tensor.name): tensor for tensor in model.tensors.values()}
    stored = {
        weight: by_name.get((weight.path, weight.name.removesuffix("weight") + "comfy_quant"))
        for weight in weights
    }
    small = {w: t for w, t in stored.items() if t and 0 < t.size_bytes <= _MOST_MARKER_BYTES}
    markers, text = {}, model.metadata.get(_HEADER_KEY)
    with closing(Reader({})) as reader:
        reader.expect(place for tensor in small.values() for place in tensor.ranges())
        for weight, tensor in small.items():
            content = np.empty(tensor.size_bytes, np.uint8)
            reader.read(tensor.path, tensor.offset, content)
            markers[weight] = _Marker.model_validate_json(content.tobytes())
    layers = _Markers.model_validate_json(text).layers if text else {}
    for weight in weights:
        layer = weight.name.removesuffix(".weight")
        # In a lone diffusion model, the header may leave the prefix off.
        if marker := layers.get(layer) or layers.get(layer.removeprefix("model.diffusion_model.")):
            markers[weight] = marker
    return markers


def _rotations(model: Model, weights: list[StoredTensor]) -> dict[StoredTensor, int]:
    """The size of each int8 weight's rotation, or 0. Only its marker tells it from other kinds."""
    try:
        markers = _markers(model, weights) if weights else {}
    except ValidationError as error:
        raise _refusal(weights[0], "is I8, and the file's markers are damaged") from error
    for weight in weights:
        marker = markers.get(weight)
        if marker is None:
            raise _refusal(weight, "is I8, and no marker of ComfyUI's says of which kind")
        if marker.format != "int8_tensorwise":
            raise _refusal(weight, f"is in the format {marker.format}")
        size = marker.rotation
        if size and (size not in GROUP_SIZES or (1, *weight.shape)[-1] % size):
            raise _refusal(weight, f"is rotated in groups of {size}")
    return {weight: marker.rotation for weight, marker in markers.items()}


def dequantized(model: Model) -> Model:
    """The model with quantised tensors at their true values, and without scales or markers."""
    scales, tensors = _scales(model), model.tensors.values()
    rotations = _rotations(model, [weight for weight in scales if weight.dtype == "I8"])
    dropped = {*scales.values(), *(t for t in tensors if t.name.rpartition(".")[2] in _FP8_NOTES)}
    halves = Counter(tensor.dtype for tensor in tensors if tensor.dtype in {"BF16", "F16"})
    usual = max(halves, key=halves.__getitem__, default="BF16")

    def undone(t: StoredTensor) -> StoredTensor:
        if t.dtype not in FP8_FORMATS and t not in scales:
            return t
        dtype = t.dtype if t.dtype in STORAGE else usual
        return ScaledTensor(
            t.name, dtype, t.shape, t.path, t.offset, t, scales.get(t), rotations.get(t, 0)
        )

    def of(header: Header) -> Header:
        metadata = {key: text for key, text in header.metadata.items() if key != _HEADER_KEY}
        kept = [undone(tensor) for tensor in header.tensors if tensor not in dropped]
        return replace(header, metadata=metadata, tensors=kept)

    result = model.with_headers(of)
    low = [tensor for tensor in result.tensors.values() if is_low_bit(tensor)]
    if low and (find_quantisation(result) or any(t.name.endswith("weight") for t in low)):
        raise _refusal(low[0], f"is {low[0].dtype}")
    return result
