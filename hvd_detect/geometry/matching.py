"""Decides, for each anchor or proposal, which ground-truth box it stands for, if any."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.xla import is_compiling

# Objects are compared this many at a time, which bounds memory on crowded images.
CHUNK = 16
_TINY = 1e-6
# Overlaps that are equal on paper differ in their last bits, and differently under XLA.
TIE = 1e-5


class Matches(NamedTuple):
    """The labels of candidates, each [images, candidates]. Those of neither kind are ignored."""

    slot: tf.Tensor  # of the nearest ground-truth box
    is_positive: tf.Tensor
    is_negative: tf.Tensor


class _Best(NamedTuple):
    iou: tf.Tensor
    slot: tf.Tensor
    rescued: tf.Tensor


def match(
    candidates: tf.Tensor,
    boxes: tf.Tensor,
    is_object: tf.Tensor,
    is_ignored: tf.Tensor,
    thresholds: tuple[float, float],
    rescue: Literal["tied", "first", "off"],
) -> Matches:
    """candidates: [images or 1, candidates, 4]; boxes: [images, slots, 4].

    A candidate is a negative below the first IoU threshold, and a positive from the second up.
    `rescue` allows low-quality matches: at any IoU, it makes positives of all candidates that tie
    for an object's best, or of the first. As in the Object Detection API, that first one then
    stands for that object. A candidate that lies mostly inside an ignored box is never a negative.
    """
    shape = [boxes.shape[0], candidates.shape[1]]
    # [images, slots, candidates]: the long axis last, where CPUs vectorise.
    candidates = candidates[:, None]
    edges, areas = tf.unstack(candidates, 4, axis=-1), box_ops.area(candidates)

    def shared_with(chunk: tf.Tensor) -> tf.Tensor:
        return box_ops.intersection_of_edges(tf.unstack(chunk, 4, axis=-1), edges)

    def add_objects(found: _Best, start: tf.Tensor, chunk: tf.Tensor) -> _Best:
        shared = shared_with(chunk)
        ious = shared / (tf.maximum(box_ops.area(chunk), _TINY) + areas - shared)
        iou = tf.reduce_max(ious, axis=1)
        slot = tf.where(
            iou > found.iou, start + first_true(ious >= iou[:, None], axis=1), found.slot
        )
        if rescue == "off":
            return _Best(tf.maximum(iou, found.iou), slot, found.rescued)
        lead = ious - tf.reduce_max(ious, axis=2, keepdims=True) * (1 - TIE)
        if rescue == "tied":
            rescued = tf.reduce_max(lead, axis=1) > 0
        else:
            is_first = first_true(lead > 0, axis=2)[..., None] == tf.range(shape[1])
            claimant = first_true(is_first, axis=1)
            rescued = claimant < CHUNK
            slot = tf.where(found.rescued, found.slot, tf.where(rescued, start + claimant, slot))
        return _Best(tf.maximum(iou, found.iou), slot, found.rescued | rescued)

    def add_ignored(covered: tf.Tensor, _: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        return tf.maximum(covered, tf.reduce_max(shared_with(chunk), axis=1))

    none = _Best(tf.zeros(shape), tf.zeros(shape, tf.int32), tf.zeros(shape, tf.bool))
    best = fold_over_slots(boxes, is_object, add_objects, none)
    in_ignored = fold_over_slots(boxes, is_ignored, add_ignored, none.iou) > 0.5 * areas[:, 0]
    matched = (best.iou >= thresholds[1]) | best.rescued
    return Matches(best.slot, matched, (best.iou < thresholds[0]) & ~matched & ~in_ignored)


def fold_over_slots(
    boxes: tf.Tensor, chosen: tf.Tensor, add: Callable[..., Any], nothing: Any
) -> Any:
    """Folds `add(found, first slot, boxes [images, CHUNK, 1, 4])` over the chosen slots.

    The others are given as empty boxes. Most slots are unused, so it ends at the last chosen.
    Under XLA it goes through them all, or the host would have to wait for the GPU to know when.
    """
    padding = [[0, 0], [0, -boxes.shape[1] % CHUNK], [0, 0]]
    padded = tf.pad(tf.where(chosen[..., None], boxes, 0.0), padding)[:, :, None]
    end = chosen.shape[1]
    if not is_compiling():
        end = tf.reduce_max(tf.where(chosen, tf.range(end) + 1, 0))

    def step(start: tf.Tensor, found: Any) -> tuple[tf.Tensor, Any]:
        return start + CHUNK, add(found, start, tf.gather(padded, start + tf.range(CHUNK), axis=1))

    return tf.while_loop(lambda start, _: start < end, step, (0, nothing), parallel_iterations=1)[1]


def first_true(holds: tf.Tensor, axis: int) -> tf.Tensor:
    """The first true index along one of three axes, or its length. On a CPU, argmax is slower."""
    length = holds.shape[axis]
    countdown = tf.reshape(tf.range(length, 0, -1, tf.float32), [-1, *[1] * (2 - axis)])
    return length - tf.cast(tf.reduce_max(tf.cast(holds, tf.float32) * countdown, axis), tf.int32)
