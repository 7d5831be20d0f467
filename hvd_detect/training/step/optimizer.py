"""The optimizer and the weights' EMA. Both act after the all-reduce, so all ranks decide alike."""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from hvd_detect.config.schema import OptimizerConfig
from hvd_detect.models.model import Model, build_model
from hvd_detect.nn.scope import Role, VariableStore
from hvd_detect.runs.stored_model import AVERAGE
from hvd_detect.training.step.muon import orthogonalised

_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_GROWTH = 1000
# Each rule's slots, with their first values.
# TensorFlow 1's mean square starts at one, which keeps first steps small.
_SLOTS = {
    "sgd": {"momentum": 0.0},
    "adamw": {"momentum": 0.0, "second_moment": 0.0},
    "adam": {"momentum": 0.0, "second_moment": 0.0},
    "rmsprop": {"momentum": 0.0, "second_moment": 1.0},
    "muon": {"momentum": 0.0},
}


class Optimizer:
    """SGD, Adam, AdamW, RMSProp and Muon, as published recipes mean them.

    Keras's SGD keeps the rate inside the velocity and decouples its weight decay.
    """

    def __init__(self, config: OptimizerConfig, store: VariableStore, scale_loss: bool) -> None:
        weights = {name: each for name, each in store.variables.items() if each.trainable}
        self._roles = store.roles
        self._config = config
        self._weights = weights
        self._scale_loss = scale_loss
        self.weights = list(weights.values())
        self.variables = {
            f"{name}/{slot}": tf.Variable(tf.fill(weight.shape, first), trainable=False)
            for name, weight in weights.items()
            for slot, first in _SLOTS[self._rule(name)].items()
        }
        self._updates = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.variables["updates"] = self._updates
        self._loss_scale = tf.Variable(_FIRST_LOSS_SCALE, trainable=False)
        self._clean_steps = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.variables |= {"loss_scale": self._loss_scale, "clean_steps": self._clean_steps}

    def loss_scale(self) -> tf.Tensor:
        """Returns the factor that keeps float16 gradients from underflowing."""
        return self._loss_scale.read_value() if self._scale_loss else tf.constant(1.0)

    def updates(self) -> tf.Tensor:
        """Returns how many updates have been applied."""
        return tf.cast(self._updates, tf.float32)

    def apply(
        self, gradients: list[tf.Tensor], rate: tf.Tensor, allowed: tf.Tensor, xla: bool = False
    ) -> tf.Tensor:
        """Updates the weights if `allowed` and the gradients' norm is finite. Returns that norm."""
        scale = self.loss_scale()
        factor = 1 / scale
        norm = tf.linalg.global_norm(gradients) * factor
        if self._config.clip_norm:
            factor *= self._config.clip_norm / tf.maximum(norm, self._config.clip_norm)

        def update() -> None:
            count = tf.cast(self._updates.assign_add(1), tf.float32)
            for_muon = {}
            for name, gradient in zip(self._weights, gradients, strict=True):
                if self._rule(name) == "muon":
                    for_muon[name] = gradient * factor
                else:
                    self._update(name, gradient * factor, rate, count)
            self._update_by_muon(for_muon, rate)

        finite = tf.math.is_finite(norm)
        # A slot is named "WEIGHT/SLOT". The counters and the loss scale have no slash.
        slots = [variable for name, variable in self.variables.items() if "/" in name]
        only_if(finite & allowed, update, [*self.weights, *slots, self._updates], xla)
        if self._scale_loss:
            self._adapt_loss_scale(scale, finite, allowed)
        return norm

    def _adapt_loss_scale(self, scale: tf.Tensor, finite: tf.Tensor, allowed: tf.Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        clean_steps = tf.where(finite, self._clean_steps + 1, 0)
        growth = tf.where(clean_steps >= _STEPS_BEFORE_GROWTH, 2.0, 1.0)
        factor = tf.where(finite, growth, 0.5)
        self._loss_scale.assign(scale * tf.where(allowed, factor, 1.0))
        clean_steps %= _STEPS_BEFORE_GROWTH
        self._clean_steps.assign(tf.where(allowed, clean_steps, self._clean_steps))

    def _rule(self, name: str) -> str:
        """Names a variable's rule. Muon leaves biases, norms and depthwise kernels to AdamW."""
        is_kernel = self._roles[name].decayed and self._weights[name].shape.rank > 1
        return "adamw" if self._config.type == "muon" and not is_kernel else self._config.type

    def _rate_and_decay(self, name: str, rate: tf.Tensor) -> tuple[tf.Tensor, float]:
        """Returns the learning rate and the weight decay of that variable's group."""
        config = self._config
        role = self._roles[name]
        decay = 0.0
        if role.decayed:
            decay = _of_group(config.weight_decays, name, role, config.weight_decay)
        factor = _of_group(config.rate_factors, name, role, 1.0)
        if factor == 1:
            return rate, decay
        return rate * factor, decay

    def _update_by_muon(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        momentum = self._config.momentum
        groups = [self._rate_and_decay(name, rate) for name in gradients]
        nesterov = []
        for name, gradient in gradients.items():
            velocity = self.variables[f"{name}/momentum"]
            updated_velocity = velocity.assign(momentum * velocity + gradient)
            nesterov.append(gradient + momentum * updated_velocity)
        steps = orthogonalised(nesterov, [own_rate for own_rate, _ in groups])
        for name, step, (own_rate, decay) in zip(gradients, steps, groups, strict=True):
            weight = self._weights[name]
            weight.assign(weight * (1 - own_rate * decay) - step, read_value=False)

    def _update(self, name: str, gradient: tf.Tensor, rate: tf.Tensor, count: tf.Tensor) -> None:
        """Updates one variable, by any rule that TensorFlow has a single op for."""
        config = self._config
        weight = self._weights[name]
        rule = self._rule(name)
        slots = {slot: self.variables[f"{name}/{slot}"].handle for slot in _SLOTS[rule]}
        rate, decay = self._rate_and_decay(name, rate)
        if decay and rule == "adamw":
            weight.assign_sub(weight * (rate * decay), read_value=False)
        elif decay:
            # L2 joins the gradient after the all-reduce, so it counts once on any number of ranks.
            gradient += decay * weight
        common = {"var": weight.handle, "lr": rate, "grad": gradient}
        if rule == "sgd":
            tf.raw_ops.ResourceApplyMomentum(
                accum=slots["momentum"], momentum=config.momentum, **common
            )
        elif rule == "rmsprop":
            tf.raw_ops.ResourceApplyRMSProp(
                ms=slots["second_moment"],
                mom=slots["momentum"],
                rho=config.rmsprop_decay,
                momentum=config.momentum,
                epsilon=config.rmsprop_epsilon,
                **common,
            )
        else:
            beta2_power = config.beta2**count
            # The kernel adds epsilon before the bias correction, as TensorFlow's Adam does.
            # AdamW's paper adds it after.
            correction = tf.sqrt(1 - beta2_power) if rule == "adamw" else 1.0
            tf.raw_ops.ResourceApplyAdam(
                m=slots["momentum"],
                v=slots["second_moment"],
                beta1_power=config.momentum**count,
                beta2_power=beta2_power,
                beta1=config.momentum,
                beta2=config.beta2,
                epsilon=config.adam_epsilon * correction,
                **common,
            )


def only_if(
    condition: tf.Tensor, change: Callable[[], None], changed: Sequence[tf.Variable], xla: bool
) -> None:
    """Makes a change to those variables if the condition holds.

    To branch, the host must wait for a GPU. XLA fuses a choice of old or new values at no cost.
    """
    if not xla:
        tf.cond(condition, change, lambda: None)
        return
    before = [variable.read_value() for variable in changed]
    change()
    for variable, old in zip(changed, before, strict=True):
        variable.assign(tf.where(condition, variable, old), read_value=False)


def _of_group(values: Mapping[str, float], name: str, role: Role, default: float) -> float:
    """Returns the value of the narrowest group that holds a variable: a prefix, or the backbone."""

    def holds_it(group: str) -> bool:
        return role.in_backbone if group == "backbone" else name.startswith(group)

    groups = list(filter(holds_it, values))
    return values[max(groups, key=len)] if groups else default


class Ema:
    """An exponential moving average of a model. Where a run has one, it is what is scored."""

    def __init__(self, model: Model, decay: float) -> None:
        """With no `decay`, it has no variables, and its model is the trained one."""
        self._decay = decay
        self._sources = {
            name: variable
            for name, variable in model.variables.items()
            if decay and (variable.trainable or name in model.store.moving)
        }
        self._averages = {
            name: tf.Variable(source, trainable=source.trainable)
            for name, source in self._sources.items()
        }
        self.variables = {AVERAGE + name: each for name, each in self._averages.items()}
        self.model = model
        if decay:
            given = model.variables | self._averages
            self.model = build_model(model.config, model.classes, model.precision, variables=given)

    def restart(self) -> None:
        for name, average in self._averages.items():
            average.assign(self._sources[name])

    def update(self, updates: tf.Tensor) -> None:
        # As in TensorFlow 1, it forgets faster at first, so that it suits a short run too.
        rate = 1 - tf.minimum(self._decay, (1 + updates) / (10 + updates))
        for name, average in self._averages.items():
            average.assign_add(rate * (self._sources[name] - average), read_value=False)
