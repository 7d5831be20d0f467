"""Random choices inside a model, from an integer hash: alike on every rank, device and compiler."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry.matching import Matches

_BITS = 29


class Subsample(NamedTuple):
    """The chosen candidates, positives first. Each is [images, num_samples]."""

    index: tf.Tensor
    is_positive: tf.Tensor
    is_used: tf.Tensor  # false where too few candidates were labelled


def random_priority(seeds: tf.Tensor, ids: tf.Tensor, purpose: int) -> tf.Tensor:
    """seeds: [images]; ids: [images or 1, elements] -> int32 in [0, 2^29), [images, elements]."""
    key = _scramble(_scramble(seeds) + purpose)[:, None]
    bits = _scramble(tf.bitwise.bitwise_xor(_scramble(tf.cast(ids, tf.int64)), key))
    return tf.cast(bits % 2**_BITS, tf.int32)


def random_fraction(seeds: tf.Tensor, ids: tf.Tensor, purpose: int) -> tf.Tensor:
    """The draw of `random_priority`, as a float from 0 to 1."""
    return tf.cast(random_priority(seeds, ids, purpose), tf.float32) / 2**_BITS


def favour_rare(priority: tf.Tensor, peers: tf.Tensor) -> tf.Tensor:
    """The chance of coming early falls with the root of `peers`, the size of an element's kind."""
    lag = tf.cast(2**_BITS - 1 - priority, tf.float32) * tf.sqrt(peers / (priority.shape[1] + 1))
    return 2**_BITS - 1 - tf.cast(lag, tf.int32)


def class_sizes(labels: tf.Tensor, counted: tf.Tensor, classes: int) -> tf.Tensor:
    """For each element, how many counted ones of its image share its label: [images, elements]."""
    members = tf.one_hot(tf.where(counted, labels, -1), classes)
    return tf.maximum(tf.gather(tf.reduce_sum(members, 1), labels, batch_dims=1), 1)


def most_positives(num_samples: int, positive_fraction: float) -> int:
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
    chosen = matches.is_positive & (priority >= lowest_chosen)
    order = tf.where(chosen, priority + 2**_BITS, tf.where(matches.is_negative, priority, -1))
    order, index = tf.math.top_k(order, min(num_samples, available))
    return Subsample(index, order >= 2**_BITS, order >= 0)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """Mixes the low 32 bits, in int64 so that no product overflows."""
    low = tf.constant(0xFFFFFFFF, tf.int64)
    bits = tf.bitwise.bitwise_and(bits, low)
    for _ in range(2):
        bits = tf.bitwise.bitwise_and(_fold(bits) * 0x45D9F3B, low)
    return _fold(bits)


def _fold(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, tf.constant(16, tf.int64)))
