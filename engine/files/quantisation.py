"""Telling a quantised model from one that has a stray low-bit tensor."""

from engine.errors import StudioError
from engine.files.header import DTYPE_BITS, TensorSpec
from engine.files.model import Model

_MARKERS = (".comfy_quant", ".qweight", ".qzeros", ".weight_packed", ".absmax")
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv", "scales")


def is_low_bit(tensor: TensorSpec) -> bool:
    """Whether a tensor holds numbers of eight bits or fewer. ComfyUI keeps some text as U8."""
    narrow = DTYPE_BITS[tensor.dtype] <= 8 and tensor.dtype != "BOOL"
    return narrow and not tensor.name.endswith("comfy_attention.config")


def find_quantisation(model: Model) -> str | None:
    """Return the evidence that a model is quantised, if there is any."""
    if any("_quantization_metadata" in header.metadata for header in model.headers):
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


def guard_quantisation(model: Model) -> list[str]:
    """Refuse a quantised model. Return a warning if it has one or two low-bit tensors."""
    if evidence := find_quantisation(model):
        raise StudioError(
            f"{model.path}: is quantised ({evidence}), and blending its stored numbers would give "
            "a wrong model. Merge the FP16, BF16 or FP32 version, then quantise the result."
        )
    if low := [name for name, tensor in model.tensors.items() if is_low_bit(tensor)]:
        return [f"{model.name} has low-bit tensors, which are never blended: {', '.join(low)}."]
    return []
