"""Pools regions of feature maps by bilinear sampling, in ops that XLA can compile."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import Pooling
from hvd_detect.geometry.boxes import area
from hvd_detect.geometry.shapes import image_count, reshaped
from hvd_detect.system.tf_internals import is_compiling

# Each output cell is sampled at this many points along each axis.
_SAMPLES = 2
# Up to this many cells, multiplying whole maps beats gathering, whose gradient is a scatter.
_MOST_CELLS_MULTIPLIED = 4096


class _Taps(NamedTuple):
    """The cells that each output reads along one axis, and their weights.

    Both fields are [images, regions, outputs, taps].
    """

    index: tf.Tensor
    weight: tf.Tensor

    def as_matrix(self, cells: int, shift: tf.Tensor | int) -> tf.Tensor:
        """The taps as dense weights, [images, regions, outputs, cells], moved by `shift` cells."""
        return tf.reduce_sum(tf.one_hot(self.index + shift, cells) * self.weight[..., None], -2)


def pool_regions(
    features: Mapping[int, tf.Tensor],
    boxes: tf.Tensor,
    size: int,
    stride_16_size: float,
    pooling: Pooling = "align",
) -> tf.Tensor:
    """Pools each box from the level that suits its size: [images, regions, size, size, channels].

    features: {level: [images, rows, columns, channels]}.
    boxes: [images, regions, 4].
    stride_16_size: a box with this side reads level 4, and each doubling goes one level up.
    pooling: `align` is RoIAlign with half-pixel centres, and `align_v1` is torchvision's without
        them. `crop` is the Object Detection API's crop_and_resize to twice the size, followed by a
        max-pool. `plain_crop` resizes straight to the size.
    """
    levels = sorted(features)
    # The gradient adds hundreds of taps into one cell, which 16 bits cannot count.
    maps = [tf.cast(features[level], tf.float32) for level in levels]
    channels = maps[0].shape[-1]
    relative_side = tf.sqrt(tf.maximum(area(boxes), 1e-6)) / stride_16_size
    level = tf.floor(4 + tf.math.log(relative_side) / np.log(2) + 1e-6)
    level = tf.clip_by_value(level, levels[0], levels[-1])
    map_index = tf.cast(level, tf.int32) - levels[0]

    boxes_in_cells = boxes / tf.pow(2.0, level)[..., None]
    x0, y0, x1, y1 = tf.unstack(boxes_in_cells[..., None], 4, axis=-2)
    heights = [each.shape[1] for each in maps]
    widths = [each.shape[2] for each in maps]
    y_taps = _taps(y0, y1, tf.gather(heights, map_index)[..., None], size, pooling)
    x_taps = _taps(x0, x1, tf.gather(widths, map_index)[..., None], size, pooling)

    has_few_cells = sum(heights) * widths[0] <= _MOST_CELLS_MULTIPLIED
    # XLA never holds all gathered cells at once, while the products can take gigabytes.
    if has_few_cells and not is_compiling():
        pooled = _by_products(maps, map_index, y_taps, x_taps)
    else:
        pooled = _by_gathers(maps, map_index, y_taps, x_taps)
    side = y_taps.index.shape[2]
    pooled = tf.reshape(pooled, [-1, side, side, channels])
    if pooling == "crop":
        pooled = tf.nn.max_pool2d(pooled, _SAMPLES, _SAMPLES, "VALID")
    images = boxes.shape[0] or -1
    pooled = tf.reshape(pooled, [images, boxes.shape[1], size, size, channels])
    return tf.cast(pooled, features[levels[0]].dtype)


def pool_by_position(maps: tf.Tensor, boxes: tf.Tensor, bins: int, points: int) -> tf.Tensor:
    """R-FCN's position-sensitive pooling: the mean over a box's bins, each from its own channels.

    maps: [images, rows, columns, bins * bins * values]; boxes: [images, regions, 4], in cells.
    Returns float32 [images * regions, values]. Each bin is sampled at `points` points along each
    axis, as by `plain_crop`.
    """
    rows, columns = maps.shape[1:3]
    bin_numbers = tf.range(bins, dtype=tf.float32)

    def weights_along(axis: int, length: int) -> tf.Tensor:
        """Each cell's weight in each bin, along x (0) or y (1): [images, bins, regions, length]."""
        bin_side = (boxes[..., axis + 2] - boxes[..., axis])[:, None] / bins
        low = boxes[..., axis][:, None] + bin_numbers[:, None] * bin_side
        taps = _taps(low[..., None], (low + bin_side)[..., None], length, points, "plain_crop")
        return tf.reduce_mean(taps.as_matrix(length, 0), -2)

    y_weights = weights_along(1, rows)
    x_weights = weights_along(0, columns)
    # Their outer product is [images, bins * bins, regions, rows, columns].
    y_weights = tf.repeat(y_weights, bins, 1)[..., None]
    x_weights = tf.tile(x_weights, [1, bins, 1, 1])[..., None, :]
    weights = reshaped(y_weights * x_weights, [bins * bins, boxes.shape[1], -1])
    cells = reshaped(tf.cast(maps, tf.float32), [rows * columns, bins * bins, -1])
    cells_by_bin = tf.transpose(cells, [0, 2, 1, 3])
    pooled = tf.reduce_mean(tf.matmul(weights, cells_by_bin), 1)
    return tf.reshape(pooled, [-1, pooled.shape[-1]])


