"""All shapes are static, except in an export that leaves the number of images open."""

import math
from collections.abc import Sequence

import tensorflow as tf


def image_count(x: tf.Tensor) -> int | tf.Tensor:
    return tf.shape(x)[0] if x.shape[0] is None else x.shape[0]


def reshaped(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Gives each image's part of `x` that shape, which may hold a -1: [images, *shape]."""
    rest = math.prod(x.shape[1:]) // (abs(math.prod(shape)) or 1)
    return tf.reshape(x, [x.shape[0] or -1, *(rest if side == -1 else side for side in shape)])
