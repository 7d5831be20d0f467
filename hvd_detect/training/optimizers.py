"""What happens to gradients after the all-reduce, where every rank decides alike."""

from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.schema import OptimizerConfig

_ADAM_EPSILON = 1e-8
_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_GROWTH = 1000


class Optimizer:
    """SGD and AdamW as published recipes mean them, on TensorFlow's fused kernels.

    Keras's SGD keeps the rate inside the velocity and decouples its weight decay.
    """

    def __init__(
        self, config: OptimizerConfig, weights: Mapping[str, tf.Variable], scale_loss: bool
    ) -> None:
        self._config, self._weights, self._scale_loss = config, weights, scale_loss
        self.weights = list(weights.values())
        slots = ("momentum",) if config.type == "sgd" else ("momentum", "second_moment")
        self.variables = {
            f"{name}/{slot}": tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name, weight in weights.items()
            for slot in slots
        }
        self._updates = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.variables["updates"] = self._updates
        self._loss_scale = tf.Variable(_FIRST_LOSS_SCALE, trainable=False)
        self._clean_steps = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.variables |= {"loss_scale": self._loss_scale, "clean_steps": self._clean_steps}

    def loss_scale(self) -> tf.Tensor:
        """The factor that keeps float16 gradients from underflowing."""
        return self._loss_scale.read_value() if self._scale_loss else tf.constant(1.0)

    def apply(self, gradients: list[tf.Tensor], rate: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
        """Returns the gradients' norm. Nothing is updated where it is not finite."""
        scale = self.loss_scale()
        norm = tf.linalg.global_norm(gradients) / scale
        factor = 1 / scale
        if self._config.clip_norm:
            factor *= self._config.clip_norm / tf.maximum(norm, self._config.clip_norm)

        def update() -> None:
            count = tf.cast(self._updates.assign_add(1), tf.float32)
            for name, gradient in zip(self._weights, gradients, strict=True):
                self._update(name, gradient * factor, rate, count)

        finite = tf.math.is_finite(norm)
        tf.cond(finite & allowed, update, lambda: None)
        if self._scale_loss:
            clean = tf.where(finite, self._clean_steps + 1, 0)
            growth = tf.where(clean >= _STEPS_BEFORE_GROWTH, 2.0, 1.0)
            self._loss_scale.assign(scale * tf.where(finite, growth, 0.5))
            self._clean_steps.assign(clean % _STEPS_BEFORE_GROWTH)
        return norm

    def _update(self, name: str, gradient: tf.Tensor, rate: tf.Tensor, count: tf.Tensor) -> None:
        config, weight = self._config, self._weights[name]
        momentum = self.variables[f"{name}/momentum"]
        decay = config.weight_decay if name.endswith("/kernel") else 0.0
        if config.type == "sgd":
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=momentum.handle,
                lr=rate,
                grad=gradient + decay * weight if decay else gradient,
                momentum=config.momentum,
            )
            return
        if decay:
            weight.assign_sub(weight * (rate * decay), read_value=False)
        beta2_power = config.beta2**count
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=momentum.handle,
            v=self.variables[f"{name}/second_moment"].handle,
            beta1_power=config.momentum**count,
            beta2_power=beta2_power,
            lr=rate,
            beta1=config.momentum,
            beta2=config.beta2,
            # The kernel adds epsilon before the bias correction, and the paper after it.
            epsilon=_ADAM_EPSILON * tf.sqrt(1 - beta2_power),
            grad=gradient,
        )
