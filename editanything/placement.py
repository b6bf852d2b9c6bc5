"""Fitting an edit into memory: how weights are stored, where they wait, and how long a tile is.

The estimates are arithmetic on the shapes, with a margin.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from editanything.machine import Machine
from engine.errors import StudioError
from engine.units import format_bytes

Storage = Literal["full", "fp8"]

_RESERVE_BYTES = 1_000_000_000  # for the libraries' own work space
_COPIES_OF_TOKENS = 24  # alive at once within a block, counting the rotation in FP32
_COPIES_OF_PIXELS = 8  # alive at once in the VAE's outermost stage
_COPIES_OF_TEXT_LAYER = 2  # itself, and as much again for the hidden states
_SHORTEST_TILE = 10  # in latent frames
_SHORTEST_VAE_TILE = 6


@dataclass(frozen=True)
class Footprint:
    """A model's parameters. `rest` is all else that stays on the device: VAE, embedders, module."""

    blocks: int
    block: int
    rest: int
    text_encoder: int
    connectors: int
    text_layer: int  # the largest tensor of those two
    width: int
    vae_width: int  # values for each pixel in the VAE's outermost stage
    value_bytes: int = 2


LTX_2_3 = Footprint(48, 269_000_000, 1_200_000_000, 12_200_000_000, 3_200_000_000, 10**9, 4096, 8)


@dataclass(frozen=True)
class Workload:
    """`frames` are latent frames, and `batch` is 2 with a negative prompt's pass."""

    frames: int
    pixels: int
    batch: int = 1
    longest_tile: int = 1 << 30

    def tokens(self, frames: int) -> int:
        return self.batch * (2 * frames + 1) * self.pixels // 1024


class Placement(BaseModel):
    """Tiles are in latent frames. With `keeps_text`, the text encoder stays in main memory."""

    storage: Storage
    offloaded_blocks: int
    tile: int
    vae_tile: int
    keeps_text: bool


def _choices(model: Footprint, storage: str, offload: str) -> Iterator[tuple[Storage, int]]:
    """From the best on. Rounding to FP8 is avoided while streaming a quarter of the blocks does."""
    counts = {"all": [model.blocks], "none": [0]}.get(offload, range(model.blocks + 1))
    for kind, most in (("full", model.blocks // 4), ("fp8", model.blocks)):
        if storage in {"auto", kind}:
            limit = most if storage == offload == "auto" else model.blocks
            yield from ((kind, count) for count in counts if count <= limit)  # type: ignore[misc]


def _try(
    model: Footprint, machine: Machine, work: Workload, tile: int, storage: Storage, offloaded: int
) -> Placement | None:
    size = model.value_bytes
    block = model.block * (1 if storage == "fp8" else size)
    # A block that is fetched or widened is there twice while it runs.
    weights = model.rest * size + block * (model.blocks - offloaded) + 2 * model.block * size
    tokens = work.tokens(tile) * model.width * size * _COPIES_OF_TOKENS
    latent_frame = 8 * work.pixels * model.vae_width * size * _COPIES_OF_PIXELS
    host = machine.host_bytes - _RESERVE_BYTES - block * offloaded - work.frames * 24 * work.pixels
    if machine.device == "cuda":
        room = machine.card_bytes - _RESERVE_BYTES - weights
        # A later prompt is read beside the loaded model, while no block is being fetched.
        if room + 2 * model.block * size < _COPIES_OF_TEXT_LAYER * model.text_layer * size:
            return None
    else:
        room = host = host - weights
    vae_tile = min(room // latent_frame, work.frames)
    text = size * max(model.text_encoder, model.connectors)
    if room < tokens or vae_tile < min(_SHORTEST_VAE_TILE, work.frames) or host < text:
        return None
    busy = max(tokens, vae_tile * latent_frame) if machine.device == "cpu" else 0
    return Placement(
        storage=storage,
        offloaded_blocks=offloaded,
        tile=tile,
        vae_tile=vae_tile,
        keeps_text=host - busy > size * (model.text_encoder + model.connectors),
    )


def place(
    name: str,
    model: Footprint,
    machine: Machine,
    work: Workload,
    *,
    tile: int | None = None,
    storage: str = "auto",
    offload: str = "auto",
) -> Placement:
    """Choose the longest tile that fits at all, since tiles do not see each other."""
    longest = min(work.frames, tile or work.longest_tile)
    for frames in range(longest, (longest if tile else min(longest, _SHORTEST_TILE)) - 1, -1):
        for choice in _choices(model, storage, offload):
            if placement := _try(model, machine, work, frames, *choice):
                return placement
    require_room(name, model, machine)
    raise StudioError(
        f"{name}: this edit does not fit in memory ({_has(machine)}). Lower --width and --height, "
        "or leave --storage, --offload and --tile-frames to their defaults."
    )


def _has(machine: Machine) -> str:
    host = f"{format_bytes(machine.host_bytes)} of main memory free"
    if machine.device == "cpu":
        return f"no GPU in use, and {host}"
    return f"{format_bytes(machine.card_bytes)} free on {machine.name}, and {host}"


def require_room(name: str, model: Footprint, machine: Machine) -> None:
    """Refuse a machine that cannot hold the model even for the smallest edit."""
    choices = _choices(model, "fp8", "auto")
    if any(_try(model, machine, Workload(1, 1024), 1, *choice) for choice in choices):
        return
    blocks, size = model.blocks * model.block, model.value_bytes
    text = 2 * _RESERVE_BYTES + size * max(model.text_encoder, model.connectors)
    card = 2 * _RESERVE_BYTES + size * (model.rest + 2 * model.block) + 4 * model.width * 300_000
    raise StudioError(
        f"{name}: needs a CUDA card with about {format_bytes(card + blocks)} and "
        f"{format_bytes(text)} of main memory, or a card with {format_bytes(card)} and "
        f"{format_bytes(text + blocks)}. This machine has {_has(machine)}. Use a larger machine."
    )
