"""Undoing the rotation that ComfyUI gives some int8 weights before it quantises them."""

from functools import cache

import numpy as np

from engine.numerics.arrays import F32, Floats

_H4 = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], F32)
GROUP_SIZES = (4, 16, 64, 256, 1024)


@cache
def _hadamard(size: int) -> Floats:
    """Symmetric and orthogonal, and so its own inverse."""
    return _H4 / 2 if size == 4 else np.kron(_hadamard(size // 4), _H4 / 2).astype(F32)


def rotate(codes: Floats, group: int) -> Floats:
    """Rotate each run of `group` whole numbers. The sums are exact, in whatever order."""
    return (codes.reshape(-1, group) @ _hadamard(group)).ravel()
