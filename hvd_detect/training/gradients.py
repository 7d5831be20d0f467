"""One rank's part of a step: the forward and backward pass over its share, as one graph."""

from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.data.batch import Batch
from hvd_detect.models.detector import Detector, Losses
from hvd_detect.training.optimizers import Optimizer
from hvd_detect.training.plan import Plan
from hvd_detect.training.schedule import divide_share


class Contribution(NamedTuple):
    """Divided by the global batch, so that the sum over the ranks is a mean."""

    gradients: list[tf.Tensor]
    losses: Losses  # scalars
    image_losses: tf.Tensor  # [share], undivided


class _Work(NamedTuple):
    gradients: list[tf.Tensor]
    losses: Losses


class Gradients:
    """Takes batches of `places` images, of which the rank's share count."""

    def __init__(self, model: Detector, optimizer: Optimizer, plan: Plan, rank: int) -> None:
        self._model, self._optimizer, self._trainable = model, optimizer, optimizer.weights
        self._share, self._global_batch = plan.shares[rank], plan.global_batch
        self._passes, self._pass_size = divide_share(self._share, plan.micro_batch)
        self.places = self._passes * self._pass_size
        self._compiled = tf.function(self._contribution, autograph=False)
        self._shapes_seen: set[tuple[int, ...]] = set()
        self._pass, xla = self._one_pass, plan.config.train.xla
        if xla or self._passes > 1:
            self._pass = tf.function(self._one_pass, autograph=False, jit_compile=xla)

    def __call__(self, batch: Batch, unread: Collection[int]) -> Contribution:
        """Returns once the device has finished, so that the call can be timed."""
        counted = [place < self._share and place not in unread for place in range(self.places)]
        contribution = self._compiled(batch, tf.constant(counted))
        contribution.image_losses.numpy()
        self._shapes_seen.add(_shapes(batch))
        return contribution

    def must_compile(self, batch: Batch) -> bool:
        return _shapes(batch) not in self._shapes_seen

    def _contribution(self, batch: Batch, counted: tf.Tensor) -> Contribution:
        weights = tf.cast(counted, tf.float32) / self._global_batch
        gradients, losses = self._all_passes(batch, weights * self._optimizer.loss_scale())
        sums = tf.nest.map_structure(lambda each: tf.reduce_sum(each * weights), losses)
        with tf.control_dependencies(gradients):
            image_losses = tf.add_n(list(losses.terms.values()))[: self._share]
        return Contribution(gradients, sums, image_losses)

    def _one_pass(self, batch: Batch, weights: tf.Tensor) -> _Work:
        with tf.GradientTape() as tape:
            losses = self._model.losses(batch)
            objective = tf.reduce_sum(tf.add_n(list(losses.terms.values())) * weights)
        gradients = tape.gradient(objective, self._trainable, unconnected_gradients="zero")
        return _Work([tf.convert_to_tensor(gradient) for gradient in gradients], losses)

    def _all_passes(self, batch: Batch, weights: tf.Tensor) -> _Work:
        if self._passes == 1:
            return self._pass(batch, weights)

        def inputs(number: tf.Tensor | int) -> tuple[Batch, tf.Tensor]:
            places = number * self._pass_size + tf.range(self._pass_size)
            return tf.nest.map_structure(lambda x: tf.gather(x, places), (batch, weights))

        def add_pass(number: tf.Tensor, total: _Work) -> tuple[tf.Tensor, _Work]:
            gradients, losses = self._pass(*inputs(number))
            row = tf.one_hot(number, self._passes, True, False)[:, None]
            return number + 1, _Work(
                tf.nest.map_structure(tf.add, total.gradients, gradients),
                tf.nest.map_structure(lambda a, b: tf.where(row, a, b), losses, total.losses),
            )

        shape = [self._passes, self._pass_size]
        layout = self._pass.get_concrete_function(*inputs(0)).structured_outputs  # type: ignore[attr-defined]
        nothing = _Work(
            [tf.zeros(variable.shape) for variable in self._trainable],
            tf.nest.map_structure(lambda _: tf.zeros(shape), layout.losses),
        )
        # One pass at a time: the point is to hold only one pass's activations.
        _, total = tf.while_loop(
            lambda number, _: number < self._passes, add_pass, (0, nothing), parallel_iterations=1
        )
        flat = tf.nest.map_structure(lambda x: tf.reshape(x, [-1]), total.losses)
        return _Work(total.gradients, flat)


def _shapes(batch: Batch) -> tuple[int, ...]:
    return (*batch.images.shape, *batch.labels.shape)
