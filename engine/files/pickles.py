"""Embeddings saved by PyTorch. Nothing else is unpickled, and these only as weights."""

import io
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from engine.errors import StudioError
from engine.files.header import PICKLE_STARTS, Header, StoredTensor
from engine.files.source import InputPath, Stamp, read_bytes

_SUFFIXES = {".pt", ".pth", ".bin"}
# The most rows of the widest encoders, in FP32. A larger file is a model, and is not loaded.
_MAX_BYTES = 16_384 * 5_120 * 4
_SOLE_KEY = "emb_params"


def may_be_pickled_embedding(path: InputPath) -> bool:
    if path.suffix.lower() not in _SUFFIXES:
        return False
    size = Stamp.of(path).size_bytes
    return size <= _MAX_BYTES and read_bytes(path, min(size, 4)).startswith(PICKLE_STARTS)


def _load(path: InputPath) -> Any:
    import torch

    # The original textual-inversion code saves its vectors in this container.
    allowed = torch.serialization.safe_globals([torch.nn.ParameterDict])
    file = io.BytesIO(read_bytes(path))
    try:
        with warnings.catch_warnings(action="ignore"), allowed:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "Unsupported operand" in str(error):
            raise StudioError(
                f"{path}: is a damaged pickle, or one in a form that cannot be loaded as weights "
                "only. Use a .safetensors version."
            ) from error
        raise StudioError(
            f"{path}: is a pickle that holds more than tensors and plain values, so loading it "
            "could run code. Use a .safetensors version."
        ) from error
    except Exception as error:  # a damaged pickle fails in any way
        raise StudioError(f"{path}: is a damaged PyTorch pickle. Download it again.") from error


def _unwrap(content: Any) -> Mapping[Any, Any]:
    """A1111 keeps the vectors, or SDXL's two sets of them, under `string_to_param` and a `*`."""
    if isinstance(content, Mapping) and "string_to_param" in content:
        content = content["string_to_param"]
        # A ParameterDict's methods need attributes that older versions of PyTorch did not save.
        content = getattr(content, "_parameters", content)
        if isinstance(content, Mapping) and len(content) == 1:
            [content] = content.values()
    return content if isinstance(content, Mapping) else {_SOLE_KEY: content}


def read_pickle(path: InputPath) -> Header:
    """Load a pickle's tensors, and describe them as if they lay one after another in the file."""
    import torch

    dtypes = {
        torch.float16: "F16",
        torch.bfloat16: "BF16",
        torch.float32: "F32",
        torch.float64: "F64",
    }
    stamp = Stamp.of(path)
    # A scalar, such as a step count, is a plain value whether or not it was saved as a tensor.
    found = {
        str(k): v for k, v in _unwrap(_load(path)).items() if isinstance(v, torch.Tensor) and v.ndim
    }
    plain = all(
        t.dtype in dtypes and t.layout == torch.strided and t.is_cpu for t in found.values()
    )
    # Strides let a small file describe a huge tensor.
    if not (
        found and plain and sum(t.numel() * t.element_size() for t in found.values()) <= _MAX_BYTES
    ):
        raise not_an_embedding(path)
    tensors, content = [], bytearray()
    for name, tensor in found.items():
        tensors.append(
            StoredTensor(name, dtypes[tensor.dtype], tuple(tensor.shape), path, len(content))
        )
        content += tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
    return Header(path, stamp, {}, tensors, bytes(content))


def not_an_embedding(path: InputPath) -> StudioError:
    return StudioError(
        f"{path}: is a PyTorch pickle, and of those only embeddings are read. "
        "Use the .safetensors version of the model."
    )
