"""Rounds weights and activations to 8 bits as LiteRT does, so that training allows for it.

An activation's range comes from earlier steps' global batches, never from this rank's slice.
"""

from dataclasses import replace

import tensorflow as tf

from hvd_detect.nn.context import current_context
from hvd_detect.nn.scope import Quantisation, Scope

# What only a quantisation-aware model's variables end in.
QUANTISATION_STATE = ("/reach", "quantisation/steps")

_SMALLEST_RANGE = 1e-6


def quantised(scope: Scope, delay: int, momentum: float) -> Scope:
    """A scope whose layers round, from step `delay` on."""
    steps = scope.child("quantisation").add("steps", (), 0.0, trainable=False)
    return replace(scope, quantisation=Quantisation(delay, momentum, steps))


class Quantiser:
    """Rounds for one layer. Outside a `quantised` scope it does nothing, and has no variable."""

    def __init__(self, scope: Scope) -> None:
        self._settings, self.enabled = scope.quantisation, scope.quantisation is not None
        if self.enabled:
            # How far the output goes below zero, and above.
            self._reach = scope.add_moving("reach", (2,), 0.0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if self._settings is None:
            return x
        exact, context = tf.cast(x, tf.float32), current_context()
        below, above = tf.unstack(tf.maximum(self._reach, [0.0, _SMALLEST_RANGE]))
        rounded = tf.quantization.fake_quant_with_min_max_vars(exact, -below, above)
        if context.is_training:
            delay, momentum, steps = self._settings
            rows = tf.reshape(tf.stop_gradient(exact), [context.images, -1])
            reach = tf.nn.relu(tf.stack([-tf.reduce_min(rows, 1), tf.reduce_max(rows, 1)], 1))
            # A plain mean of the first steps, so that no first guess lingers.
            rate = tf.maximum(1 / (steps + 1), 1 - momentum)
            # The range must hold every call of a shared layer.
            context.record_update(self._reach, rate * (reach - self._reach), tf.reduce_max)
            rounded = tf.where(steps >= delay, rounded, exact)
        return tf.cast(rounded, x.dtype)

    def kernel(self, kernel: tf.Tensor) -> tf.Tensor:
        """The kernel rounded symmetrically, with a scale for each index of its last axis."""
        if self._settings is None:
            return kernel
        largest = tf.reduce_max(tf.abs(kernel), list(range(len(kernel.shape) - 1)))
        largest = tf.maximum(largest, _SMALLEST_RANGE)
        rounded = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            kernel, -largest, largest, narrow_range=True
        )
        if not current_context().is_training:
            return rounded
        # By the op's own gradient, the last bit would decide whether the largest weight learns.
        started = tf.cast(self._settings.steps >= self._settings.delay, tf.float32)
        return kernel + tf.stop_gradient(started * (rounded - kernel))
