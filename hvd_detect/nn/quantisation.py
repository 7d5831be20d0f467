"""Rounds weights and activations to 8 bits as LiteRT does, so that training allows for it.

An activation's range comes from earlier steps' global batches, never from this rank's slice.
"""

from dataclasses import replace

import tensorflow as tf

from hvd_detect.nn.context import current_context
from hvd_detect.nn.scope import Quantisation, Scope

# The endings of the names of those variables that only a quantisation-aware model has.
QUANTISATION_STATE = ("/reach", "quantisation/steps")

_SMALLEST_RANGE = 1e-6


def quantised(scope: Scope, delay: int, momentum: float) -> Scope:
    """A copy of the scope whose layers quantise, from step `delay` on."""
    steps = scope.child("quantisation").add("steps", (), 0.0, trainable=False)
    return replace(scope, quantisation=Quantisation(delay, momentum, steps))


class Quantiser:
    """Fake quantisation of one layer's kernel and output.

    Outside a `quantised` scope it does nothing, and has no variable.
    """

    def __init__(self, scope: Scope) -> None:
        self._settings = scope.quantisation
        self.enabled = scope.quantisation is not None
        if self.enabled:
            # The reach is how far the output goes below zero, and how far above.
            self._reach = scope.add_moving("reach", (2,), 0.0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Rounds an activation, [images, ...], within its moving range."""
        if self._settings is None:
            return x
        context = current_context()
        exact = tf.cast(x, tf.float32)
        below, above = tf.unstack(tf.maximum(self._reach, [0.0, _SMALLEST_RANGE]))
        rounded = tf.quantization.fake_quant_with_min_max_vars(exact, -below, above)
        if context.is_training:
            delay, momentum, steps = self._settings
            by_image = tf.reshape(tf.stop_gradient(exact), [context.images, -1])
            extremes = tf.stack([-tf.reduce_min(by_image, 1), tf.reduce_max(by_image, 1)], 1)
            reach = tf.nn.relu(extremes)
            # The first steps are averaged evenly, so that no first guess lingers.
            rate = tf.maximum(1 / (steps + 1), 1 - momentum)
            # The range must hold every call of a shared layer.
            context.record_update(self._reach, rate * (reach - self._reach), combine=tf.reduce_max)
            rounded = tf.where(steps >= delay, rounded, exact)
        return tf.cast(rounded, x.dtype)

    def kernel(self, kernel: tf.Tensor) -> tf.Tensor:
        """Rounds a kernel, [..., outputs], symmetrically, with a scale for each output."""
        if self._settings is None:
            return kernel
        all_axes_but_last = list(range(len(kernel.shape) - 1))
        largest = tf.reduce_max(tf.abs(kernel), all_axes_but_last)
        largest = tf.maximum(largest, _SMALLEST_RANGE)
        rounded = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            kernel, -largest, largest, narrow_range=True
        )
        if not current_context().is_training:
            return rounded
        # The gradient passes straight through. With the op's own gradient, the last bit would
        # decide whether the largest weight learns.
        started = tf.cast(self._settings.steps >= self._settings.delay, tf.float32)
        return kernel + tf.stop_gradient(started * (rounded - kernel))
