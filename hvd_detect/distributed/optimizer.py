"""Carries finished gradients through `hvd.DistributedOptimizer`.

Given a Keras 3 optimizer, Horovod silently all-reduces nothing. It does work with a TensorFlow 1
optimizer, whose `compute_gradients` it wraps. Ours hands back what the step has already computed,
under XLA or not, so that the all-reduce stays outside XLA.
"""

import tensorflow as tf

from hvd_detect.distributed.world import World


class _FinishedGradients(tf.compat.v1.train.Optimizer):
    def __init__(self) -> None:
        super().__init__(use_locking=False, name="FinishedGradients")

    def compute_gradients(
        self, gradients: list[tf.Tensor], var_list: list[tf.Variable]
    ) -> list[tuple[tf.Tensor, tf.Variable]]:
        return list(zip(gradients, var_list, strict=True))


class GradientSum:
    """Sums gradients over the ranks. A vector of totals, such as the loss, travels with them."""

    def __init__(self, world: World, variables: list[tf.Variable]) -> None:
        self._optimizer = world.distribute(_FinishedGradients())
        # Horovod wants a variable for each tensor, if only to tell them apart.
        self._variables = [*variables, tf.Variable(0.0, trainable=False)]

    def __call__(
        self, gradients: list[tf.Tensor], totals: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        pairs = self._optimizer.compute_gradients([*gradients, totals], self._variables)
        summed = [tensor for tensor, _ in pairs]
        return summed[:-1], summed[-1]
