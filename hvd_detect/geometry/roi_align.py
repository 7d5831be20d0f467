"""Pools regions of feature maps by bilinear sampling, in ops that XLA can compile."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import Pooling
from hvd_detect.geometry.boxes import area
from hvd_detect.geometry.shapes import image_count, reshaped
from hvd_detect.geometry.xla import is_compiling

# Sample points per output cell and axis.
_SAMPLES = 2
# Up to here, multiplying whole maps is faster than gathering cells, whose gradient is a scatter.
_MOST_CELLS_MULTIPLIED = 4096


class _Taps(NamedTuple):
    """Along one axis, the cells that each output reads: [images, regions, outputs, taps]."""

    index: tf.Tensor
    weight: tf.Tensor

    def as_matrix(self, cells: int, shift: tf.Tensor | int) -> tf.Tensor:
        """[images, regions, outputs, cells], with each tap's index moved by `shift`."""
        return tf.reduce_sum(tf.one_hot(self.index + shift, cells) * self.weight[..., None], -2)


def pool_regions(
    features: Mapping[int, tf.Tensor],
    boxes: tf.Tensor,
    size: int,
    stride_16_size: float,
    pooling: Pooling = "align",
) -> tf.Tensor:
    """features: {level: [images, rows, columns, channels]}; boxes: [images, regions, 4].

    Each box reads the level that suits its size. Returns [images, regions, size, size, channels].
    `align` is RoIAlign, with half-pixel centres; `align_v1` is torchvision's, without. `crop` is
    the Object Detection API's crop_and_resize to twice the size, then a max-pool; `plain_crop` goes
    straight to the size.
    """
    levels = sorted(features)
    # The gradient adds hundreds of taps into one cell, which 16 bits cannot count.
    maps = [tf.cast(features[level], tf.float32) for level in levels]
    growth = tf.sqrt(tf.maximum(area(boxes), 1e-6)) / stride_16_size
    level = tf.floor(4 + tf.math.log(growth) / np.log(2) + 1e-6)
    level = tf.clip_by_value(level, levels[0], levels[-1])
    choice = tf.cast(level, tf.int32) - levels[0]

    x0, y0, x1, y1 = tf.unstack((boxes / tf.pow(2.0, level)[..., None])[..., None], 4, axis=-2)
    rows, columns = ([each.shape[axis] for each in maps] for axis in (1, 2))
    down = _taps(y0, y1, tf.gather(rows, choice)[..., None], size, pooling)
    across = _taps(x0, x1, tf.gather(columns, choice)[..., None], size, pooling)
    few_cells = sum(rows) * columns[0] <= _MOST_CELLS_MULTIPLIED
    # XLA never holds all gathered cells at once, while the products can take gigabytes.
    pooled = (_by_products if few_cells and not is_compiling() else _by_gathers)(
        maps, choice, down, across
    )
    pooled = tf.reshape(pooled, [-1, *[down.index.shape[2]] * 2, maps[0].shape[-1]])
    if pooling == "crop":
        pooled = tf.nn.max_pool2d(pooled, _SAMPLES, _SAMPLES, "VALID")
    images = boxes.shape[0] or -1
    pooled = tf.reshape(pooled, [images, boxes.shape[1], size, size, maps[0].shape[-1]])
    return tf.cast(pooled, features[levels[0]].dtype)


def pool_by_position(maps: tf.Tensor, boxes: tf.Tensor, bins: int, points: int) -> tf.Tensor:
    """The mean over each box's parts, where each part reads its own group of channels.

    maps: [images, rows, columns, bins * bins * values]; boxes: [images, regions, 4], in cells.
    Returns float32 [all regions, values]. A part is sampled as by `plain_crop`.
    """
    (rows, columns), steps = maps.shape[1:3], tf.range(bins, dtype=tf.float32)

    def along(axis: int, length: int) -> tf.Tensor:
        """[images, bins, regions, length]"""
        side = (boxes[..., axis + 2] - boxes[..., axis])[:, None] / bins
        low = boxes[..., axis][:, None] + steps[:, None] * side
        taps = _taps(low[..., None], (low + side)[..., None], length, points, "plain_crop")
        return tf.reduce_mean(taps.as_matrix(length, 0), -2)

    down, across = along(1, rows), along(0, columns)
    weights = tf.repeat(down, bins, 1)[..., None] * tf.tile(across, [1, bins, 1, 1])[..., None, :]
    weights = reshaped(weights, [bins * bins, boxes.shape[1], -1])
    by_part = reshaped(tf.cast(maps, tf.float32), [rows * columns, bins * bins, -1])
    pooled = tf.reduce_mean(tf.matmul(weights, tf.transpose(by_part, [0, 2, 1, 3])), 1)
    return tf.reshape(pooled, [-1, pooled.shape[-1]])


