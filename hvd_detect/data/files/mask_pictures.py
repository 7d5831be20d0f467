"""Reads a PNG whose values or colours stand for objects or classes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hvd_detect.data.files.text_files import refuse_lfs_pointer, start_of
from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_PIXELS

_VOID = 255  # in a palette, as VOC marks the rims of its objects


class Mask(NamedTuple):
    values: np.ndarray  # [height, width] of int32, with 0 for the background
    has_colours: bool = False  # whether a value is 0xRRGGBB, and not a number
    palette: list[int] | None = None  # red, green and blue for each number

    def colour_of(self, value: int) -> tuple[int, ...]:
        if self.palette:
            return tuple(self.palette[3 * value : 3 * value + 3])
        return tuple(value.to_bytes(3)) if self.has_colours else (value,) * 3


def read_mask(file: Path) -> Mask:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            if image.height * image.width > MOST_PIXELS:
                raise Image.DecompressionBombError
            return _mask_of(image)
    except Image.DecompressionBombError as error:
        text = f"is above the limit of {MOST_PIXELS // 10**6} megapixels for a mask. Split it."
        raise DataError(file, "", text) from error
    except (OSError, SyntaxError, ValueError) as error:
        refuse_lfs_pointer(start_of(file).encode(), file)
        raise DataError(file, "", "is not a whole PNG. Save the mask again.") from error


def _mask_of(image: Image.Image) -> Mask:
    pixels = np.asarray(image)
    if image.mode == "P":
        return Mask(_without_void(pixels).astype(np.int32), palette=image.getpalette())
    if pixels.ndim == 2:
        return Mask(pixels.astype(np.int32))
    if image.mode in ("LA", "RGBA"):
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    if (pixels == pixels[..., :1]).all():
        return Mask(pixels[..., 0].astype(np.int32))
    red, green, blue = np.moveaxis(pixels, -1, 0)
    # In place, since each temporary array of a large mask would take gigabytes.
    colours = red.astype(np.int32)
    for channel in (green, blue):
        colours <<= 8
        colours |= channel
    return Mask(colours, has_colours=True)


def _without_void(indices: np.ndarray) -> np.ndarray:
    is_void = indices == _VOID
    # Where 255 is the only value, or follows 254, it is an object.
    if indices[~is_void].any() and not (indices == _VOID - 1).any():
        return np.where(is_void, 0, indices)
    return indices
