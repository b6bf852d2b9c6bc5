"""The memory that an edit may use here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import psutil

from engine.errors import StudioError


@dataclass(frozen=True)
class Machine:
    """Free memory, counting what this process holds: a loaded model is reused or let go."""

    device: Literal["cpu", "cuda"]
    name: str
    host_bytes: int
    card_bytes: int = 0


_ASSUMED: ContextVar[Machine | None] = ContextVar("assumed", default=None)


@contextmanager
def assuming_room() -> Iterator[None]:
    """Plan for a machine that holds anything, where the edit will run on another."""
    earlier = _ASSUMED.set(Machine("cuda", "a GPU", 1 << 50, 1 << 50))
    try:
        yield
    finally:
        _ASSUMED.reset(earlier)


def probe(device: str) -> Machine:
    if assumed := _ASSUMED.get():
        return assumed
    import torch

    own = psutil.Process().memory_info()
    # On Linux, the pages of mapped files count as available already.
    host = psutil.virtual_memory().available + own.rss - getattr(own, "shared", 0)
    if device != "cpu" and torch.cuda.is_available():
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return Machine("cuda", torch.cuda.get_device_name(), host, free)
    if device == "cuda":
        raise StudioError("This installation of torch finds no CUDA device. Use --device cpu.")
    return Machine("cpu", "the CPU", host)
