"""Task-aligned assignment of cells to objects (Feng et al., 2021).

An object's positives are the cells whose predictions already classify and locate it best. So every
object has the same number of positives, whatever its size and shape.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.matching import CHUNK, TIE, first_true, fold_over_slots

_TINY = 1e-30


class Assignment(NamedTuple):
    """What each cell is trained to predict. Both fields are [images, cells]."""

    slot: tf.Tensor  # the slot of the cell's ground-truth box
    # The target of the cell's score. An object's best-aligned cell gets the highest IoU among the
    # object's positives, its other positives get less, and negatives get zero.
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
    """Gives each object the `positives` cells inside it that are best aligned with it.

    A cell that two objects choose goes to the one with which it has the higher IoU.

    boxes: [images, cells, 4], as predicted.
    scores: [images, cells, classes], as predicted.
    centres: [cells, 2], the x and y of each cell.
    ground_truth: a batch's boxes [images, slots, 4], labels and is_object [images, slots].
    powers: a cell's alignment is its score to the first power times its IoU to the second.
    least_side: a narrower object counts as this wide, so that some cell lies inside it.
    """
    true_boxes, labels, is_object = ground_truth
    score_power, iou_power = powers
    # Comparisons are [images, slots, cells]: CPUs vectorise the last axis, so that is the long one.
    edges = tf.unstack(boxes[:, None], 4, axis=-1)
    areas = box_ops.area(boxes)[:, None]
    log_scores_by_class = tf.transpose(tf.math.log(scores + _TINY), [0, 2, 1])
    labels = tf.pad(labels, [[0, 0], [0, -labels.shape[1] % CHUNK]])
    positives = min(positives, centres.shape[0])

    def add_objects(
        so_far: tuple[tf.Tensor, Assignment], start: tf.Tensor, chunk: tf.Tensor
    ) -> tuple[tf.Tensor, Assignment]:
        intersections = box_ops.intersection_of_edges(tf.unstack(chunk, 4, axis=-1), edges)
        ious = intersections / tf.maximum(box_ops.area(chunk) + areas - intersections, 1e-6)
        chunk_labels = tf.gather(labels, start + tf.range(CHUNK), axis=1)
        log_scores = tf.gather(log_scores_by_class, chunk_labels, batch_dims=1)
        alignment = tf.exp(score_power * log_scores + iou_power * tf.math.log(ious + _TINY))
        alignment *= _ones_inside(centres, chunk, least_side)

        # Each object chooses its cells.
        lowest_chosen = tf.math.top_k(alignment, positives).values[..., -1:]
        chosen = tf.cast(alignment > lowest_chosen * (1 - TIE), tf.float32)
        ious = ious * chosen
        alignment = alignment * chosen
        best_iou = tf.reduce_max(ious, 2, keepdims=True)
        best_alignment = tf.reduce_max(alignment, 2, keepdims=True)
        quality = alignment * (best_iou / (best_alignment + _TINY))

        # Each cell keeps one of the objects that chose it.
        iou = tf.reduce_max(ious, 1)
        winner = first_true(ious >= iou[:, None], axis=1)
        quality = tf.reduce_sum(quality * tf.one_hot(winner, CHUNK, axis=1), 1)
        earlier_iou, earlier = so_far
        is_better = iou > earlier_iou
        return tf.maximum(iou, earlier_iou), Assignment(
            slot=tf.where(is_better, start + winner, earlier.slot),
            quality=tf.where(is_better, quality, earlier.quality),
        )

    zeros = tf.zeros(boxes.shape[:2])
    unassigned = Assignment(slot=tf.zeros(zeros.shape, tf.int32), quality=zeros)
    _, assignment = fold_over_slots(true_boxes, is_object, add_objects, (zeros, unassigned))
    return assignment


def cells_in_boxes(centres: tf.Tensor, boxes: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """Tells whether each cell's centre lies in any of the chosen boxes.

    centres: [cells, 2]; boxes: [images, slots, 4]; chosen: [images, slots] -> bool [images, cells]
    """

    def add_boxes(inside: tf.Tensor, _: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        return tf.maximum(inside, tf.reduce_max(_ones_inside(centres, chunk, 0.0), 1))

    none_inside = tf.zeros([boxes.shape[0], centres.shape[0]])
    return fold_over_slots(boxes, chosen, add_boxes, none_inside) > 0


def _ones_inside(centres: tf.Tensor, boxes: tf.Tensor, least_side: float) -> tf.Tensor:
    """Gives 1 where a centre lies inside a box, and 0 elsewhere.

    centres: [cells, 2]; boxes: [images, slots, 1, 4] -> float32 [images, slots, cells]
    """
    x0, y0, x1, y1 = tf.unstack(boxes, 4, axis=-1)
    is_inside_x = tf.abs(2 * centres[:, 0] - (x0 + x1)) < tf.maximum(x1 - x0, least_side)
    is_inside_y = tf.abs(2 * centres[:, 1] - (y0 + y1)) < tf.maximum(y1 - y0, least_side)
    return tf.cast(is_inside_x & is_inside_y, tf.float32)
