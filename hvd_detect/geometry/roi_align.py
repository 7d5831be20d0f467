"""Pools regions of feature maps by bilinear sampling, with gathers that XLA can compile."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import tensorflow as tf

from hvd_detect.geometry.boxes import area

Pooling = Literal["align", "crop"]

# Sample points per output cell and axis.
_SAMPLES = 2


def pool_regions(
    features: Mapping[int, tf.Tensor],
    boxes: tf.Tensor,
    size: int,
    stride_16_size: float,
    pooling: Pooling = "align",
) -> tf.Tensor:
    """features: {level: [images, rows, columns, channels]}; boxes: [images, regions, 4].

    Each box reads the level that suits its size. Returns [images, regions, size, size, channels].
    `align` is RoIAlign, with half-pixel centres. `crop` is the Object Detection API's
    crop_and_resize to twice the size, then a max-pool.
    """
    levels = sorted(features)
    maps = [features[level] for level in levels]
    images, channels = boxes.shape[0], maps[0].shape[-1]
    shapes = np.array([each.shape[1:3] for each in maps], np.int32)
    starts = np.concatenate([[0], shapes.prod(axis=1).cumsum()]).astype(np.int32)
    cells = tf.concat([tf.reshape(each, [images, -1, channels]) for each in maps], axis=1)

    growth = tf.sqrt(tf.maximum(area(boxes), 1e-6)) / stride_16_size
    level = tf.floor(4 + tf.math.log(growth) / np.log(2) + 1e-6)
    level = tf.clip_by_value(level, levels[0], levels[-1])
    choice = tf.cast(level, tf.int32) - levels[0]
    first_cell = tf.gather(starts, choice) + tf.range(images)[:, None] * starts[-1]
    pooled = _resample(
        # The gradient adds hundreds of taps into one cell, which 16 bits cannot count.
        tf.cast(tf.reshape(cells, [-1, channels]), tf.float32),
        first_cell,
        tf.gather(shapes, choice),
        boxes / tf.pow(2.0, level)[..., None],
        size,
        pooling,
    )
    return tf.cast(pooled, cells.dtype)


def crop_masks(masks: tf.Tensor, slots: tf.Tensor, boxes: tf.Tensor, size: int) -> tf.Tensor:
    """masks: [images, slots, side, side]; slots: [images, regions]; boxes: in mask pixels.

    Returns [images, regions, size, size], zero outside each mask.
    """
    # A border of zeros, or a mask's edge would be repeated beyond it.
    masks = tf.pad(tf.gather(masks, slots, batch_dims=1), [[0, 0], [0, 0], [1, 1], [1, 1]])
    images, regions, side, _ = masks.shape
    first_cell = tf.reshape(tf.range(images * regions) * side * side, [images, regions])
    cells = tf.reshape(tf.cast(masks, tf.float32), [-1, 1])
    shapes = tf.fill([images, regions, 2], side)
    return _resample(cells, first_cell, shapes, boxes + 1, size, "align")[..., 0]


def _resample(
    cells: tf.Tensor,
    first_cell: tf.Tensor,
    shapes: tf.Tensor,
    boxes: tf.Tensor,
    size: int,
    pooling: Pooling,
) -> tf.Tensor:
    """cells: [cells, channels]; each region's map starts at `first_cell` and has `shapes`."""
    x0, y0, x1, y1 = tf.unstack(boxes[..., None], 4, axis=-2)
    rows, columns = tf.unstack(shapes[..., None], 2, axis=-2)
    y_index, y_weight = _taps(y0, y1, rows, size, pooling)
    x_index, x_weight = _taps(x0, x1, columns, size, pooling)
    y_index = first_cell[..., None, None] + y_index * columns[..., None]

    # Output cells are [..., side, side]; their taps are the last axis.
    def outer(y: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        taps = y.shape[-1]
        return tf.repeat(y, taps, -1)[:, :, :, None], tf.tile(x, [1, 1, 1, taps])[:, :, None]

    index, weight = tf.add(*outer(y_index, x_index)), tf.multiply(*outer(y_weight, x_weight))
    side, taps, channels = index.shape[2], index.shape[-1], cells.shape[-1]
    values = tf.gather(cells, tf.reshape(index, [-1, taps]))
    pooled = tf.matmul(tf.reshape(weight, [-1, 1, taps]), values)
    pooled = tf.reshape(pooled, [-1, side, side, channels])
    if pooling == "crop":
        pooled = tf.nn.max_pool2d(pooled, _SAMPLES, _SAMPLES, "VALID")
    return tf.reshape(pooled, [*boxes.shape[:2], size, size, channels])


def _taps(
    low: tf.Tensor, high: tf.Tensor, length: tf.Tensor, size: int, pooling: Pooling
) -> tuple[tf.Tensor, tf.Tensor]:
    """Along one axis, the cells that each output reads and their weights: [..., outputs, taps]."""
    points = size * _SAMPLES
    last = tf.cast(length - 1, tf.float32)
    if pooling == "align":
        position = low + (high - low) * (tf.range(points, dtype=tf.float32) + 0.5) / points - 0.5
        inside = (position >= -1) & (position <= last + 1)
    else:
        # There, the image's edges are the centres of the first and the last cell.
        position = (low + (high - low) * tf.linspace(0.0, 1.0, points)) * last / (last + 1)
        inside = (position >= -1e-4) & (position <= last + 1e-4)
    # A box that is not finite must still give valid indices: the loss reports it.
    position = tf.clip_by_value(tf.where(inside, position, 0.0), 0.0, last)
    before = tf.floor(position)
    index = tf.cast(tf.stack([before, tf.minimum(before + 1, last)], axis=-1), tf.int32)
    fraction = position - before
    weight = tf.stack([1 - fraction, fraction], axis=-1) * tf.cast(inside, tf.float32)[..., None]
    if pooling == "crop":
        return index, weight
    shape = [*index.shape[:2], size, 2 * _SAMPLES]
    return tf.reshape(index, shape), tf.reshape(weight, shape) / _SAMPLES
