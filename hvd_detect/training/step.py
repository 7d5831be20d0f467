"""One training step, as one graph: forward, backward, all-reduce, update."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import Config
from hvd_detect.data.batch import Batch
from hvd_detect.distributed.optimizer import GradientSum
from hvd_detect.distributed.world import World
from hvd_detect.models.detector import Detector, Losses
from hvd_detect.training.optimizers import Optimizer
from hvd_detect.training.schedule import divide_share


class Outcome(NamedTuple):
    loss: tf.Tensor  # the mean over the global batch, like each of its terms
    terms: dict[str, tf.Tensor]
    gradient_norm: tf.Tensor
    image_losses: tf.Tensor  # [share], this rank's own


class _Work(NamedTuple):
    gradients: list[tf.Tensor]
    losses: Losses


class TrainStep:
    """Takes batches of `places` images, of which the first `share` count."""

    def __init__(self, model: Detector, config: Config, share: int, world: World) -> None:
        assert config.train.global_batch is not None
        self._model, self._share, self._global_batch = model, share, config.train.global_batch
        self._passes, self._pass_size = divide_share(share, config.train.micro_batch)
        self.places = self._passes * self._pass_size
        trainable = {name: each for name, each in model.variables.items() if each.trainable}
        self._trainable = list(trainable.values())
        self.optimizer = Optimizer(config.optimizer, trainable, model.precision == "float16")
        self._sum = GradientSum(world, self._trainable)
        self._compiled = tf.function(self._step, autograph=False)
        self._pass = self._one_pass
        if config.train.xla or self._passes > 1:
            self._pass = tf.function(self._one_pass, autograph=False, jit_compile=config.train.xla)

    def __call__(self, batch: Batch, learning_rate: float) -> Outcome:
        return self._compiled(batch, tf.constant(learning_rate, tf.float32))

    def _step(self, batch: Batch, learning_rate: tf.Tensor) -> Outcome:
        weights = tf.cast(tf.range(self.places) < self._share, tf.float32) / self._global_batch
        gradients, losses = self._all_passes(batch, weights * self.optimizer.loss_scale())
        totals = tf.reduce_sum(tf.stack(tf.nest.flatten(losses)) * weights, axis=1)
        gradients, totals = self._sum(gradients, totals)

        means = tf.nest.pack_sequence_as(losses, tf.unstack(totals))
        loss = tf.add_n(list(means.terms.values()))
        norm = self.optimizer.apply(gradients, learning_rate, allowed=tf.math.is_finite(loss))
        self._model.observe(means.statistics)
        image_losses = tf.add_n(list(losses.terms.values()))[: self._share]
        return Outcome(loss, means.terms, norm, image_losses)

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
