"""The heavy augmentations, which make one image from several: mosaic, copy-paste and mixup.

Each takes the samples, the (height, width) that the first may fill, the grey of padding, and a
random generator.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms.sample import (
    LEAST_VISIBLE,
    Sample,
    clipped,
    only,
    shifted,
    tightened,
    with_objects_of,
)

Random = np.random.Generator

# Of a beta distribution about one half. A fainter image's objects could not be learnt.
_MIXUP_CONCENTRATION = 32


def mosaic(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Four tiles that meet at a random point. Each is a random window of a sample, at its scale."""
    height, width = frame.tolist()
    y, x = (frame * random.uniform(0.3, 0.7, 2)).round().astype(int).tolist()
    tiles = [(0, 0, y, x), (0, x, y, width), (y, 0, height, x), (y, x, height, width)]
    image, parts = np.full((height, width, 3), grey, np.uint8), []
    for sample, (top, left, bottom, right) in zip(samples, tiles, strict=True):
        part = _window(sample, np.array([bottom - top, right - left]), random)
        rows, columns = part.image.shape[:2]
        # A sample that is smaller than its tile lies against the others.
        top, left = (y - rows if top == 0 else top), (x - columns if left == 0 else left)
        image[top : top + rows, left : left + columns] = part.image
        parts.append(shifted(part, left, top))
    return with_objects_of(image, parts)


def mixup(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Two samples laid over each other, with the objects of both."""
    parts = [_window(sample, frame, random) for sample in samples]
    size = np.max([part.image.shape[:2] for part in parts], axis=0)
    first, second = (Image.fromarray(_padded(part.image, size, grey)) for part in parts)
    share = random.beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION)
    return with_objects_of(np.asarray(Image.blend(first, second, share)), parts)


def copy_paste(samples: Sequence[Sample], frame: np.ndarray, grey: int, random: Random) -> Sample:
    """Pastes about half of the second sample's objects onto the first (Ghiasi et al., 2021)."""
    scene, source = samples
    size = np.array(scene.image.shape[:2])
    source = _window(source, size, random)
    assert source.masks is not None
    is_whole = ~source.is_ignored & source.masks.any(axis=(1, 2))
    source = only(source, is_whole & (random.random(len(is_whole)) < 0.5))
    top, left = random.integers(size - source.image.shape[:2] + 1).tolist()
    cover, image = _cover(source), Image.fromarray(scene.image)
    image.paste(Image.fromarray(source.image), (left, top), cover)
    cover = cover.crop((-left, -top, image.width - left, image.height - top))
    pasted = shifted(source, left, top)
    return with_objects_of(np.asarray(image), [_hidden_by(cover, scene), pasted])


def _window(sample: Sample, largest: np.ndarray, random: Random) -> Sample:
    """A random part of the sample, of at most that height and width."""
    whole = np.array(sample.image.shape[:2])
    size = np.minimum(whole, largest)
    top, left = random.integers(whole - size + 1).tolist()
    image = sample.image[top : top + size[0], left : left + size[1]]
    moved = replace(shifted(sample, -left, -top), image=image)
    return clipped(moved, LEAST_VISIBLE)


def _padded(image: np.ndarray, size: np.ndarray, grey: int) -> np.ndarray:
    below, right = size - image.shape[:2]
    return np.pad(image, [(0, below), (0, right), (0, 0)], constant_values=grey)


def _cover(sample: Sample) -> Image.Image:
    """The union of a sample's masks, at the size of its image."""
    assert sample.masks is not None
    cover = Image.new("L", sample.image.shape[1::-1])
    for mask, box in zip(sample.masks, sample.boxes.round().astype(int).tolist(), strict=True):
        sides = max(box[2] - box[0], 1), max(box[3] - box[1], 1)
        cover.paste(255, box[:2], Image.fromarray(mask).resize(sides, Image.Resampling.BILINEAR))
    return cover


def _hidden_by(cover: Image.Image, scene: Sample) -> Sample:
    """The scene's objects, less what the cover hides of them."""
    assert scene.masks is not None
    square, hidden = (BITMAP_SIZE, BITMAP_SIZE), np.zeros(scene.masks.shape)
    for index, box in enumerate(scene.boxes.clip(0, cover.size * 2).tolist()):
        hidden[index] = np.asarray(cover.resize(square, Image.Resampling.BILINEAR, box)) / 255
    # An object without a mask is taken to fill its box.
    shapes = np.where(scene.masks.any(axis=(1, 2), keepdims=True), scene.masks, 255)
    visible = 1 - (shapes * hidden).sum(axis=(1, 2)) / shapes.sum(axis=(1, 2))
    masks = (scene.masks * (1 - hidden)).round().astype(np.uint8)
    is_ignored = scene.is_ignored | (visible < LEAST_VISIBLE)
    touched = np.flatnonzero(visible < 1).tolist()
    scene = tightened(replace(scene, masks=masks, is_ignored=is_ignored), touched)
    # An ignored box under a pasted object would only hide that object's surroundings.
    return only(scene, visible > 0.01)
