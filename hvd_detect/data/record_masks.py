"""The masks in an Object Detection API record: PNGs, or floats."""

import io
from typing import Any

import numpy as np
from PIL import Image

MASK_KEY = "image/object/mask"


def count_masks(features: Any, size: tuple[int, int]) -> float:
    masks = features[MASK_KEY]
    return len(masks.bytes_list.value) or len(masks.float_list.value) / (size[0] * size[1])


def mask_pixels(features: Any, number: int, size: tuple[int, int]) -> np.ndarray:
    """[height, width], bool. Raises ValueError where the mask is faulty."""
    masks, pixels = features[MASK_KEY], size[0] * size[1]
    if not masks.bytes_list.value:
        return np.reshape(masks.float_list.value[number * pixels : (number + 1) * pixels], size) > 0
    try:
        with Image.open(io.BytesIO(masks.bytes_list.value[number])) as image:
            if image.size != size[::-1]:
                raise ValueError(f"mask {number + 1} is {image.size} px, its image {size[::-1]}")
            plain = image if len(image.getbands()) == 1 else image.convert("RGB")
            return np.atleast_3d(np.asarray(plain)).max(axis=2) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"mask {number + 1} is not a whole PNG") from error
