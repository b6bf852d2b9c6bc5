"""The reference picture, as the model sees it."""

import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from engine.errors import StudioError, reading
from engine.files.source import InputPath, open_file
from engine.numerics.arrays import Floats

MAX_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_GREY = 0.5


def open_image(path: InputPath) -> Image.Image:
    """Decode a picture and turn it upright, or refuse it."""
    with reading(path), open_file(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            with suppress(SyntaxError):  # broken EXIF, which viewers ignore
                ImageOps.exif_transpose(image, in_place=True)
            return image
        except Image.DecompressionBombError:
            raise StudioError(
                f"{path}: is over the limit of 64 megapixels. Scale it down."
            ) from None
        except (OSError, SyntaxError, ValueError) as error:
            raise StudioError(
                f"{path}: is damaged, or no picture in a known format ({', '.join(_FORMATS)}). "
                "Save it as PNG or JPEG."
            ) from error


def _in_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        # 32 bits do not say what white is.
        whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((white for white in whites if values.max() < 2 * white), values.max())
        grey = (values / white).clip(0, 1) * 255
        return Image.fromarray(grey.round().astype(np.uint8)).convert("RGBA")
    if (profile := image.info.get("icc_profile")) and image.mode in {"RGB", "RGBA", "CMYK"}:
        mode = "RGB" if image.mode == "CMYK" else image.mode
        try:
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode)
        except ImageCms.PyCMSError:
            converted = None  # viewers ignore a broken profile too
        image = converted or image
    return image.convert("RGBA")


def load_reference(path: InputPath, width: int, height: int, mode: str) -> Floats:
    """(height, width, 3) values from 0 to 1. What is transparent takes the padding's grey."""
    image = _in_srgb(open_image(path))
    across, down = image.size
    box, size = (0, 0, across, down), (width, height)
    if mode == "pad_to_fit":
        wide = across * height > down * width
        size = (width, down * width // across) if wide else (across * height // down, height)
        size = max(size[0], 1), max(size[1], 1)
    elif mode == "center_crop":
        kept_x = max(min(across, down * width // height), 1)
        kept_y = max(min(down, across * height // width), 1)
        left, top = (across - kept_x) // 2, (down - kept_y) // 2
        box = left, top, left + kept_x, top + kept_y
    *bands, alpha = image.crop(box).split()
    opacity = np.asarray(alpha, np.float32) / 255
    canvas = np.full((height, width, 3), _GREY, np.float32)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    for channel, band in enumerate(bands):
        plane = Image.fromarray((np.asarray(band, np.float32) / 255 - _GREY) * opacity + _GREY)
        # Unlike `resize`, this does not antialias, as the author's nodes do not.
        scaled = plane.transform(
            size, Image.Transform.EXTENT, (0, 0, *plane.size), Image.Resampling.BILINEAR
        )
        canvas[top : top + size[1], left : left + size[0], channel] = np.asarray(scaled)
    return canvas
