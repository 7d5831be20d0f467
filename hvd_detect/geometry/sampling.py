"""Random choices inside a model.

They come from an integer hash, and so are the same on every rank, device and compiler.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry.matching import Matches

# A priority is below this, so that int32 can hold the sum of both.
_PRIORITIES = 2**29


class Subsample(NamedTuple):
    """The chosen candidates, positives first. Each field is [images, num_samples]."""

    index: tf.Tensor
    is_positive: tf.Tensor
    is_used: tf.Tensor  # false where too few candidates were labelled


def random_priority(seeds: tf.Tensor, ids: tf.Tensor, purpose: int) -> tf.Tensor:
    """Draws a whole number in [0, 2^29) for each element. Each `purpose` gives other numbers.

    seeds: [images]; ids: [images or 1, elements] -> int32 [images, elements]
    """
    key = _scramble(_scramble(seeds) + purpose)[:, None]
    bits = _scramble(tf.bitwise.bitwise_xor(_scramble(tf.cast(ids, tf.int64)), key))
    return tf.cast(bits % _PRIORITIES, tf.int32)


def random_fraction(seeds: tf.Tensor, ids: tf.Tensor, purpose: int) -> tf.Tensor:
    """Draws as `random_priority` does, but gives floats from 0 to 1: [images, elements]."""
    return tf.cast(random_priority(seeds, ids, purpose), tf.float32) / _PRIORITIES


def favour_rare(priority: tf.Tensor, peers: tf.Tensor) -> tf.Tensor:
    """Reweights random priorities, so that elements of rare classes are chosen more often.

    priority, peers: [images, elements]. `peers` is the size of each element's class, and the
    element's chance falls with its square root.
    """
    highest = _PRIORITIES - 1
    elements = priority.shape[1]
    below_highest = tf.cast(highest - priority, tf.float32) * tf.sqrt(peers / (elements + 1))
    return highest - tf.cast(below_highest, tf.int32)


def class_sizes(labels: tf.Tensor, counted: tf.Tensor, classes: int) -> tf.Tensor:
    """For each element, how many counted elements of its image share its label; at least 1.

    labels, counted: [images, elements] -> float32 [images, elements]
    """
    members = tf.one_hot(tf.where(counted, labels, -1), classes)
    sizes = tf.reduce_sum(members, 1)
    return tf.maximum(tf.gather(sizes, labels, batch_dims=1), 1)


def most_positives(num_samples: int, positive_fraction: float) -> int:
    """The number of positives that `subsample_labels` aims for in each image."""
    return max(1, int(num_samples * positive_fraction))


def subsample_labels(
    matches: Matches, priority: tf.Tensor, num_samples: int, positive_fraction: float
) -> Subsample:
    """Chooses the candidates that a loss covers.

    priority: [images, candidates], from `random_priority`; the highest are chosen.
    num_samples: how many to choose in each image.
    positive_fraction: the most of those that may be positives. Negatives fill the rest.
    """
    available = priority.shape[1]
    positive_priority = tf.where(matches.is_positive, priority, -1)
    quota = min(most_positives(num_samples, positive_fraction), available)
    lowest_chosen = tf.math.top_k(positive_priority, quota).values[:, -1:]
    is_chosen_positive = matches.is_positive & (priority >= lowest_chosen)
    # The chosen positives come above all negatives, and everything else comes below zero.
    raised = priority + _PRIORITIES
    order = tf.where(is_chosen_positive, raised, tf.where(matches.is_negative, priority, -1))
    order, index = tf.math.top_k(order, min(num_samples, available))
    return Subsample(index, is_positive=order >= _PRIORITIES, is_used=order >= 0)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """Hashes the low 32 bits of each value. The values are int64, so that no product overflows."""
    low_bits = tf.constant(0xFFFFFFFF, tf.int64)
    bits = tf.bitwise.bitwise_and(bits, low_bits)
    for _ in range(2):
        bits = tf.bitwise.bitwise_and(_xor_shift(bits) * 0x45D9F3B, low_bits)
    return _xor_shift(bits)


def _xor_shift(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, tf.constant(16, tf.int64)))
