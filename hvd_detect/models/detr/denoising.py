"""Contrastive denoising (Zhang et al., 2023): extra queries start from disturbed ground truth.

The original sizes its groups by the fullest image of a rank's batch. Here each image fills a fixed
number of places with as many groups as its own objects allow, so the ranks have no say.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.models.detr.set_loss import GroundTruth
from hvd_detect.nn.context import ForwardContext

# The numbers that tell these random draws from the others of an image's seed.
_ORDER_DRAW = 2
_NOISE_DRAW = 3
# The chance that a query gets a random class.
_RELABELLED = 0.25


class Denoising(NamedTuple):
    """The denoising queries: the positives, and then as many negatives."""

    labels: tf.Tensor  # [images, queries]
    boxes: tf.Tensor  # [images, queries, 4]
    slots: tf.Tensor  # [images, queries]: the slot of a positive's object, or -1
    group: tf.Tensor  # [images, queries]: each query's group, or -1 where the place is empty
    groups: tf.Tensor  # [images]: how often each object is repeated

    def is_seen(self, ordinary: int) -> tf.Tensor:
        """Who attends to whom, among these queries and then the ordinary ones: [images, all, all].

        Everyone sees the ordinary queries. Only its own group sees one that holds an answer.
        """
        group = tf.pad(self.group, [[0, 0], [0, ordinary]], constant_values=-1)
        is_ordinary = tf.range(group.shape[1]) >= self.group.shape[1]
        is_same_group = (group[:, :, None] == group[:, None]) & (group[:, None] >= 0)
        return is_ordinary | is_same_group


def disturb(truth: GroundTruth, classes: int, pairs: int, context: ForwardContext) -> Denoising:
    """Makes up to `pairs` positives, and as many negatives, from each image's objects.

    An image with more objects than that gives a random sample of them.
    """
    images, slots = truth.labels.shape
    priority = tf.where(truth.is_object, context.uniform(slots, _ORDER_DRAW), -1.0)
    order = tf.math.top_k(priority, min(slots, pairs)).indices
    objects = tf.reduce_sum(tf.cast(truth.is_object, tf.int32), 1, keepdims=True)
    objects = tf.minimum(objects, pairs)
    # Each group holds every object once. The places after the last whole group stay empty.
    group_size = tf.maximum(objects, 1)
    groups = pairs // group_size
    place = tf.tile(tf.range(pairs), [2])
    is_real = place < groups * objects
    chosen = tf.gather(order, place % group_size, batch_dims=1)
    boxes, labels = truth.of_queries(chosen)

    draws = tf.reshape(context.uniform(2 * pairs * 6, _NOISE_DRAW), [images, 2 * pairs, 6])
    edge_draws = draws[..., :4]
    class_draws = draws[..., 4]
    is_relabelled = draws[..., 5] < _RELABELLED
    random_labels = tf.minimum(tf.cast(class_draws * classes, tf.int32), classes - 1)
    # A positive's edges move by up to half a side, and a negative's by a half to a whole.
    is_negative = tf.range(2 * pairs) >= pairs
    shifts = 2 * edge_draws - 1
    shifts += tf.sign(shifts) * tf.cast(is_negative, tf.float32)[:, None]
    sides = tf.tile(boxes[..., 2:], [1, 1, 2])
    corners = box_ops.to_corners(boxes) + shifts * sides / 2
    return Denoising(
        labels=tf.where(is_relabelled, random_labels, labels),
        boxes=tf.abs(box_ops.to_centres(tf.clip_by_value(corners, 0, 1))),
        slots=tf.where(is_real & ~is_negative, chosen, -1),
        group=tf.where(is_real, place // group_size, -1),
        groups=tf.cast(groups[:, 0], tf.float32),
    )
