"""Random masks that depend only on a key and on each element's place."""

import numba
import numpy as np

from engine.numerics.arrays import BF16, Stored
from engine.numerics.jit import lazy_kernel

LEVELS = 1 << 16  # a probability is a whole number of these
_ONE = 0x3F80  # in BF16


@lazy_kernel(numba.uint32[::1], *[numba.uint32] * 4)
def _fill(pairs: Stored, first_pair: int, offset: int, salt: int, limit: int) -> None:
    """One 32-bit hash decides two neighbours. It is Chris Wellons' public-domain lowbias32."""
    u32 = np.uint32
    for i in range(len(pairs)):
        x = u32(u32(i) + u32(first_pair) + u32(offset))
        x = u32(u32(x ^ (x >> u32(16))) * u32(0x7FEB352D))
        x = u32(x ^ u32(salt))
        x = u32(u32(x ^ (x >> u32(15))) * u32(0x846CA68B))
        x = u32(x ^ (x >> u32(16)))
        low = u32(_ONE) if u32(x & u32(0xFFFF)) < u32(limit) else u32(0)
        high = u32(_ONE << 16) if u32(x >> u32(16)) < u32(limit) else u32(0)
        pairs[i] = low | high


def fill_mask(key: bytes, kept_levels: int, first: int, room: Stored) -> Stored:
    """BF16 ones and zeros for the elements from `first` on. The ones are `kept_levels` in `LEVELS`.

    `room` is a flat BF16 array, two longer than the mask. `key` has eight bytes."""
    offset, salt = np.frombuffer(key, np.uint32)
    pairs = room[: len(room) // 2 * 2].view(np.uint32)
    _fill(pairs, (first // 2) % 2**32, offset, salt, kept_levels)
    return room.view(BF16)[first % 2 :][: len(room) - 2]
