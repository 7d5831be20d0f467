"""Pastes a predicted mask into its image. This runs on the host, one object at a time."""

import math

import numpy as np


def paste_mask(probabilities: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Stretches a mask over its box, in an image of that `size`.

    probabilities: [side, side]; box: [4] -> bool [height, width], column-major as COCO's RLE needs.
    """
    x0, y0, x1, y1 = box.tolist()
    height, width = size
    rows, row_weights = _interpolation(y0, y1, height, probabilities.shape[0])
    columns, column_weights = _interpolation(x0, x1, width, probabilities.shape[1])
    mask = np.zeros(size, bool, order="F")
    mask[rows, columns] = row_weights @ probabilities @ column_weights.T >= 0.5
    return mask


def _interpolation(low: float, high: float, length: int, side: int) -> tuple[slice, np.ndarray]:
    """The pixels that a box touches along one axis, and their bilinear weights: [pixels, side]."""
    start = min(max(math.floor(low), 0), length)
    stop = max(min(math.ceil(high), length), start)
    position = (np.arange(start, stop) + 0.5 - low) / max(high - low, 1e-6) * side - 0.5
    weights = np.maximum(1 - abs(position[:, None] - np.arange(side)), 0)
    return slice(start, stop), weights.astype(np.float32)
