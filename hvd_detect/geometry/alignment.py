"""Task-aligned assignment (Feng et al., 2021): an object's positives are the cells that already
name it and fit it best. So every object has as many, whatever its size and shape.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.matching import CHUNK, TIE, first_true, fold_over_slots

_TINY = 1e-30


class Assignment(NamedTuple):
    """Each cell's task, [images, cells]."""

    slot: tf.Tensor  # of its ground-truth box
    # What its score is to learn. An object's best cell has the best IoU that any of them reaches,
    # the others have less, and negatives have zero.
    quality: tf.Tensor


def assign(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    centres: tf.Tensor,
    ground_truth: tuple[tf.Tensor, tf.Tensor, tf.Tensor],
    positives: int,
    powers: tuple[float, float],
    least_side: float,
) -> Assignment:
    """boxes: [images, cells, 4] and scores: [images, cells, classes], as predicted.

    centres: [cells, 2]. ground_truth: a batch's boxes, labels and is_object. A cell's alignment is
    its score and its IoU, raised to these `powers`. Only cells inside an object can be its
    positives, for which a narrow object counts as `least_side` wide. A cell that two objects
    choose goes to the one that it fits better.
    """
    true_boxes, labels, is_object = ground_truth
    # [images, slots, cells]: the long axis last, where CPUs vectorise.
    edges, areas = tf.unstack(boxes[:, None], 4, axis=-1), box_ops.area(boxes)[:, None]
    by_class = tf.transpose(tf.math.log(scores + _TINY), [0, 2, 1])
    labels = tf.pad(labels, [[0, 0], [0, -labels.shape[1] % CHUNK]])
    count = min(positives, centres.shape[0])

    def add(found: tuple[tf.Tensor, Assignment], start: tf.Tensor, chunk: tf.Tensor) -> object:
        shared = box_ops.intersection_of_edges(tf.unstack(chunk, 4, axis=-1), edges)
        ious = shared / tf.maximum(box_ops.area(chunk) + areas - shared, 1e-6)
        of_label = tf.gather(labels, start + tf.range(CHUNK), axis=1)
        log_scores = tf.gather(by_class, of_label, batch_dims=1)
        alignment = tf.exp(powers[0] * log_scores + powers[1] * tf.math.log(ious + _TINY))
        alignment *= _ones_inside(centres, chunk, least_side)
        least = tf.math.top_k(alignment, count).values[..., -1:]
        chosen = tf.cast(alignment > least * (1 - TIE), tf.float32)
        ious, alignment = ious * chosen, alignment * chosen
        best_iou, best = (tf.reduce_max(x, 2, keepdims=True) for x in (ious, alignment))
        quality = alignment * (best_iou / (best + _TINY))

        iou = tf.reduce_max(ious, 1)
        winner = first_true(ious >= iou[:, None], axis=1)
        quality = tf.reduce_sum(quality * tf.one_hot(winner, CHUNK, axis=1), 1)
        earlier_iou, earlier = found
        is_better = iou > earlier_iou
        return tf.maximum(iou, earlier_iou), Assignment(
            tf.where(is_better, start + winner, earlier.slot),
            tf.where(is_better, quality, earlier.quality),
        )

    zeros = tf.zeros(boxes.shape[:2])
    nothing = zeros, Assignment(tf.zeros(zeros.shape, tf.int32), zeros)
    return fold_over_slots(true_boxes, is_object, add, nothing)[1]


def lie_in(centres: tf.Tensor, boxes: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """Whether each cell lies in any chosen box: [images, cells]."""

    def add(found: tf.Tensor, _: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        return tf.maximum(found, tf.reduce_max(_ones_inside(centres, chunk, 0.0), 1))

    return fold_over_slots(boxes, chosen, add, tf.zeros([boxes.shape[0], centres.shape[0]])) > 0


def _ones_inside(centres: tf.Tensor, boxes: tf.Tensor, least_side: float) -> tf.Tensor:
    """centres: [cells, 2]; boxes: [images, slots, 1, 4] -> float32 [images, slots, cells]"""
    x0, y0, x1, y1 = tf.unstack(boxes, 4, axis=-1)
    across, down = (
        tf.abs(2 * centres[:, axis] - (low + high)) < tf.maximum(high - low, least_side)
        for axis, (low, high) in enumerate([(x0, x1), (y0, y1)])
    )
    return tf.cast(across & down, tf.float32)
