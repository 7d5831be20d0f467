"""The heavy augmentations, which make one image from several: mosaic, copy-paste and mixup.

Each takes the samples, the frame (the height and width that the result may fill), the grey of the
padding, and a random generator. The first sample is the position's own, and the rest are partners.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms.sample import (
    LEAST_VISIBLE,
    Sample,
    clip_objects,
    select_objects,
    shift_objects,
    tighten_boxes,
    with_objects_of,
)

Random = np.random.Generator

# Mixup draws its blend from a beta distribution with this concentration, which stays near one
# half. The objects of a much fainter image could not be learnt.
_MIXUP_CONCENTRATION = 32


def mosaic(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Fills the frame with four tiles that meet at a random point.

    Each tile is a random window of one sample, which is not rescaled.
    """
    height, width = frame.tolist()
    centre_y, centre_x = (frame * random.uniform(0.3, 0.7, 2)).round().astype(int).tolist()
    tiles = [
        (0, 0, centre_y, centre_x),
        (0, centre_x, centre_y, width),
        (centre_y, 0, height, centre_x),
        (centre_y, centre_x, height, width),
    ]
    image = np.full((height, width, 3), grey, np.uint8)
    parts = []
    for sample, (top, left, bottom, right) in zip(samples, tiles, strict=True):
        part = _random_window(sample, np.array([bottom - top, right - left]), random)
        rows, columns = part.image.shape[:2]
        # A sample that is smaller than its tile is moved up against the centre.
        if top == 0:
            top = centre_y - rows
        if left == 0:
            left = centre_x - columns
        image[top : top + rows, left : left + columns] = part.image
        parts.append(shift_objects(part, left, top))
    return with_objects_of(image, parts)


def mixup(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Blends two samples into one image, which has the objects of both."""
    parts = [_random_window(sample, frame, random) for sample in samples]
    size = np.max([part.image.shape[:2] for part in parts], axis=0)
    first, second = (Image.fromarray(_pad_to(part.image, size, grey)) for part in parts)
    share = random.beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION)
    return with_objects_of(np.asarray(Image.blend(first, second, share)), parts)


def copy_paste(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Pastes about half of the second sample's objects onto the first (Ghiasi et al., 2021)."""
    target, source = samples
    size = np.array(target.image.shape[:2])
    source = _random_window(source, size, random)
    assert source.masks is not None
    can_paste = ~source.is_ignored & source.masks.any(axis=(1, 2))
    source = select_objects(source, can_paste & (random.random(len(can_paste)) < 0.5))
    top, left = random.integers(size - source.image.shape[:2] + 1).tolist()

    source_alpha = _union_of_masks(source)
    image = Image.fromarray(target.image)
    image.paste(Image.fromarray(source.image), (left, top), source_alpha)
    alpha_on_target = source_alpha.crop((-left, -top, image.width - left, image.height - top))
    pasted = shift_objects(source, left, top)
    return with_objects_of(np.asarray(image), [_occlude(target, alpha_on_target), pasted])


def _random_window(sample: Sample, largest: np.ndarray, random: Random) -> Sample:
    """Crops the sample at a random place, to at most the height and width in `largest`."""
    image_size = np.array(sample.image.shape[:2])
    size = np.minimum(image_size, largest)
    top, left = random.integers(image_size - size + 1).tolist()
    height, width = size
    image = sample.image[top : top + height, left : left + width]
    cropped = replace(shift_objects(sample, -left, -top), image=image)
    return clip_objects(cropped, LEAST_VISIBLE)


def _pad_to(image: np.ndarray, size: np.ndarray, grey: int) -> np.ndarray:
    below, right = size - image.shape[:2]
    return np.pad(image, [(0, below), (0, right), (0, 0)], constant_values=grey)


def _union_of_masks(sample: Sample) -> Image.Image:
    """Draws all of a sample's masks into one greyscale image, as large as the sample's."""
    assert sample.masks is not None
    height, width = sample.image.shape[:2]
    union = Image.new("L", (width, height))
    boxes = sample.boxes.round().astype(int).tolist()
    for mask, (x0, y0, x1, y1) in zip(sample.masks, boxes, strict=True):
        sides = max(x1 - x0, 1), max(y1 - y0, 1)
        union.paste(255, (x0, y0), Image.fromarray(mask).resize(sides, Image.Resampling.BILINEAR))
    return union


def _occlude(sample: Sample, alpha: Image.Image) -> Sample:
    """Removes from the objects what pasted pixels hide. `alpha` is the opacity of those pixels."""
    assert sample.masks is not None
    square = (BITMAP_SIZE, BITMAP_SIZE)
    hidden = np.zeros(sample.masks.shape)
    boxes = sample.boxes.clip(0, [alpha.width, alpha.height, alpha.width, alpha.height])
    for index, box in enumerate(boxes.tolist()):
        hidden[index] = np.asarray(alpha.resize(square, Image.Resampling.BILINEAR, box)) / 255
    # An object without a mask is taken to fill its box.
    shapes = np.where(sample.masks.any(axis=(1, 2), keepdims=True), sample.masks, 255)
    visible = 1 - (shapes * hidden).sum(axis=(1, 2)) / shapes.sum(axis=(1, 2))
    masks = (sample.masks * (1 - hidden)).round().astype(np.uint8)
    is_ignored = sample.is_ignored | (visible < LEAST_VISIBLE)
    partly_hidden = np.flatnonzero(visible < 1).tolist()
    sample = tighten_boxes(replace(sample, masks=masks, is_ignored=is_ignored), partly_hidden)
    # An ignored box under a pasted object would only hide that object's surroundings.
    return select_objects(sample, visible > 0.01)
