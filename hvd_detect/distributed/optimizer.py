"""Carries finished gradients through `hvd.DistributedOptimizer`.

Given a Keras 3 optimizer, Horovod silently all-reduces nothing. It does work with a TensorFlow 1
optimizer, whose `compute_gradients` it wraps. Ours hands back what the step computes, under XLA or
not, so that the all-reduce stays outside XLA.
"""

from collections.abc import Sequence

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
    """Sums `count` buckets over the ranks, and then a vector of totals, such as the loss.

    In a graph, each bucket is sent as soon as it is ready. The graph must return the buckets too,
    since a GPU may still be sending one when TensorFlow would reuse its memory. A GPU waits
    only for the last bucket and the totals, which have nothing left to overlap with.
    """

    def __init__(self, world: World, count: int) -> None:
        self._world = world
        self._optimizer = world.distribute(_FinishedGradients())
        # Horovod wants a variable for each tensor, if only to tell them apart.
        self._variables = [tf.Variable(0.0, trainable=False) for _ in range(count)]

    def __call__(
        self, buckets: list[tf.Tensor], totals: tf.Tensor, after: Sequence[tf.Tensor] = ()
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the sums of the buckets, and the sum of the totals.

        An op that reads a bucket's sum must also depend on the totals' sum.

        If `after` has tensors, the buckets wait for them and are then sent one by one. Released
        together, they would reach Horovod in any order, and it would keep to that in later steps.
        """
        sums: list[tf.Tensor] = []
        for number, bucket in enumerate(buckets):
            # Horovod names a tensor by its place in the list, so Nones fill the earlier places.
            tensors = [*[None] * number, bucket]
            variables = self._variables[: number + 1]
            # In our build of Horovod, a GPU does not wait for an all-reduce named "unawaited".
            kind = "awaited" if number == len(buckets) - 1 else "unawaited"
            scope = tf.name_scope(f"bucket_{number}/{kind}")
            waits_for = [*after, *sums] if after else []
            with scope, tf.control_dependencies(waits_for):
                bucket_sum, _ = self._optimizer.compute_gradients(tensors, variables)[-1]
            sums.append(bucket_sum)
        # NCCL has one stream, so to wait for the totals is to wait for what was queued before.
        # They need not follow the last bucket, and so travel in the same cycle of Horovod's.
        with tf.control_dependencies([*after, *sums[:-1]] if self._world.queues_sums else []):
            return sums, self._world.sum(totals, "totals")


def connect(world: World) -> None:
    """Makes NCCL's connections with a tiny sum, so that a hang there is not taken for compiling."""
    if world.size > 1:
        add_up = GradientSum(world, 1)
        # Two tensors, since TensorFlow would merge two sums of one.
        bucket = tf.zeros(1)
        totals = tf.zeros(2)
        with world.doing("the first all-reduce", "connecting"):
            _, summed_totals = tf.function(add_up, autograph=False)([bucket], totals)
            summed_totals.numpy()  # waits for the device
