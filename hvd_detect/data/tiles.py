"""Cuts large images into overlapping tiles: the same ones for training and for predicting."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.example import Example, Examples, Split, Tile
from hvd_detect.errors import InputError

WHOLE_IMAGES_ONLY = "tiles are for detectors: a classifier sees each image whole. Leave them out."


def tile_windows(size: Sequence[int], config: DataConfig) -> np.ndarray:
    """The tiles of an image as boxes, row by row: [tiles, 4]. Without data.tile, there is one."""
    down, across = (_spans(side, config.tile or side, config.tile_overlap) for side in size)
    return np.array([(x0, y0, x1, y1) for y0, y1 in down for x0, x1 in across])


def _spans(length: int, tile: int, overlap: float) -> list[tuple[int, int]]:
    """Evenly spaced, from one end to the other."""
    tile = min(tile, length)
    count = math.ceil((length - tile) / (tile * (1 - overlap))) + 1
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    return [(start, start + tile) for start in starts]


class _Tiles(Examples):
    """Boxes are in a tile's pixels, and are not clipped: the loader ignores what is cut off."""

    def __init__(self, whole: Examples, owners: np.ndarray, windows: np.ndarray) -> None:
        """owners: [tiles], the index of each one's image."""
        starts = np.searchsorted(whole.objects.image, np.arange(len(whole) + 1))
        rows = [
            starts[x] + _within(whole.objects.boxes[starts[x] : starts[x + 1]], window)
            for x, window in zip(owners, windows, strict=True)
        ]
        image = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
        objects = whole.objects.where(np.concatenate(rows))
        boxes = objects.boxes - windows[image][:, [0, 1, 0, 1]]
        keypoints = objects.keypoints - (windows[image, :3] * [1, 1, 0])[:, None]
        super().__init__(
            [f"{whole.ids[x]}@{y[0]},{y[1]}" for x, y in zip(owners, windows, strict=True)],
            [whole.images[x] for x in owners],
            (windows[:, 2:] - windows[:, :2])[:, ::-1],
            objects._replace(image=image, boxes=boxes, keypoints=keypoints),
            whole.outline_store,
            whole.as_stored[owners],
        )
        self._corners, self._whole_sizes = windows[:, :2], whole.sizes[owners]

    def __getitem__(self, index: int) -> Example:
        example, (height, width) = super().__getitem__(index), self._whole_sizes[index].tolist()
        if example.size == (height, width):
            return example
        x, y = self._corners[index].tolist()
        return replace(example, tile=Tile(x, y, (height, width)))


def as_tiles(split: Split, config: DataConfig) -> Split:
    """Training data with tiles for images.

    Empty tiles would drown the others on a map or a slide, so at most as many are kept.
    """
    if not (config.tile and len(split.examples)):
        return split
    if split.whole_images:
        raise InputError(WHOLE_IMAGES_ONLY)
    windows = [tile_windows(size, config) for size in split.examples.sizes.tolist()]
    owners = np.repeat(np.arange(len(windows)), [len(each) for each in windows])
    every = np.concatenate(windows)
    is_kept = _Tiles(split.examples, owners, every).object_counts > 0
    empty = np.flatnonzero(~is_kept)
    count = min(len(empty), is_kept.sum() or len(empty))
    is_kept[empty[np.linspace(0, len(empty) - 1, count).round().astype(int)]] = True
    return replace(split, examples=_Tiles(split.examples, owners[is_kept], every[is_kept]))


def _within(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return np.flatnonzero(((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2])).all(axis=1))
