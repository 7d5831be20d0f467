"""The forward and backward pass over one rank's local batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from hvd_detect.data.batch import Batch
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model
from hvd_detect.training.planning.plan import Plan
from hvd_detect.training.step.buckets import Bucket, Buckets
from hvd_detect.training.step.optimizer import Optimizer


class Sums(NamedTuple):
    """Over a rank's images, divided by the global batch so that their sum over ranks is a mean."""

    buckets: list[Bucket]  # of the gradients
    terms: dict[str, tf.Tensor]  # of the loss; scalars
    updates: tf.Tensor  # of the model's moving variables
    image_losses: tf.Tensor  # [local batch], undivided


class _PassSums(NamedTuple):
    sums: list[tf.Tensor]  # the moving variables' updates, then the gradients
    terms: dict[str, tf.Tensor]  # each [images]


class Gradients:
    """Goes over a local batch in one pass or several.

    It takes batches of `rows` images. Those beyond the local batch fill the last pass, and weigh
    nothing.
    """

    def __init__(
        self, model: Model, optimizer: Optimizer, buckets: Buckets, plan: Plan, world: World
    ) -> None:
        self._model, self._optimizer, self._buckets, self._world = model, optimizer, buckets, world
        self._local_batch, self._global_batch = plan.local_batches[world.rank], plan.global_batch
        self._passes, self._pass_size = plan.passes(self._local_batch)
        # Frozen norms are half of a ResNet's variables, and each costs time at each launch.
        self._fixes_norms = bool(plan.config.train.xla)
        self.rows = self._passes * self._pass_size

    def __call__(self, batch: Batch, counted: tf.Tensor) -> Sums:
        """counted: [rows], 1 for an image that counts and 0 for any other."""
        weights = counted / self._global_batch
        (updates, *gradients), terms = self._all_passes(batch, weights)
        return Sums(
            self._buckets.pack(gradients),
            {name: tf.reduce_sum(each * weights) for name, each in terms.items()},
            updates,
            tf.add_n(list(terms.values()))[: self._local_batch],
        )

    def _one_pass(self, batch: Batch, weights: tf.Tensor) -> _PassSums:
        with tf.GradientTape() as tape:
            terms, updates = self._model.training_pass(
                batch, self._sum_over_ranks, self._fixes_norms
            )
            objective = tf.reduce_sum(tf.add_n(list(terms.values())) * weights)
            objective *= self._optimizer.loss_scale()
        if stray := self._model.find_stray(tape):
            raise InputError(f"{self._model.spec.title}: {stray}")
        gradients = tape.gradient(objective, self._optimizer.weights, unconnected_gradients="zero")
        updates = tf.reduce_sum(updates * weights[:, None], 0)
        return _PassSums([updates, *map(tf.convert_to_tensor, gradients)], terms)

    def _all_passes(self, batch: Batch, weights: tf.Tensor) -> _PassSums:
        if self._passes == 1:
            return self._one_pass(batch, weights)
        one_pass = tf.function(self._one_pass, autograph=False)

        def inputs(number: tf.Tensor | int) -> Any:
            # For uint8, neither tf.gather nor tf.slice has a GPU kernel, but indexing has.
            def rows(x: tf.Tensor | None) -> tf.Tensor | None:
                if x is None:
                    return None
                return tf.reshape(x, [self._passes, self._pass_size, *x.shape[1:]])[number]

            return tf.nest.map_structure(rows, (batch, weights))

        def add_pass(number: tf.Tensor, total: _PassSums) -> tuple[tf.Tensor, _PassSums]:
            sums, terms = one_pass(*inputs(number))
            row = tf.one_hot(number, self._passes, True, False)[:, None]
            return number + 1, _PassSums(
                tf.nest.map_structure(tf.add, total.sums, sums),
                tf.nest.map_structure(lambda a, b: tf.where(row, a, b), terms, total.terms),
            )

        shape = [self._passes, self._pass_size]
        layout = one_pass.get_concrete_function(*inputs(0)).structured_outputs
        nothing = _PassSums(
            [tf.zeros(each.shape) for each in (layout.sums[0], *self._optimizer.weights)],
            tf.nest.map_structure(lambda _: tf.zeros(shape), layout.terms),
        )
        # One pass at a time: the point is to hold only one pass's activations.
        _, total = tf.while_loop(
            lambda number, _: number < self._passes, add_pass, (0, nothing), parallel_iterations=1
        )
        flat = tf.nest.map_structure(lambda x: tf.reshape(x, [-1]), total.terms)
        return _PassSums(total.sums, flat)

    def _sum_over_ranks(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        # An idle rank has only a filler.
        return differentiable_sum(self._world, tensor * min(self._local_batch, 1), name)


def differentiable_sum(world: World, tensor: tf.Tensor, name: str) -> tf.Tensor:
    """A sum over the ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @tf.custom_gradient
    def total(local: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return world.sum(local, name), lambda gradient: world.sum(gradient, f"{name}_gradient")

    return total(tensor)
