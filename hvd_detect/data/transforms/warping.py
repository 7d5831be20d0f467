"""Rotation, shear, zoom-out and blur of one sample."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter

from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms.sample import (
    LEAST_VISIBLE,
    Sample,
    clipped,
    mapped,
    resized,
    shifted,
    tightened,
)

# The deviation of the blur, in pixels.
_BLURS = 0.4, 1.5


def rotate_and_shear(
    sample: Sample, rotation: float, shear: float, grey: int, random: np.random.Generator
) -> Sample:
    """Turns and slants the sample about its centre, by up to so many degrees."""
    angle, across, down = np.radians(random.uniform(-1, 1, 3) * [rotation, shear, shear])
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return warp(sample, turn @ [[1, np.tan(across)], [np.tan(down), 1]], grey)


def warp(sample: Sample, linear: np.ndarray, grey: int) -> Sample:
    """Maps x and y by the matrix `linear`, [2, 2], about the image's centre.

    An object's new box is that of its mask. Without a mask it is that of the ellipse in its old
    box, which is nearer to most objects than the box's own corners (Kalra et al., 2021).
    """
    size, inverse = sample.image.shape[1::-1], np.linalg.inv(linear)
    middle = np.array(size) / 2
    image = _resampled(sample.image, size, inverse, middle - inverse @ middle, (grey,) * 3)
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    centres, halves = ((low + high) / 2 - middle) @ linear.T + middle, (high - low) / 2
    reach = np.sqrt(np.square(halves) @ np.square(linear).T)
    masks = None if sample.masks is None else sample.masks.copy()
    masked = [] if masks is None else np.flatnonzero(masks.any(axis=(1, 2))).tolist()
    for index in masked:
        assert masks is not None
        reach[index] = np.abs(linear) @ halves[index]
        # From the pixels of the new bitmap to those of the old. Both are centred on the object.
        back, half = inverse * reach[index] / halves[index, :, None], np.full(2, BITMAP_SIZE / 2)
        masks[index] = _resampled(masks[index], (BITMAP_SIZE,) * 2, back, half - back @ half, 0)
    boxes = np.concatenate([centres - reach, centres + reach], axis=1).astype(np.float32)
    keypoints = mapped(sample, linear, middle - linear @ middle)
    warped = replace(sample, image=image, boxes=boxes, masks=masks, keypoints=keypoints)
    return clipped(tightened(warped, masked) if masked else warped, LEAST_VISIBLE)


def zoom_out(sample: Sample, most: float, grey: int, random: np.random.Generator) -> Sample:
    """Shrinks the sample by a factor of up to `most`, to a random place on grey."""
    whole = np.array(sample.image.shape[:2])
    size = np.maximum(whole / random.uniform(1, most), 1).round().astype(int)
    small, image = resized(sample, size), np.full_like(sample.image, grey)
    top, left = random.integers(whole - size + 1).tolist()
    image[top : top + size[0], left : left + size[1]] = small.image
    return replace(shifted(small, left, top), image=image)


def blur(sample: Sample, random: np.random.Generator) -> Sample:
    image = Image.fromarray(sample.image).filter(ImageFilter.GaussianBlur(random.uniform(*_BLURS)))
    return replace(sample, image=np.asarray(image))


def _resampled(
    pixels: np.ndarray,
    size: tuple[int, ...],
    linear: np.ndarray,
    shift: np.ndarray,
    fill: int | tuple[int, ...],
) -> np.ndarray:
    """An image whose pixel at p is the old one at `linear` @ p + `shift`."""
    matrix = np.column_stack([linear, shift]).ravel().tolist()
    image = Image.fromarray(pixels).transform(
        (size[0], size[1]),
        Image.Transform.AFFINE,
        matrix,
        Image.Resampling.BILINEAR,
        fillcolor=fill,
    )
    return np.asarray(image)
