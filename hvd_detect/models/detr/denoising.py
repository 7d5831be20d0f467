"""Contrastive denoising (Zhang et al., 2023): extra queries start from disturbed ground truth.

The original sizes its groups by the fullest image of a rank's batch. Here each image fills a fixed
number of places with as many groups as its own objects allow, so the ranks have no say.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.models.detr.set_loss import GroundTruth
from hvd_detect.nn.context import ForwardContext

_ORDER_DRAW, _NOISE_DRAW = 2, 3
_RELABELLED = 0.25  # the chance of a random class


class Denoising(NamedTuple):
    """Positives, and then as many negatives. Each is [images, queries, ...], but for `groups`."""

    labels: tf.Tensor
    boxes: tf.Tensor
    slots: tf.Tensor  # of a positive's object, or -1
    group: tf.Tensor  # a query's own, or -1 where the place is empty
    groups: tf.Tensor  # [images]: how often each object is repeated

    def is_seen(self, ordinary: int) -> tf.Tensor:
        """Who attends to whom, among these queries and then the ordinary ones: [images, all, all].

        Everyone sees the ordinary queries. Only its own group sees one that holds an answer.
        """
        group = tf.pad(self.group, [[0, 0], [0, ordinary]], constant_values=-1)
        is_ordinary = tf.range(group.shape[1]) >= self.group.shape[1]
        return is_ordinary | ((group[:, :, None] == group[:, None]) & (group[:, None] >= 0))


def disturb(truth: GroundTruth, classes: int, pairs: int, context: ForwardContext) -> Denoising:
    """Up to `pairs` positives and negatives for each image. A fuller one gives a sample."""
    images, slots = truth.labels.shape
    priority = tf.where(truth.is_object, context.uniform(slots, _ORDER_DRAW), -1.0)
    order = tf.math.top_k(priority, min(slots, pairs)).indices
    objects = tf.minimum(tf.reduce_sum(tf.cast(truth.is_object, tf.int32), 1, True), pairs)
    period, place = tf.maximum(objects, 1), tf.tile(tf.range(pairs), [2])
    is_real = place < pairs // period * objects
    chosen = tf.gather(order, place % period, batch_dims=1)
    boxes, labels = truth.of_queries(chosen)

    draws = tf.reshape(context.uniform(2 * pairs * 6, _NOISE_DRAW), [images, 2 * pairs, 6])
    random_labels = tf.minimum(tf.cast(draws[..., 4] * classes, tf.int32), classes - 1)
    labels = tf.where(draws[..., 5] < _RELABELLED, random_labels, labels)
    # A positive's edges move by up to half a side, and a negative's by a half to a whole.
    is_negative, shifts = tf.range(2 * pairs) >= pairs, 2 * draws[..., :4] - 1
    shifts += tf.sign(shifts) * tf.cast(is_negative, tf.float32)[:, None]
    corners = box_ops.to_corners(boxes) + shifts * tf.tile(boxes[..., 2:], [1, 1, 2]) / 2
    return Denoising(
        labels,
        tf.abs(box_ops.to_centres(tf.clip_by_value(corners, 0, 1))),
        tf.where(is_real & ~is_negative, chosen, -1),
        tf.where(is_real, place // period, -1),
        tf.cast(pairs // period[:, 0], tf.float32),
    )
