"""Greedy non-maximum suppression over a batch, with fixed shapes.

TensorFlow's own op takes one box per loop iteration under XLA, which starves a GPU.
This one settles a tile of boxes at a time, with the same result.
"""

import tensorflow as tf

from hvd_detect.geometry.boxes import pairwise_iou
from hvd_detect.geometry.native import native_ops

_TILE = 256
_GROUPS_IN_A_ROW = 32


def non_max_suppression(
    boxes: tf.Tensor, valid: tf.Tensor, groups: tf.Tensor | None, max_iou: float, limit: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """boxes: [images, boxes, 4], best first; valid, groups: [images, boxes].

    Only boxes of one group suppress each other. Returns the indices of the first `limit`
    survivors and which of those are real, both [images, limit].
    """
    images, count = valid.shape
    if native := native_ops():
        boxes = boxes if groups is None else _apart(boxes, groups)
        places = tf.where(native.survivors(boxes, valid, max_iou, limit), tf.range(count), count)
        places = tf.pad(places, [[0, 0], [0, max(limit - count, 0)]], constant_values=count)
        kept = tf.cast(-tf.math.top_k(-tf.cast(places, tf.float32), limit).values, tf.int32)
        return tf.where(kept < count, kept, 0), kept < count
    tile = min(_TILE, max(count, 1))
    # One spare, empty box at `count`, where unused outputs point.
    padding = [[0, 0], [0, -count % tile + 1]]
    boxes, valid = tf.pad(boxes, [*padding, [0, 0]]), tf.pad(valid, padding)
    groups = None if groups is None else tf.pad(groups, padding)
    end = tf.reduce_max(tf.where(valid, tf.range(valid.shape[1]) + 1, 0))
    earlier = tf.range(tile)[:, None] < tf.range(tile)

    def clashes(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        a, b = (tf.gather(boxes, index, batch_dims=1) for index in (first, second))
        overlap = pairwise_iou(a, b) > max_iou
        if groups is None:
            return overlap
        a, b = (tf.gather(groups, index, batch_dims=1) for index in (first, second))
        return overlap & tf.equal(a[:, :, None], b[:, None])

    def settle_tile(start: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        index = tf.broadcast_to(start + tf.range(tile), [images, tile])
        alive = tf.gather(valid, index, batch_dims=1) & ~tf.reduce_any(clashes(index, kept), 2)
        survivors = tf.where(_greedy(alive, clashes(index, index) & earlier), index, count)
        return start + tile, -tf.math.top_k(-tf.concat([kept, survivors], 1), limit).values

    _, kept = tf.while_loop(
        lambda start, kept: (start < end) & tf.reduce_any(tf.equal(kept, count)),
        settle_tile,
        (tf.constant(0), tf.fill([images, limit], count)),
    )
    return tf.where(kept < count, kept, 0), kept < count


def _apart(boxes: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """Moves each group to a square of its own. In one row, the numbers would outgrow float32."""
    span = tf.reduce_max(boxes, [1, 2], keepdims=True) - tf.reduce_min(boxes, [1, 2], keepdims=True)
    place = tf.stack([groups % _GROUPS_IN_A_ROW, groups // _GROUPS_IN_A_ROW] * 2, -1)
    return boxes + tf.cast(place, tf.float32) * span


def _greedy(alive: tf.Tensor, suppresses: tf.Tensor) -> tf.Tensor:
    """The one set in which a box is kept exactly when no kept, earlier box suppresses it.

    Each round settles at least one more box; a handful of rounds is usual.
    """
    matrix = tf.cast(suppresses, tf.float32)

    def refine(keep: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        refined = alive & (tf.matmul(tf.cast(keep, tf.float32)[:, None], matrix)[:, 0] < 0.5)
        return refined, tf.reduce_any(refined ^ keep)

    return tf.while_loop(lambda _, changed: changed, refine, (alive, tf.constant(True)))[0]
