"""Decides, for each anchor or proposal, which ground-truth box it stands for, if any."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.system.tf_internals import is_compiling

# Objects are compared this many at a time, which bounds memory on crowded images.
CHUNK = 16
_TINY = 1e-6
# Values within this fraction of each other count as tied. Overlaps that are equal on paper differ
# in their last bits, and differently under XLA.
TIE = 1e-5


class Matches(NamedTuple):
    """The candidates' labels. Each field is [images, candidates].

    A candidate that is neither positive nor negative is left out of the loss.
    """

    slot: tf.Tensor  # the slot of the matched ground-truth box
    is_positive: tf.Tensor
    is_negative: tf.Tensor


class _Best(NamedTuple):
    """Each candidate's best match among the objects seen so far: [images, candidates]."""

    iou: tf.Tensor
    slot: tf.Tensor
    is_rescued: tf.Tensor  # whether it is a positive at any IoU


def match(
    candidates: tf.Tensor,
    boxes: tf.Tensor,
    is_object: tf.Tensor,
    is_ignored: tf.Tensor,
    thresholds: tuple[float, float],
    rescue: Literal["tied", "first", "off"],
) -> Matches:
    """Labels anchors or proposals by their IoU with the ground truth.

    A candidate that lies mostly inside an ignored box is never a negative.

    candidates: [images or 1, candidates, 4].
    boxes: [images, slots, 4]; is_object, is_ignored: [images, slots].
    thresholds: a candidate is a negative below the first IoU, and a positive from the second up.
    rescue: allows low-quality matches. `tied` makes positives of all candidates that tie for an
        object's best IoU, however low. `first` does so for the first of them only, which is then
        matched to that object, as in the Object Detection API.
    """
    negative_below, positive_from = thresholds
    candidate_count = candidates.shape[1]
    shape = [boxes.shape[0], candidate_count]
    # Comparisons are [images, slots, candidates]: CPUs vectorise the last axis, the long one.
    candidates = candidates[:, None]
    edges = tf.unstack(candidates, 4, axis=-1)
    areas = box_ops.area(candidates)

    def intersections_with(chunk: tf.Tensor) -> tf.Tensor:
        return box_ops.intersection_of_edges(tf.unstack(chunk, 4, axis=-1), edges)

    def add_objects(best: _Best, start: tf.Tensor, chunk: tf.Tensor) -> _Best:
        intersections = intersections_with(chunk)
        ious = intersections / (tf.maximum(box_ops.area(chunk), _TINY) + areas - intersections)
        iou = tf.reduce_max(ious, axis=1)
        is_better = iou > best.iou
        slot = tf.where(is_better, start + first_true(ious >= iou[:, None], axis=1), best.slot)
        if rescue == "off":
            return _Best(tf.maximum(iou, best.iou), slot, best.is_rescued)

        # The lead is positive where a candidate ties for an object's best IoU.
        lead = ious - tf.reduce_max(ious, axis=2, keepdims=True) * (1 - TIE)
        if rescue == "tied":
            is_rescued = tf.reduce_max(lead, axis=1) > 0
        else:
            is_first = first_true(lead > 0, axis=2)[..., None] == tf.range(candidate_count)
            rescuer = first_true(is_first, axis=1)
            is_rescued = rescuer < CHUNK
            slot = tf.where(is_rescued, start + rescuer, slot)
            slot = tf.where(best.is_rescued, best.slot, slot)
        return _Best(tf.maximum(iou, best.iou), slot, best.is_rescued | is_rescued)

    def add_ignored(covered: tf.Tensor, _: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        return tf.maximum(covered, tf.reduce_max(intersections_with(chunk), axis=1))

    zeros = tf.zeros(shape)
    unmatched = _Best(zeros, slot=tf.zeros(shape, tf.int32), is_rescued=tf.zeros(shape, tf.bool))
    best = fold_over_slots(boxes, is_object, add_objects, unmatched)
    ignored_area = fold_over_slots(boxes, is_ignored, add_ignored, zeros)
    is_in_ignored = ignored_area > 0.5 * areas[:, 0]
    is_positive = (best.iou >= positive_from) | best.is_rescued
    is_negative = (best.iou < negative_below) & ~is_positive & ~is_in_ignored
    return Matches(best.slot, is_positive, is_negative)


def fold_over_slots(
    boxes: tf.Tensor, chosen: tf.Tensor, add: Callable[..., Any], initial: Any
) -> Any:
    """Accumulates a result over the chosen boxes, CHUNK slots at a time.

    boxes: [images, slots, 4]; chosen: [images, slots].
    add: takes the result so far, the number of a chunk's first slot and the chunk's boxes,
        [images, CHUNK, 1, 4], and returns the new result. Boxes that are not chosen are empty.
    """
    padding = [[0, 0], [0, -boxes.shape[1] % CHUNK], [0, 0]]
    padded = tf.pad(tf.where(chosen[..., None], boxes, 0.0), padding)[:, :, None]
    end = chosen.shape[1]
    # Most slots are unused, so the loop ends at the last chosen one. Under XLA it covers them all,
    # because the host would otherwise wait for the GPU to learn where to stop.
    if not is_compiling():
        end = tf.reduce_max(tf.where(chosen, tf.range(end) + 1, 0))

    def add_chunk(start: tf.Tensor, result: Any) -> tuple[tf.Tensor, Any]:
        next_start = start + CHUNK
        chunk = tf.gather(padded, start + tf.range(CHUNK), axis=1)
        return next_start, add(result, start, chunk)

    _, result = tf.while_loop(
        lambda start, _: start < end, add_chunk, (0, initial), parallel_iterations=1
    )
    return result


def first_true(holds: tf.Tensor, axis: int) -> tf.Tensor:
    """The index of the first true value along `axis`, or the axis's length if there is none.

    `holds` has three axes, and the result has the other two. On a CPU, argmax is slower than this.
    """
    length = holds.shape[axis]
    later_axes = [1] * (2 - axis)
    countdown = tf.reshape(tf.range(length, 0, -1, tf.float32), [-1, *later_axes])
    from_end = tf.reduce_max(tf.cast(holds, tf.float32) * countdown, axis)
    return length - tf.cast(from_end, tf.int32)
