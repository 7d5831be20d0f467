"""Loss functions that several detectors share. None of them reduces over images."""

from typing import Literal

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops


def binary_loss(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Element-wise cross-entropy. Unlike TensorFlow's, it has no branch to lose a NaN in."""
    return tf.nn.softplus(logits) - logits * targets


def focal_loss(logits: tf.Tensor, targets: tf.Tensor, gamma: float) -> tf.Tensor:
    """Element-wise. With targets between 0 and 1, it is the quality focal loss."""
    error = tf.sigmoid(logits) - targets
    focus = tf.square(error) if gamma == 2 else tf.abs(error) ** gamma
    return focus * binary_loss(logits, targets)


def box_loss(
    kind: Literal["l1", "giou"],
    codes: tf.Tensor,
    references: tf.Tensor,
    targets: tf.Tensor,
    weights: box_ops.CoderWeights,
) -> tf.Tensor:
    """Predicted codes, the boxes that they refine and the true boxes: [..., 4] -> [...]."""
    if kind == "l1":
        return tf.reduce_sum(tf.abs(codes - box_ops.encode(targets, references, weights)), -1)
    return 1 - box_ops.generalized_iou(box_ops.decode(codes, references, weights), targets)


def sum_where(chosen: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """[images, n] and [images, n] -> [images]"""
    return tf.reduce_sum(values * tf.cast(chosen, tf.float32), axis=1)


def count(chosen: tf.Tensor) -> tf.Tensor:
    """[images, n] -> [images]"""
    return tf.reduce_sum(tf.cast(chosen, tf.float32), axis=1)
