"""The shapes of SSD's anchors where it has no pyramid."""

import math
from itertools import pairwise

import numpy as np

from hvd_detect.models.ssd.config import SsdConfig


def ssd_shapes(levels: int, config: SsdConfig) -> list[list[tuple[float, float]]]:
    """Each level's anchors: a size, as a fraction of the image's side, and an aspect ratio."""
    sizes = config.anchor_sizes
    if len(sizes) == 2:
        first, last = sizes
        sizes = tuple(np.linspace(first, last, levels).tolist())
    shapes = []
    for size, next_size in pairwise([*sizes, 1.0]):
        of_level = [(size, ratio) for ratio in config.anchor_ratios]
        if config.anchor_between:
            of_level.append((math.sqrt(size * next_size), config.anchor_between))
        shapes.append(of_level)
    if config.anchor_smallest is not None:
        finest = sizes[0]
        smallest = finest / 2 if config.anchor_smallest == "auto" else config.anchor_smallest
        shapes[0] = [(smallest, 1.0), (finest, 0.5), (finest, 2.0)]
    return shapes
