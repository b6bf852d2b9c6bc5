"""The size and length of a result: the guide's, as far as the model allows."""

import math

from pydantic import BaseModel

from editanything.media.guide import Guide

DEFAULT_MOST_FRAMES = 241
_DEFAULT_MOST_PIXELS = 1280 * 720


class Clip(BaseModel):
    width: int
    height: int
    frames: int
    frame_rate: float

    @property
    def latent_frames(self) -> int:
        return (self.frames + 7) // 8


def choose_size(
    shown: tuple[int, int], width: int | None, height: int | None, step: int = 32
) -> tuple[int, int]:
    """A side that is not given follows the guide's shape. Halves round down: 720 becomes 704."""
    scale = min(1.0, math.sqrt(_DEFAULT_MOST_PIXELS / math.prod(shown)))
    if width or height:
        scale = width / shown[0] if width else (height or 0) / shown[1]
    across, down = (
        max(math.ceil((given or scale * own) / step - 0.5), 1) * step
        for given, own in zip((width, height), shown, strict=True)
    )
    return across, down


def choose_clip(
    guide: Guide, width: int | None, height: int | None, frames: int | None, step: int
) -> tuple[Clip, list[str]]:
    """The clip, and warnings wherever it is not what was asked for."""
    size = choose_size((guide.width, guide.height), width, height, step)
    count = (min(frames or DEFAULT_MOST_FRAMES, guide.frames) - 1) // 8 * 8 + 1
    warnings = []
    if (width or size[0], height or size[1]) != size:
        warnings.append(f"The size is {size[0]}x{size[1]}, as sides are multiples of {step}.")
    if frames and frames != count:
        cause = f"the guide has {guide.frames}" if frames > guide.frames else "lengths are 8k + 1"
        warnings.append(f"The result has {count} frames, as {cause}.")
    if not frames and guide.frames >= count + 8:
        warnings.append(f"Only the guide's first {count} frames are edited. --frames takes more.")
    clip = Clip(width=size[0], height=size[1], frames=count, frame_rate=float(guide.rate))
    return clip, warnings
