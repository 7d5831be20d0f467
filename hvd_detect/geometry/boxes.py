"""Areas, overlaps and the deltas between boxes. Leading dimensions broadcast."""

import math
from collections.abc import Sequence

import tensorflow as tf

# The factors on the deltas of a centre, and of a size.
CoderWeights = tuple[float, float]

_TINY = 1e-6
# A wild prediction must not overflow exp(); this is the usual bound.
_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def area(boxes: tf.Tensor) -> tf.Tensor:
    """[..., 4] -> [...]"""
    x0, y0, x1, y1 = tf.unstack(boxes, 4, axis=-1)
    return (x1 - x0) * (y1 - y0)


def clip(boxes: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """boxes: [..., boxes, 4]; sizes: [..., 2], the height and width of each image."""
    limits = tf.cast(tf.gather(sizes, [1, 0, 1, 0], axis=-1), boxes.dtype)
    return tf.minimum(tf.maximum(boxes, 0.0), limits[..., None, :])


def intersection(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """[..., 4] and [..., 4] -> [...]"""
    return intersection_of_edges(tf.unstack(first, 4, axis=-1), tf.unstack(second, 4, axis=-1))


def intersection_of_edges(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor]) -> tf.Tensor:
    """The area that two boxes share, each given as x0, y0, x1 and y1."""
    width = tf.nn.relu(tf.minimum(a[2], b[2]) - tf.maximum(a[0], b[0]))
    return width * tf.nn.relu(tf.minimum(a[3], b[3]) - tf.maximum(a[1], b[1]))


def iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """[..., 4] and [..., 4] -> [...]"""
    shared = intersection(first, second)
    return shared / (tf.maximum(area(first), _TINY) + area(second) - shared)


def pairwise_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """[..., n, 4] and [..., m, 4] -> [..., n, m]"""
    return iou(first[..., :, None, :], second[..., None, :, :])


def generalized_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """[..., 4] and [..., 4] -> [...]"""
    a, b = tf.unstack(first, 4, axis=-1), tf.unstack(second, 4, axis=-1)
    shared = intersection_of_edges(a, b)
    union = area(first) + area(second) - shared
    width, height = (tf.maximum(a[n + 2], b[n + 2]) - tf.minimum(a[n], b[n]) for n in (0, 1))
    hull = width * height
    return shared / tf.maximum(union, _TINY) - (hull - union) / tf.maximum(hull, _TINY)


def to_centres(boxes: tf.Tensor) -> tf.Tensor:
    """[..., 4] -> [..., 4]: the centre's x and y, the width and the height."""
    low, high = tf.split(boxes, 2, axis=-1)
    return tf.concat([(low + high) / 2, high - low], -1)


def to_corners(boxes: tf.Tensor) -> tf.Tensor:
    """The inverse of `to_centres`. A side below zero counts as none."""
    centres, sides = tf.split(boxes, 2, axis=-1)
    half = tf.nn.relu(sides) / 2
    return tf.concat([centres - half, centres + half], -1)


def encode(boxes: tf.Tensor, references: tf.Tensor, weights: CoderWeights) -> tf.Tensor:
    """The deltas, [..., 4]: the centre's shift in reference sides, and the log of the growth."""
    centre, sides = _centre_and_sides(boxes)
    reference_centre, reference_sides = _centre_and_sides(references)
    shift = (centre - reference_centre) / reference_sides
    return tf.concat([shift * weights[0], tf.math.log(sides / reference_sides) * weights[1]], -1)


def decode(deltas: tf.Tensor, references: tf.Tensor, weights: CoderWeights) -> tf.Tensor:
    """The inverse of `encode`."""
    shift, log_growth = tf.split(deltas / [weights[n] for n in (0, 0, 1, 1)], 2, axis=-1)
    reference_centre, reference_sides = _centre_and_sides(references)
    centre = reference_centre + shift * reference_sides
    half = tf.exp(tf.minimum(log_growth, _LARGEST_LOG_GROWTH)) * reference_sides / 2
    return tf.concat([centre - half, centre + half], axis=-1)


def _centre_and_sides(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.split(boxes, 2, axis=-1)
    # Padding is empty boxes: their deltas must be finite, or zero times them is not zero.
    return (low + high) / 2, tf.maximum(high - low, 1e-3)
