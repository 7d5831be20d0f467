"""Rotation, shear, zoom-out and blur of one sample."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter

from hvd_detect.data.transforms.sample import (
    LEAST_VISIBLE,
    Sample,
    clip_objects,
    resize_sample,
    shift_objects,
    tighten_boxes,
    transform_keypoints,
)

# The range of the blur's standard deviation, in pixels.
_BLUR_RANGE = 0.4, 1.5


def rotate_and_shear(
    sample: Sample, rotation: float, shear: float, grey: int, random: np.random.Generator
) -> Sample:
    """Rotates and shears the sample about its centre, each by up to so many degrees."""
    angle, x_shear, y_shear = np.radians(random.uniform(-1, 1, 3) * [rotation, shear, shear])
    rotating = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    shearing = np.array([[1, np.tan(x_shear)], [np.tan(y_shear), 1]])
    return warp(sample, rotating @ shearing, grey)


def warp(sample: Sample, linear: np.ndarray, grey: int) -> Sample:
    """Maps (x, y) by the matrix `linear`, [2, 2], about the image's centre.

    An object's new box is that of its mask. Without a mask it is that of the ellipse in its old
    box, which is nearer to most objects than the box's own corners (Kalra et al., 2021).
    """
    inverse = np.linalg.inv(linear)
    height, width = sample.image.shape[:2]
    middle = np.array([width, height]) / 2
    image = _resample_about_centre(sample.image, inverse, fill=(grey, grey, grey))

    low = sample.boxes[:, :2]
    high = sample.boxes[:, 2:]
    centres = ((low + high) / 2 - middle) @ linear.T + middle
    old_half_sides = (high - low) / 2
    half_sides = np.sqrt(np.square(old_half_sides) @ np.square(linear).T)  # of the ellipses
    masks = None
    masked = []
    if sample.masks is not None:
        masks = sample.masks.copy()
        masked = np.flatnonzero(masks.any(axis=(1, 2))).tolist()
        for index in masked:
            # The new box first holds all four corners of the old one, and is tightened below.
            half_sides[index] = np.abs(linear) @ old_half_sides[index]
            new_to_old_bitmap = inverse * half_sides[index] / old_half_sides[index, :, None]
            masks[index] = _resample_about_centre(masks[index], new_to_old_bitmap, fill=0)

    boxes = np.concatenate([centres - half_sides, centres + half_sides], axis=1).astype(np.float32)
    keypoints = transform_keypoints(sample, linear, middle - linear @ middle)
    warped = replace(sample, image=image, boxes=boxes, masks=masks, keypoints=keypoints)
    if masked:
        warped = tighten_boxes(warped, masked)
    return clip_objects(warped, LEAST_VISIBLE)


def zoom_out(sample: Sample, most: float, grey: int, random: np.random.Generator) -> Sample:
    """Shrinks the sample by a factor of up to `most`, and puts it at a random place on grey."""
    image_size = np.array(sample.image.shape[:2])
    size = np.maximum(image_size / random.uniform(1, most), 1).round().astype(int)
    small = resize_sample(sample, size)
    top, left = random.integers(image_size - size + 1).tolist()
    height, width = size
    image = np.full_like(sample.image, grey)
    image[top : top + height, left : left + width] = small.image
    return replace(shift_objects(small, left, top), image=image)


def blur(sample: Sample, random: np.random.Generator) -> Sample:
    """Blurs the image slightly, with a Gaussian of a random width."""
    deviation = random.uniform(*_BLUR_RANGE)
    image = Image.fromarray(sample.image).filter(ImageFilter.GaussianBlur(deviation))
    return replace(sample, image=np.asarray(image))


def _resample_about_centre(
    pixels: np.ndarray, new_to_old: np.ndarray, fill: int | tuple[int, ...]
) -> np.ndarray:
    """Warps an image or a mask, [height, width, ...], into one of the same size.

    The new pixel at (x, y) from the centre is the old one at `new_to_old` @ (x, y) from the centre.
    """
    height, width = pixels.shape[:2]
    centre = np.array([width, height]) / 2
    shift = centre - new_to_old @ centre
    image = Image.fromarray(pixels).transform(
        (width, height),
        Image.Transform.AFFINE,
        np.column_stack([new_to_old, shift]).ravel().tolist(),
        Image.Resampling.BILINEAR,
        fillcolor=fill,
    )
    return np.asarray(image)
