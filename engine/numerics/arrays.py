"""Array types, and how the float formats of a file are held in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Stored = NDArray[Any]  # of a dtype in STORAGE

# NumPy has no BF16 and Numba no FP16, so both travel as their bits, told apart by the sign.
BF16, F16, F32, F64 = (np.dtype(code) for code in ("u2", "i2", "f4", "f8"))
STORAGE: dict[str, np.dtype[Any]] = {"BF16": BF16, "F16": F16, "F32": F32, "F64": F64}
# The bits of the mantissa, and the exponent's bias.
FP8_FORMATS = {"F8_E4M3": (3, 7), "F8_E5M2": (2, 15), "F8_E4M3FNUZ": (3, 8), "F8_E5M2FNUZ": (2, 16)}


def decode(stored: Stored) -> Floats:
    """Read stored values as float32, for work outside the hot loop."""
    if stored.dtype == BF16:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        values = stored.view(np.float16) if stored.dtype == F16 else stored
        return values.astype(np.float32, copy=False)
