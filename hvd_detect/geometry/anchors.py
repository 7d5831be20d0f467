"""Anchor boxes over a feature map."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import AnchorConfig, SsdConfig

# The root of an area, and a height over a width.
Shape = tuple[float, float]


def anchors_per_cell(config: AnchorConfig) -> int:
    return len(config.scales) * len(config.ratios)


def grid_anchors(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> tf.Tensor:
    """[rows * columns * anchors_per_cell, 4], in the order of a flattened NHWC prediction."""
    sides = [config.size * stride * scale for scale in config.scales]
    if not config.rounded:
        shapes = [(side, ratio) for side in sides for ratio in config.ratios]
        return _tiled(*_grid(cells, canvas, stride, config), shapes)
    # torchvision pads to 32 px, and then spreads the coarser maps' cells over that in whole steps.
    padded = [math.ceil(side / 32) * 32 for side in canvas]
    steps = [side // math.ceil(side / stride) for side in padded]
    y, x = (np.arange(count) * step for count, step in zip(cells, steps, strict=True))
    shapes = [(math.floor(side), ratio) for side in sides for ratio in config.ratios]
    return _tiled(y, x, shapes, rounded=True)


def cell_centres(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> tf.Tensor:
    """[rows * columns, 2]: the x and y of each cell's anchors."""
    return _tiled(*_grid(cells, canvas, stride, config), [(0.0, 1.0)])[:, :2]


def _grid(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> tuple[np.ndarray, np.ndarray]:
    """With symmetric padding, cell i looks at pixel i * stride: by default, its centre."""
    offsets = [
        stride / 2 * (side % stride == 0) if config.offset == "cell" else config.offset
        for side in canvas
    ]
    y, x = (np.arange(n) * stride + offset for n, offset in zip(cells, offsets, strict=True))
    return y, x


def ssd_shapes(levels: int, config: SsdConfig) -> list[list[Shape]]:
    """Each level's anchor shapes, in fractions of the image's side."""
    sides, between, smallest = config.anchor_sizes, config.anchor_between, config.anchor_smallest
    if len(sides) == 2:
        sides = tuple(np.linspace(*sides, levels).tolist())
    shapes = [
        [(side, ratio) for ratio in config.anchor_ratios]
        + ([(math.sqrt(side * above), between)] if between else [])
        for side, above in pairwise([*sides, 1.0])
    ]
    if smallest is not None:
        first = sides[0] / 2 if smallest == "auto" else smallest
        shapes[0] = [(first, 1.0), (sides[0], 0.5), (sides[0], 2.0)]
    return shapes


def spread_anchors(
    cells: Sequence[int], canvas: Sequence[int], stride: int, shapes: list[Shape], grid: str
) -> tf.Tensor:
    """The anchors of `ssd_shapes` over a map, in the order of `grid_anchors`.

    The longer side is the same on every canvas of a run, so on that `grid` padding moves no anchor.
    """
    spacings: dict[str, list[float]] = {
        "longer": [max(canvas) / max(cells)] * 2,
        "fitted": [side / count for side, count in zip(canvas, cells, strict=True)],
        "strides": [stride] * 2,
    }
    spacing = spacings[grid]
    y, x = ((np.arange(count) + 0.5) * step for count, step in zip(cells, spacing, strict=True))
    whole = max(canvas) if grid == "longer" else min(canvas)
    return _tiled(y, x, [(side * whole, ratio) for side, ratio in shapes])


def _tiled(
    rows: np.ndarray, columns: np.ndarray, shapes: list[Shape], rounded: bool = False
) -> tf.Tensor:
    halves = [(side / math.sqrt(ratio) / 2, side * math.sqrt(ratio) / 2) for side, ratio in shapes]
    around_origin = tf.constant([[-x, -y, x, y] for x, y in halves])
    around_origin = tf.round(around_origin) if rounded else around_origin
    x, y = tf.meshgrid(*(tf.constant(centres, tf.float32) for centres in (columns, rows)))
    return tf.reshape(tf.stack([x, y, x, y], axis=-1)[:, :, None] + around_origin, [-1, 4])
