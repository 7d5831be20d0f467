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


class LocalSums(NamedTuple):
    """Sums over a rank's images, divided by the global batch. Over all ranks they add to a mean."""

    buckets: list[Bucket]  # of the gradients
    terms: dict[str, tf.Tensor]  # of the loss; scalars
    moving_updates: tf.Tensor
    image_losses: tf.Tensor  # [local batch], undivided


class _PassResult(NamedTuple):
    moving_updates: tf.Tensor
    gradients: list[tf.Tensor]
    terms: dict[str, tf.Tensor]  # each [images]


class Gradients:
    """Goes over a local batch in one pass or several.

    It takes batches of `rows` images. Those beyond the local batch fill the last pass, and weigh
    nothing.
    """

    def __init__(
        self, model: Model, optimizer: Optimizer, buckets: Buckets, plan: Plan, world: World
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._buckets = buckets
        self._world = world
        self._local_batch = plan.local_batches[world.rank]
        self._global_batch = plan.global_batch
        self._passes, self._pass_size = plan.passes(self._local_batch)
        # Under XLA, frozen norms become constants. They are half of a ResNet's variables, and each
        # variable costs time at each launch.
        self._fixes_norms = bool(plan.config.train.xla)
        self.rows = self._passes * self._pass_size

    def __call__(self, batch: Batch, counted: tf.Tensor) -> LocalSums:
        """counted: [rows], 1 for an image that counts and 0 for any other."""
        image_weights = counted / self._global_batch
        total = self._all_passes(batch, image_weights)
        return LocalSums(
            buckets=self._buckets.pack(total.gradients),
            terms={name: tf.reduce_sum(term * image_weights) for name, term in total.terms.items()},
            moving_updates=total.moving_updates,
            image_losses=tf.add_n(list(total.terms.values()))[: self._local_batch],
        )

    def _one_pass(self, batch: Batch, image_weights: tf.Tensor) -> _PassResult:
        with tf.GradientTape() as tape:
            terms, updates = self._model.training_pass(
                batch, self._sum_over_ranks, self._fixes_norms
            )
            objective = tf.reduce_sum(tf.add_n(list(terms.values())) * image_weights)
            objective *= self._optimizer.loss_scale()
        if stray := self._model.find_stray(tape):
            raise InputError(f"{self._model.spec.title}: {stray}")
        gradients = tape.gradient(objective, self._optimizer.weights, unconnected_gradients="zero")
        return _PassResult(
            moving_updates=tf.reduce_sum(updates * image_weights[:, None], 0),
            gradients=list(map(tf.convert_to_tensor, gradients)),
            terms=terms,
        )

    def _all_passes(self, batch: Batch, image_weights: tf.Tensor) -> _PassResult:
        if self._passes == 1:
            return self._one_pass(batch, image_weights)
        one_pass = tf.function(self._one_pass, autograph=False)
        by_pass = [self._passes, self._pass_size]

        def inputs_of(number: tf.Tensor | int) -> Any:
            # For uint8, neither tf.gather nor tf.slice has a GPU kernel, but indexing has.
            def rows(field: tf.Tensor | None) -> tf.Tensor | None:
                if field is None:
                    return None
                return tf.reshape(field, [*by_pass, *field.shape[1:]])[number]

            return tf.nest.map_structure(rows, (batch, image_weights))

        def add_pass(number: tf.Tensor, total: _PassResult) -> tuple[tf.Tensor, _PassResult]:
            result = one_pass(*inputs_of(number))
            is_this_pass = tf.one_hot(number, self._passes, True, False)[:, None]
            return number + 1, _PassResult(
                moving_updates=total.moving_updates + result.moving_updates,
                gradients=tf.nest.map_structure(tf.add, total.gradients, result.gradients),
                terms={
                    name: tf.where(is_this_pass, result.terms[name], earlier)
                    for name, earlier in total.terms.items()
                },
            )

        layout = one_pass.get_concrete_function(*inputs_of(0)).structured_outputs
        zeros = _PassResult(
            moving_updates=tf.zeros(layout.moving_updates.shape),
            gradients=[tf.zeros(weight.shape) for weight in self._optimizer.weights],
            terms={name: tf.zeros(by_pass) for name in layout.terms},
        )
        # One pass at a time: the point is to hold only one pass's activations.
        _, total = tf.while_loop(
            lambda number, _: number < self._passes, add_pass, (0, zeros), parallel_iterations=1
        )
        terms = {name: tf.reshape(term, [-1]) for name, term in total.terms.items()}
        return total._replace(terms=terms)

    def _sum_over_ranks(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        # An idle rank has only a filler image, which must add nothing to the sum.
        weight = 1 if self._local_batch else 0
        return differentiable_sum(self._world, tensor * weight, name)


def differentiable_sum(world: World, tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Sums over the ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @tf.custom_gradient
    def total(local: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return world.sum(local, name), lambda gradient: world.sum(gradient, f"{name}_gradient")

    return total(tensor)
