"""Areas, overlaps and the deltas between boxes. Leading dimensions broadcast."""

import math
from collections.abc import Sequence

import tensorflow as tf

# The factor on the deltas of a box's centre, and the factor on those of its size.
CoderWeights = tuple[float, float]

_TINY = 1e-6
# A wild prediction must not overflow exp(); this is the usual bound.
_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def area(boxes: tf.Tensor) -> tf.Tensor:
    """The area of each box: [..., 4] -> [...]"""
    x0, y0, x1, y1 = tf.unstack(boxes, 4, axis=-1)
    return (x1 - x0) * (y1 - y0)


def clip(boxes: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Clips boxes to their images.

    boxes: [..., boxes, 4]; sizes: [..., 2], the height and width of each image.
    """
    limits = tf.cast(tf.gather(sizes, [1, 0, 1, 0], axis=-1), boxes.dtype)
    return tf.minimum(tf.maximum(boxes, 0.0), limits[..., None, :])


def intersection(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The area that each pair of boxes shares: [..., 4] and [..., 4] -> [...]"""
    return intersection_of_edges(tf.unstack(first, 4, axis=-1), tf.unstack(second, 4, axis=-1))


def intersection_of_edges(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> tf.Tensor:
    """Like `intersection`, for boxes that are unstacked into x0, y0, x1 and y1, each [...]."""
    first_x0, first_y0, first_x1, first_y1 = first
    second_x0, second_y0, second_x1, second_y1 = second
    width = tf.nn.relu(tf.minimum(first_x1, second_x1) - tf.maximum(first_x0, second_x0))
    height = tf.nn.relu(tf.minimum(first_y1, second_y1) - tf.maximum(first_y0, second_y0))
    return width * height


def iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The intersection over union of each pair of boxes: [..., 4] and [..., 4] -> [...]"""
    shared = intersection(first, second)
    return shared / (tf.maximum(area(first), _TINY) + area(second) - shared)


def pairwise_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The IoU of every first box with every second: [..., n, 4] and [..., m, 4] -> [..., n, m]"""
    return iou(first[..., :, None, :], second[..., None, :, :])


def generalized_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The GIoU (Rezatofighi et al., 2019) of each pair of boxes: [..., 4] and [..., 4] -> [...]"""
    first_edges = tf.unstack(first, 4, axis=-1)
    second_edges = tf.unstack(second, 4, axis=-1)
    shared = intersection_of_edges(first_edges, second_edges)
    union = area(first) + area(second) - shared
    hull = _hull_area(first_edges, second_edges)
    return shared / tf.maximum(union, _TINY) - (hull - union) / tf.maximum(hull, _TINY)


def _hull_area(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> tf.Tensor:
    """The area of the smallest box around both boxes, which are given as x0, y0, x1 and y1."""
    first_x0, first_y0, first_x1, first_y1 = first
    second_x0, second_y0, second_x1, second_y1 = second
    width = tf.maximum(first_x1, second_x1) - tf.minimum(first_x0, second_x0)
    height = tf.maximum(first_y1, second_y1) - tf.minimum(first_y0, second_y0)
    return width * height


def to_centres(boxes: tf.Tensor) -> tf.Tensor:
    """Converts boxes, [..., 4], from their corners to their centre's x and y, width and height."""
    low, high = tf.split(boxes, 2, axis=-1)
    return tf.concat([(low + high) / 2, high - low], -1)


def to_corners(boxes: tf.Tensor) -> tf.Tensor:
    """Undoes `to_centres`: [..., 4] -> [..., 4]. A negative width or height counts as zero."""
    centres, sides = tf.split(boxes, 2, axis=-1)
    half = tf.nn.relu(sides) / 2
    return tf.concat([centres - half, centres + half], -1)


def encode(boxes: tf.Tensor, references: tf.Tensor, weights: CoderWeights) -> tf.Tensor:
    """Codes boxes as deltas from their references, which are anchors or proposals.

    All three are [..., 4]. The deltas are the shift of the centre, measured in the reference's
    sides, and the log of each side's growth.
    """
    centre_weight, size_weight = weights
    centre, sides = _centre_and_sides(boxes)
    reference_centre, reference_sides = _centre_and_sides(references)
    shift = (centre - reference_centre) / reference_sides * centre_weight
    log_growth = tf.math.log(sides / reference_sides) * size_weight
    return tf.concat([shift, log_growth], -1)


def decode(deltas: tf.Tensor, references: tf.Tensor, weights: CoderWeights) -> tf.Tensor:
    """Undoes `encode`: deltas [..., 4] and references [..., 4] -> boxes [..., 4]"""
    centre_weight, size_weight = weights
    unweighted = deltas / [centre_weight, centre_weight, size_weight, size_weight]
    shift, log_growth = tf.split(unweighted, 2, axis=-1)
    reference_centre, reference_sides = _centre_and_sides(references)
    centre = reference_centre + shift * reference_sides
    half = tf.exp(tf.minimum(log_growth, _LARGEST_LOG_GROWTH)) * reference_sides / 2
    return tf.concat([centre - half, centre + half], axis=-1)


def _centre_and_sides(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.split(boxes, 2, axis=-1)
    # Unused slots hold empty boxes. Their deltas must be finite, since zero times NaN is NaN.
    return (low + high) / 2, tf.maximum(high - low, 1e-3)
