"""Shapes that also work in an export, whose number of images may be unknown when it is traced."""

import math
from collections.abc import Sequence

import tensorflow as tf


def image_count(x: tf.Tensor) -> int | tf.Tensor:
    """The length of the first axis: a number if it is static, and a scalar tensor otherwise."""
    return tf.shape(x)[0] if x.shape[0] is None else x.shape[0]


def reshaped(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Reshapes each image's part of `x`: [images, ...] -> [images, *shape]

    `shape` may hold one -1. That is worked out here, since the number of images may need the only
    -1 that `tf.reshape` allows.
    """
    given_size = abs(math.prod(shape)) or 1
    remaining_side = math.prod(x.shape[1:]) // given_size
    sides = [remaining_side if side == -1 else side for side in shape]
    return tf.reshape(x, [x.shape[0] or -1, *sides])