def crop_masks(masks: tf.Tensor, slots: tf.Tensor, boxes: tf.Tensor, size: int) -> tf.Tensor:
    """Crops each region's box out of the mask in that region's slot.

    masks: [images, slots, side, side]; slots: [images, regions];
    boxes: [images, regions, 4], in the mask's pixels.
    Returns [images, regions, size, size], which is zero outside each mask.
    """
    side = masks.shape[-1]
    # The taps assume a border of zeros, without which a mask's edge would be repeated beyond it.
    x0, y0, x1, y1 = tf.unstack(boxes[..., None] + 1, 4, axis=-2)
    y_weights = _taps(y0, y1, side + 2, size, "align").as_matrix(side, shift=-1)
    x_weights = _taps(x0, x1, side + 2, size, "align").as_matrix(side, shift=-1)
    region_masks = tf.cast(tf.gather(masks, slots, batch_dims=1), tf.float32)
    return tf.matmul(tf.matmul(y_weights, region_masks), x_weights, transpose_b=True)


def _by_products(
    maps: list[tf.Tensor], map_index: tf.Tensor, y_taps: _Taps, x_taps: _Taps
) -> tf.Tensor:
    """Pools by stacking the maps one above the other, and resampling each axis with a matrix.

    map_index: [images, regions]. Returns [images * regions * side, side, channels].
    """
    width, channels = maps[0].shape[2:]
    regions, side = y_taps.index.shape[1:3]
    widened = [tf.pad(each, [[0, 0], [0, 0], [0, width - each.shape[2]], [0, 0]]) for each in maps]
    stacked = tf.concat(widened, 1)
    first_rows = np.cumsum([0, *(each.shape[1] for each in maps)], dtype=np.int32)
    height = first_rows[-1]

    y_weights = y_taps.as_matrix(height, shift=tf.gather(first_rows, map_index)[..., None, None])
    y_weights = reshaped(y_weights, [regions * side, height])
    strips = tf.matmul(y_weights, reshaped(stacked, [-1, width * channels]))
    x_weights = tf.repeat(x_taps.as_matrix(width, shift=0), side, axis=1)
    strips = tf.reshape(strips, [-1, width, channels])
    return tf.matmul(tf.reshape(x_weights, [-1, side, width]), strips)


def _by_gathers(
    maps: list[tf.Tensor], map_index: tf.Tensor, y_taps: _Taps, x_taps: _Taps
) -> tf.Tensor:
    """Pools by putting all cells in one list, from which each output gathers those that it reads.

    map_index: [images, regions]. Returns [images * regions * side * side, 1, channels].
    """
    images = image_count(maps[0])
    channels = maps[0].shape[-1]
    cells = tf.concat([reshaped(each, [-1, channels]) for each in maps], axis=1)
    map_starts = np.cumsum([0, *(each.shape[1] * each.shape[2] for each in maps)], dtype=np.int32)
    cells_per_image = map_starts[-1]
    first_cell = tf.gather(map_starts, map_index) + tf.range(images)[:, None] * cells_per_image
    widths = tf.gather([each.shape[2] for each in maps], map_index)
    row_starts = first_cell[..., None, None] + y_taps.index * widths[..., None, None]

    def all_pairs(y: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Spreads both axes' taps, to broadcast to [images, regions, side, side, taps * taps]."""
        taps = y.shape[-1]
        return tf.repeat(y, taps, -1)[:, :, :, None], tf.tile(x, [1, 1, 1, taps])[:, :, None]

    index = tf.add(*all_pairs(row_starts, x_taps.index))
    weight = tf.multiply(*all_pairs(y_taps.weight, x_taps.weight))
    taps = index.shape[-1]
    values = tf.gather(tf.reshape(cells, [-1, channels]), tf.reshape(index, [-1, taps]))
    return tf.matmul(tf.reshape(weight, [-1, 1, taps]), values)


def _taps(low: tf.Tensor, high: tf.Tensor, length: tf.Tensor, size: int, pooling: Pooling) -> _Taps:
    """The bilinear taps along one axis, for regions that reach from `low` to `high`, in cells.

    low, high: [images, regions, 1]. `length` is the map's side, and broadcasts to that shape.
    There are `size` outputs, or twice as many for `crop`, which max-pools them afterwards.
    """
    if pooling == "align_v1":
        return _taps(low + 0.5, tf.maximum(high, low + 1) + 0.5, length, size, "align")
    points = size if pooling == "plain_crop" else size * _SAMPLES
    last = tf.cast(length - 1, tf.float32)
    if pooling == "align":
        position = low + (high - low) * (tf.range(points, dtype=tf.float32) + 0.5) / points - 0.5
        inside = (position >= -1) & (position <= last + 1)
    else:
        # For crop_and_resize, the image's edges are the centres of the first and the last cell.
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
    # RoIAlign averages an output's samples, so the taps of all of them become that output's.
    shape = [-1, size, 2 * _SAMPLES]
    return _Taps(reshaped(index, shape), reshaped(weight, shape) / _SAMPLES)
