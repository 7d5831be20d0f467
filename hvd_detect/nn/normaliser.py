"""The moving normaliser, which stands in for a count over the global batch."""

import tensorflow as tf

from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.scope import Scope

_MOMENTUM = 0.9
# The normaliser has this value until a step has counted anything.
_ASSUMED = 100.0


class MovingNormaliser:
    """A moving mean, over earlier steps, of a count for each image, such as that of its positives.

    A loss that is divided by the count in a rank's own batch depends on the number of ranks. One
    that is divided by this does not. The first step has no earlier ones, so training passes its
    images twice: once to count, and once to learn.
    """

    def __init__(self, scope: Scope, name: str) -> None:
        self._mean = scope.add_moving(name, (), 0.0)
        scope.store.normalisers.append(scope.prefix + name)

    def __call__(self, counts: tf.Tensor, context: ForwardContext) -> tf.Tensor:
        """Records this step's counts, float32 [images]. Returns a scalar divisor of at least 1."""
        is_known = self._mean > 0
        rate = tf.where(is_known, 1 - _MOMENTUM, 1.0)
        context.record_update(self._mean, rate * (counts[:, None] - self._mean))
        return tf.where(is_known, tf.maximum(self._mean, 1.0), _ASSUMED)
