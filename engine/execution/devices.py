"""The devices that a plan can run on. Their libraries are imported only when it does."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.errors import StudioError
from engine.numerics.arrays import Floats
from engine.numerics.formulas import Backend


@dataclass(frozen=True)
class Processor:
    """A back end, and what the executor must know of its device."""

    backend: Backend
    gram: Callable[[Floats], Floats]  # the dot product of every row with every row
    tile_bytes: int
    max_threads: int
    out_of_memory: tuple[type[Exception], ...] = ()
    empty_cache: Callable[[], None] = lambda: None

    def release_memory(self) -> None:
        gc.collect()
        self.empty_cache()


def collect_rarely() -> None:
    """For a process that runs jobs. A plan is a few objects for each tensor, which all stay alive,
    and at the usual thresholds looking through them again and again takes half of its time."""
    gc.set_threshold(200_000, 30, 30)


def _cpu_rows(*arguments: Any) -> Any:
    from engine.numerics.cpu import CpuRows  # a plan that only copies never loads Numba

    return CpuRows(*arguments)


def cpu_processor() -> Processor:
    # Tiles of this size stay in the processor's cache between reading, measuring and mixing.
    # With eight inputs, sixteen threads hold 150 MB of them.
    return Processor(_cpu_rows, lambda rows: rows @ rows.T, tile_bytes=2 << 20, max_threads=16)


def torch_processor(device: str) -> Processor:
    import torch

    from engine.numerics.accelerated import TorchRows, gram

    backend = partial(TorchRows.upload, device=device)
    return Processor(
        backend,
        partial(gram, device=device),
        8 << 20,
        4,
        (torch.OutOfMemoryError,),
        torch.cuda.empty_cache,
    )


def open_processor(device: str) -> Processor:
    if device == "cpu":
        return cpu_processor()
    import torch

    if not torch.cuda.is_available():
        raise StudioError("This installation of torch finds no CUDA device. Use --device cpu.")
    return torch_processor(device)
