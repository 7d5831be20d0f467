"""Decides, for each anchor or proposal, which object it stands for, if any."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops

# Objects are compared this many at a time, which bounds memory on crowded images.
_CHUNK = 128
# Overlaps that are equal on paper differ in their last bits, and differently under XLA.
_TIE = 1e-5


class Matches(NamedTuple):
    """Each is [images, candidates]. What is neither object nor background is left out."""

    slot: tf.Tensor
    is_object: tf.Tensor
    is_background: tf.Tensor


def match(
    candidates: tf.Tensor,
    boxes: tf.Tensor,
    is_object: tf.Tensor,
    is_ignored: tf.Tensor,
    thresholds: tuple[float, float],
    rescue: bool,
) -> Matches:
    """candidates: [images or 1, candidates, 4]; boxes: [images, slots, 4].

    A candidate is background below the first IoU threshold and an object from the second up.
    With `rescue`, each object's best candidates are objects whatever their IoU.
    One that lies mostly inside an ignored box is never background.
    """
    shape = [boxes.shape[0], candidates.shape[1]]
    best_iou, best_slot = tf.zeros(shape), tf.zeros(shape, tf.int32)
    rescued, covered = tf.zeros(shape, tf.bool), tf.zeros(shape)
    candidates = candidates[:, None]
    for start in range(0, boxes.shape[1], _CHUNK):
        with tf.control_dependencies([best_slot, rescued, covered]):
            chunk, objects, ignored = (
                each[:, start : start + _CHUNK, None] for each in (boxes, is_object, is_ignored)
            )
        # [images, slots, candidates]: the long axis last, where CPUs vectorise.
        shared = box_ops.intersection(chunk, candidates)
        ious = box_ops.iou(chunk, candidates, shared * tf.cast(objects, tf.float32))
        chunk_iou = tf.reduce_max(ious, axis=1)
        chunk_slot = start + tf.argmax(ious, axis=1, output_type=tf.int32)
        best_slot = tf.where(chunk_iou > best_iou, chunk_slot, best_slot)
        best_iou = tf.maximum(best_iou, chunk_iou)
        covered = tf.maximum(covered, tf.reduce_max(shared * tf.cast(ignored, tf.float32), axis=1))
        if rescue:
            object_best = tf.reduce_max(ious, axis=2, keepdims=True)
            rescued |= tf.reduce_max(ious - object_best * (1 - _TIE), axis=1) > 0

    matched = (best_iou >= thresholds[1]) | rescued
    in_ignored = covered > 0.5 * box_ops.area(candidates[:, 0])
    return Matches(best_slot, matched, (best_iou < thresholds[0]) & ~matched & ~in_ignored)