def crop_masks(masks: tf.Tensor, slots: tf.Tensor, boxes: tf.Tensor, size: int) -> tf.Tensor:
    """masks: [images, slots, side, side]; slots: [images, regions]; boxes: in mask pixels.

    Returns [images, regions, size, size], zero outside each mask.
    """
    side = masks.shape[-1]
    # As if there were a border of zeros, or a mask's edge would be repeated beyond it.
    x0, y0, x1, y1 = tf.unstack(boxes[..., None] + 1, 4, axis=-2)
    down, across = (
        _taps(*ends, side + 2, size, "align").as_matrix(side, -1) for ends in ((y0, y1), (x0, x1))
    )
    chosen = tf.cast(tf.gather(masks, slots, batch_dims=1), tf.float32)
    return tf.matmul(tf.matmul(down, chosen), across, transpose_b=True)


def _by_products(maps: list[tf.Tensor], choice: tf.Tensor, down: _Taps, across: _Taps) -> tf.Tensor:
    """Pools by products: with the maps one above the other, a matrix resamples each axis."""
    width, channels = maps[0].shape[2:]
    regions, side = down.index.shape[1:3]
    stacked = tf.concat(
        [tf.pad(x, [[0, 0], [0, 0], [0, width - x.shape[2]], [0, 0]]) for x in maps], 1
    )
    starts = np.cumsum([0, *(each.shape[1] for each in maps)], dtype=np.int32)
    rows = down.as_matrix(starts[-1], tf.gather(starts, choice)[..., None, None])
    strips = tf.matmul(
        reshaped(rows, [regions * side, starts[-1]]), reshaped(stacked, [-1, width * channels])
    )
    columns = tf.repeat(across.as_matrix(width, 0), side, axis=1)
    strips = tf.reshape(strips, [-1, width, channels])
    return tf.matmul(tf.reshape(columns, [-1, side, width]), strips)


def _by_gathers(maps: list[tf.Tensor], choice: tf.Tensor, down: _Taps, across: _Taps) -> tf.Tensor:
    """Pools by gathers: with all cells in one list, each output gathers those that it reads."""
    images, channels = image_count(maps[0]), maps[0].shape[-1]
    cells = tf.concat([reshaped(each, [-1, channels]) for each in maps], axis=1)
    starts = np.cumsum([0, *(x.shape[1] * x.shape[2] for x in maps)], dtype=np.int32)
    first_cell = tf.gather(starts, choice) + tf.range(images)[:, None] * starts[-1]
    widths = tf.gather([each.shape[2] for each in maps], choice)
    row_starts = first_cell[..., None, None] + down.index * widths[..., None, None]

    # Output cells are [..., side, side]; their taps are the last axis.
    def outer(y: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        taps = y.shape[-1]
        return tf.repeat(y, taps, -1)[:, :, :, None], tf.tile(x, [1, 1, 1, taps])[:, :, None]

    index = tf.add(*outer(row_starts, across.index))
    weight, taps = tf.multiply(*outer(down.weight, across.weight)), index.shape[-1]
    values = tf.gather(tf.reshape(cells, [-1, channels]), tf.reshape(index, [-1, taps]))
    return tf.matmul(tf.reshape(weight, [-1, 1, taps]), values)


def _taps(low: tf.Tensor, high: tf.Tensor, length: tf.Tensor, size: int, pooling: Pooling) -> _Taps:
    if pooling == "align_v1":
        return _taps(low + 0.5, tf.maximum(high, low + 1) + 0.5, length, size, "align")
    points = size * (1 if pooling == "plain_crop" else _SAMPLES)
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
    if pooling != "align":
        return _Taps(index, weight)
    shape = [-1, size, 2 * _SAMPLES]
    return _Taps(reshaped(index, shape), reshaped(weight, shape) / _SAMPLES)
