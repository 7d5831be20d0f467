"""Pastes a predicted mask into its image. This runs on the host, one object at a time."""

import math

import numpy as np


def paste_mask(probabilities: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """probabilities: [side, side], covering `box`. Returns booleans of `size`, column-major."""
    x0, y0, x1, y1 = box.tolist()
    rows, down = _interpolation(y0, y1, size[0], probabilities.shape[0])
    columns, across = _interpolation(x0, x1, size[1], probabilities.shape[1])
    mask = np.zeros(size, bool, order="F")
    mask[rows, columns] = down @ probabilities @ across.T >= 0.5
    return mask


def _interpolation(low: float, high: float, length: int, side: int) -> tuple[slice, np.ndarray]:
    """The pixels that a box touches along one axis, and their weights: [pixels, side]."""
    start = min(max(math.floor(low), 0), length)
    stop = max(min(math.ceil(high), length), start)
    position = (np.arange(start, stop) + 0.5 - low) / max(high - low, 1e-6) * side - 0.5
    weights = np.maximum(1 - abs(position[:, None] - np.arange(side)), 0)
    return slice(start, stop), weights.astype(np.float32)
