"""Anchor boxes over a feature map."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import AnchorConfig

# An anchor's size, which is the square root of its area, and its height divided by its width.
Shape = tuple[float, float]


def anchors_per_cell(config: AnchorConfig) -> int:
    return len(config.scales) * len(config.ratios)


def grid_anchors(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> tf.Tensor:
    """The anchors of a map that has `cells`, (rows, columns), on a canvas of (height, width).

    Returns [rows * columns * anchors_per_cell, 4], in the order of a flattened NHWC prediction.
    """
    sides = [config.size * stride * scale for scale in config.scales]
    if config.rounded:
        sides = [math.floor(side) for side in sides]
        y, x = _torchvision_centres(cells, canvas, stride)
    else:
        y, x = _centres(cells, canvas, stride, config)
    shapes = [(side, ratio) for side in sides for ratio in config.ratios]
    return _tiled(y, x, shapes, rounded=config.rounded)


def cell_centres(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> tf.Tensor:
    """The x and y on which each cell's anchors are centred: [rows * columns, 2]."""
    y, x = _centres(cells, canvas, stride, config)
    anchors_of_no_size = _tiled(y, x, [(0.0, 1.0)])
    return anchors_of_no_size[:, :2]


def _centres(
    cells: Sequence[int], canvas: Sequence[int], stride: int, config: AnchorConfig
) -> list[np.ndarray]:
    """The y of each row of anchors, [rows], and the x of each column, [columns].

    With symmetric padding, cell i looks at pixel i * stride. The default offset is that pixel's
    centre.
    """
    centres = []
    for count, side in zip(cells, canvas, strict=True):
        offset = config.offset
        if offset == "middle":
            offset = stride / 2
        elif offset == "cell":
            offset = stride / 2 if side % stride == 0 else 0.0
        centres.append(np.arange(count) * stride + offset)
    return centres


def _torchvision_centres(
    cells: Sequence[int], canvas: Sequence[int], stride: int
) -> list[np.ndarray]:
    """Like `_centres`, but as torchvision places them.

    It pads the canvas to a multiple of 32, and spreads a map's cells over that in whole steps.
    """
    centres = []
    for count, side in zip(cells, canvas, strict=True):
        padded_side = math.ceil(side / 32) * 32
        step = padded_side // math.ceil(padded_side / stride)
        centres.append(np.arange(count) * step)
    return centres


def spread_anchors(
    cells: Sequence[int], canvas: Sequence[int], stride: int, shapes: list[Shape], grid: str
) -> tf.Tensor:
    """Lays one level of SSD's anchor shapes over its map: [rows * columns * shapes, 4].

    `grid` says whether the cells divide the `longer` side, are `fitted` to each side, or follow the
    `strides`. All canvases of a run share their longer side, so with that, padding moves no anchor.
    """
    rows, columns = cells
    height, width = canvas
    if grid == "longer":
        y_step = x_step = max(canvas) / max(cells)
    elif grid == "fitted":
        y_step = height / rows
        x_step = width / columns
    else:
        y_step = x_step = stride
    y = (np.arange(rows) + 0.5) * y_step
    x = (np.arange(columns) + 0.5) * x_step
    image_side = max(canvas) if grid == "longer" else min(canvas)
    return _tiled(y, x, [(size * image_side, ratio) for size, ratio in shapes])


def _tiled(
    rows: np.ndarray, columns: np.ndarray, shapes: list[Shape], rounded: bool = False
) -> tf.Tensor:
    """Centres an anchor of each shape on every point of a grid: [rows * columns * shapes, 4].

    `rows` holds each row's y, and `columns` each column's x.
    """
    boxes = []
    for side, ratio in shapes:
        half_width = side / math.sqrt(ratio) / 2
        half_height = side * math.sqrt(ratio) / 2
        boxes.append([-half_width, -half_height, half_width, half_height])
    around_origin = tf.constant(boxes)
    if rounded:
        around_origin = tf.round(around_origin)
    x, y = tf.meshgrid(tf.constant(columns, tf.float32), tf.constant(rows, tf.float32))
    centres = tf.stack([x, y, x, y], axis=-1)
    return tf.reshape(centres[:, :, None] + around_origin, [-1, 4])
