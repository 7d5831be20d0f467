"""Dropout whose draws belong to the image, so that neither ranks nor XLA change them."""

import math
import zlib

import tensorflow as tf

from hvd_detect.nn.context import current_context

# The models use the lower purposes for their own draws. See `ForwardContext.uniform`.
_FIRST_PURPOSE = 8


class Dropout:
    """Zeroes a fraction of its input in training, and scales the rest to keep the mean.

    Values along the `shared_axes` are dropped together, so sharing every axis but the first gives
    stochastic depth. Layers of different names draw independently.
    """

    def __init__(self, name: str, rate: float, shared_axes: tuple[int, ...] = ()) -> None:
        self._rate = rate
        self._shared_axes = shared_axes
        self._purpose = _FIRST_PURPOSE + zlib.crc32(name.encode()) // 2

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """x: [images, ...], or [images * regions, ...] with each image's regions together."""
        context = current_context()
        if not (context.is_training and self._rate):
            return x
        shape = [1 if axis in self._shared_axes else side for axis, side in enumerate(x.shape)]
        draws = context.uniform(math.prod(shape) // context.images, self._purpose)
        is_kept = tf.reshape(draws, shape) >= self._rate
        factor = tf.cast(is_kept, tf.float32) / (1 - self._rate)
        # In 16 bits, the factor's rounding would shift every value the same way.
        return tf.cast(tf.cast(x, tf.float32) * factor, x.dtype)
