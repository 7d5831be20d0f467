"""Greedy non-maximum suppression over a batch, with fixed shapes.

TensorFlow's own op takes one box per loop iteration under XLA, which starves a GPU.
This one settles a tile of boxes at a time, with the same result.
"""

import tensorflow as tf

from hvd_detect.geometry.boxes import pairwise_iou
from hvd_detect.geometry.native import NativeOps, native_ops

_TILE = 256
_GROUPS_IN_A_ROW = 32


def non_max_suppression(
    boxes: tf.Tensor, valid: tf.Tensor, groups: tf.Tensor | None, max_iou: float, limit: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Drops each box whose IoU with a better, kept box of its group is above `max_iou`.

    boxes: [images, boxes, 4], best first; valid, groups: [images, boxes].
    Returns the indices of the first `limit` survivors, and which of those indices are real and
    not padding. Both are [images, limit].
    """
    count = valid.shape[1]
    if native := native_ops():
        kept = _by_native_op(native, boxes, valid, groups, max_iou, limit)
    else:
        kept = _by_tiles(boxes, valid, groups, max_iou, limit)
    return tf.where(kept < count, kept, 0), kept < count


def _by_native_op(
    native: NativeOps,
    boxes: tf.Tensor,
    valid: tf.Tensor,
    groups: tf.Tensor | None,
    max_iou: float,
    limit: int,
) -> tf.Tensor:
    """The survivors' indices, [images, limit], padded with the number of boxes."""
    count = valid.shape[1]
    if groups is not None:
        boxes = _move_groups_apart(boxes, groups)
    survives = native.survivors(boxes, valid, max_iou, limit)
    indices = tf.where(survives, tf.range(count), count)
    indices = tf.pad(indices, [[0, 0], [0, max(limit - count, 0)]], constant_values=count)
    return tf.cast(_smallest(tf.cast(indices, tf.float32), limit), tf.int32)


def _by_tiles(
    boxes: tf.Tensor, valid: tf.Tensor, groups: tf.Tensor | None, max_iou: float, limit: int
) -> tf.Tensor:
    """The survivors' indices, [images, limit], padded with the number of boxes."""
    images, count = valid.shape
    tile = min(_TILE, max(count, 1))
    # The padding fills the last tile, and leaves an empty box at `count` for unused outputs.
    padding = [[0, 0], [0, -count % tile + 1]]
    boxes = tf.pad(boxes, [*padding, [0, 0]])
    valid = tf.pad(valid, padding)
    if groups is not None:
        groups = tf.pad(groups, padding)
    end = tf.reduce_max(tf.where(valid, tf.range(valid.shape[1]) + 1, 0))
    is_earlier = tf.range(tile)[:, None] < tf.range(tile)

    def overlap(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Which boxes exclude each other: indices [images, n] and [images, m] -> [images, n, m]"""
        first_boxes = tf.gather(boxes, first, batch_dims=1)
        second_boxes = tf.gather(boxes, second, batch_dims=1)
        is_too_close = pairwise_iou(first_boxes, second_boxes) > max_iou
        if groups is None:
            return is_too_close
        first_groups = tf.gather(groups, first, batch_dims=1)
        second_groups = tf.gather(groups, second, batch_dims=1)
        return is_too_close & tf.equal(first_groups[:, :, None], second_groups[:, None])

    def is_unfinished(start: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        """Whether boxes are left, and some image has room for more."""
        return (start < end) & tf.reduce_any(tf.equal(kept, count))

    def settle_tile(start: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        indices = tf.broadcast_to(start + tf.range(tile), [images, tile])
        is_valid = tf.gather(valid, indices, batch_dims=1)
        alive = is_valid & ~tf.reduce_any(overlap(indices, kept), 2)
        suppresses = overlap(indices, indices) & is_earlier
        survivors = tf.where(_suppress_greedily(alive, suppresses), indices, count)
        return start + tile, _smallest(tf.concat([kept, survivors], 1), limit)

    _, kept = tf.while_loop(
        is_unfinished, settle_tile, (tf.constant(0), tf.fill([images, limit], count))
    )
    return kept


def _smallest(values: tf.Tensor, count: int) -> tf.Tensor:
    """The smallest values in rising order: [images, n] -> [images, count]"""
    return -tf.math.top_k(-values, count).values


def _move_groups_apart(boxes: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """Moves each group's boxes to a square of their own, so that no two groups overlap.

    boxes: [images, boxes, 4]; groups: [images, boxes]. The squares form a grid, because the
    coordinates of a single row would outgrow the precision of float32.
    """
    span = tf.reduce_max(boxes, [1, 2], keepdims=True) - tf.reduce_min(boxes, [1, 2], keepdims=True)
    column = groups % _GROUPS_IN_A_ROW
    row = groups // _GROUPS_IN_A_ROW
    square = tf.stack([column, row, column, row], -1)
    return boxes + tf.cast(square, tf.float32) * span


def _suppress_greedily(alive: tf.Tensor, suppresses: tf.Tensor) -> tf.Tensor:
    """Finds the one set in which a box is kept exactly when no kept, earlier box suppresses it.

    alive: [images, tile]; suppresses: [images, tile, tile] -> bool [images, tile]
    Each round settles at least one more box, and a handful of rounds is usual.
    """
    matrix = tf.cast(suppresses, tf.float32)

    def refine(keep: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        suppressors = tf.matmul(tf.cast(keep, tf.float32)[:, None], matrix)[:, 0]
        refined = alive & (suppressors < 0.5)
        return refined, tf.reduce_any(refined ^ keep)

    keep, _ = tf.while_loop(lambda _, changed: changed, refine, (alive, tf.constant(True)))
    return keep
