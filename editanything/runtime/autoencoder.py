"""Between pixels and latents, in overlapping pieces where a whole clip would not fit."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from editanything.media.guide import Pixels
from editanything.runtime.loading import load_part
from editanything.runtime.pipeline import StockPipeline
from editanything.sampling import cut_tiles
from engine.errors import StudioError
from engine.progress import Progress, Watcher

_OVERLAP = 3  # latent frames


def crossfade(pieces: Iterable[Tensor], overlap: int) -> Iterator[Tensor]:
    """Join pieces that share `overlap` frames, by a ramp that includes both 0 and 1."""
    held = None
    for piece in pieces:
        if held is not None and overlap:
            ramp = torch.linspace(0, 1, overlap).view(-1, 1, 1).to(piece)
            piece[:, :, :overlap] = torch.lerp(held, piece[:, :, :overlap], ramp)
        cut = max(piece.shape[2] - overlap, 0)
        held = piece[:, :, cut:]
        yield piece[:, :, :cut]
    if held is not None:
        yield held


class Autoencoder:
    """Lengths of tiles are in latent frames."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self.vae = load_part(diffusers.AutoencoderKLLTX2Video, folder, torch_dtype=dtype).to(device)
        self._folder = folder

    def encode(self, frames: NDArray[Any], tile: int, watch: Watcher) -> Tensor:
        """From bytes, or from values between 0 and 1, to the normalised posterior mode."""
        vae, white = self.vae, 255 if frames.dtype == np.uint8 else 1

        def pieces() -> Iterator[Tensor]:
            for span in cut_tiles((len(frames) + 7) // 8, max(tile, _OVERLAP + 1), _OVERLAP):
                watch(Progress("Encoding", 8 * span.start, len(frames), "frames"))
                pixels = torch.from_numpy(frames[8 * span.start : 8 * span.stop - 7]).to(vae.device)
                pixels = (pixels.permute(3, 0, 1, 2)[None] * (2 / white) - 1).to(vae.dtype)
                # The encoder looks only backwards, so the shared frames just lead it in.
                lead = _OVERLAP if span.start else 0
                yield vae.encode(pixels).latent_dist.mode()[:, :, lead:].float().cpu()

        latent = torch.cat(list(pieces()), 2)
        normalised: Tensor = StockPipeline._normalize_latents(
            latent, vae.latents_mean, vae.latents_std
        )
        return normalised

    def decode(self, latent: Tensor, tile: int, watch: Watcher) -> Iterator[Pixels]:
        vae, count = self.vae, latent.shape[2]
        clean = (
            torch.zeros(1).to(vae.device, vae.dtype) if vae.config.timestep_conditioning else None
        )

        def pieces() -> Iterator[Tensor]:
            for span in cut_tiles(count, max(tile, _OVERLAP + 1), _OVERLAP):
                watch(Progress("Decoding", 8 * span.start, 8 * count - 7, "frames"))
                part = latent[:, :, span.start : span.stop].to(vae.device, vae.dtype)
                yield vae.decode(part, clean).sample

        for piece in crossfade(pieces(), 8 * _OVERLAP - 7):
            for frame in piece[0].unbind(1):
                if not frame.isfinite().all():
                    raise StudioError(
                        f"{self._folder.parent}: gave NaN or infinity for a picture. "
                        "Bring the knobs nearer to their training values."
                    )
                pixels = frame.float().add(1).mul_(127.5).round_().clamp_(0, 255).byte()
                yield pixels.permute(1, 2, 0).contiguous().cpu().numpy()[None]
