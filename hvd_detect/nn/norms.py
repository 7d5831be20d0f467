"""The four kinds of `model.norm`, and layer norm. None depends on how ranks divide a step."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.geometry.native import native_ops
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.context import current_context
from hvd_detect.nn.scope import Scope


class NormSpec(NamedTuple):
    kind: str  # frozen, group, ghost or sync
    epsilon: float = 1e-5
    initial_scale: float = 1.0
    ghost_size: int = 4
    momentum: float = 0.9  # of the moving statistics
    has_scale: bool = True
    has_bias: bool = True


class Norm:
    def __init__(self, scope: Scope, channels: int, spec: NormSpec) -> None:
        self._spec, self._epsilon = spec, spec.epsilon
        # A layer that is not trained keeps its statistics too.
        self._kind = spec.kind if scope.learns or spec.kind == "group" else "frozen"
        shape, frozen = (channels,), self._kind == "frozen"
        add = partial(scope.add, shape=shape, trainable=not frozen)
        self._bias = add("bias", initial=0.0) if spec.has_bias else tf.zeros(shape)
        self._scale = add("scale", initial=spec.initial_scale) if spec.has_scale else tf.ones(shape)
        if frozen:
            self._mean = scope.add("mean", shape, 0.0, trainable=False)
            self._variance = scope.add("variance", shape, 1.0, trainable=False)
        elif self._kind != "group":
            self._mean = scope.add_moving("mean", shape, 0.0)
            self._variance = scope.add_moving("variance", shape, 1.0)

    def as_affine(self) -> tuple[tf.Tensor, tf.Tensor] | None:
        """The norm as a factor and a shift, if that is all that it does in this pass."""
        if self._kind == "group" or (self._kind != "frozen" and current_context().is_training):
            return None
        values = self._scale, self._bias, self._mean, self._variance
        if self._kind == "frozen" and current_context().fixes_norms:
            values = self._as_constants()
        scale, bias, mean, variance = values
        factor = scale * tf.math.rsqrt(variance + self._epsilon)
        return factor, bias - mean * factor

    def _as_constants(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        with tf.init_scope():
            values = [x.numpy() for x in (self._scale, self._bias, self._mean, self._variance)]
        scale, bias, mean, variance = map(tf.constant, values)
        return scale, bias, mean, variance

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if affine := self.as_affine():
            return _scaled(x, *affine)
        if self._kind == "group":
            return group_norm(x, self._scale, self._bias, self._epsilon)
        y, means, variances = self._ghost(x) if self._kind == "ghost" else self._sync(x)
        context, rate = current_context(), 1 - self._spec.momentum
        for moving, seen in ((self._mean, means), (self._variance, variances)):
            change = tf.repeat(rate * (seen - moving), context.images // seen.shape[0], 0)
            context.record_update(moving, change)
        return y

    def _ghost(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The output, and each group's mean and unbiased variance. Rows are images or regions."""
        groups, spare = divmod(current_context().images, self._spec.ghost_size)
        assert not spare, "a pass holds whole groups"
        results = [
            tf.compat.v1.nn.fused_batch_norm(part, self._scale, self._bias, epsilon=self._epsilon)
            for part in (tf.split(x, groups) if groups > 1 else [x])
        ]
        parts, means, variances = zip(*results, strict=True)
        return tf.concat(parts, 0), tf.stack(means), tf.stack(variances)

    def _sync(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        # In float32, the mean of squares less the square of the mean would lose a small variance.
        moments = tf.nn.moments(tf.cast(x, tf.float32), [0, 1, 2])
        mean, variance = (tf.cast(each, tf.float64) for each in moments)
        local = math.prod(x.shape[:3]) * tf.stack(
            [tf.ones_like(mean), mean, variance + mean * mean]
        )
        count, total, squares = tf.unstack(current_context().sum_over_ranks(local))
        mean = total / count
        variance = squares / count - mean * mean
        unbiased = variance * count / tf.maximum(count - 1, 1)
        mean, variance, unbiased = (tf.cast(v, tf.float32) for v in (mean, variance, unbiased))
        factor = self._scale * tf.math.rsqrt(variance + self._epsilon)
        y = _scaled(tf.cast(x, tf.float32) - mean, factor, self._bias)
        return tf.cast(y, x.dtype), mean[None], unbiased[None]


class LayerNorm:
    """Normalises the channels of each cell, in float32 whatever the input is."""

    def __init__(
        self,
        scope: Scope,
        channels: int,
        epsilon: float = 1e-5,
        has_scale: bool = True,
        has_bias: bool = True,
    ) -> None:
        self._epsilon, shape = epsilon, (channels,)
        self._bias = scope.add("bias", shape, 0.0) if has_bias else tf.zeros(shape)
        self._scale = scope.add("scale", shape, 1.0) if has_scale else tf.ones(shape)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        exact = tf.cast(x, tf.float32)
        centred = exact - tf.reduce_mean(exact, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        normed = centred * tf.math.rsqrt(variance + self._epsilon)
        return tf.cast(normed * self._scale + self._bias, x.dtype)


def group_norm(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, epsilon: float = 1e-5) -> tf.Tensor:
    """Group norm with up to 32 groups, of at least 8 channels where the width allows."""
    channels = x.shape[-1]
    groups = math.gcd(channels, min(32, max(1, channels // 8)))
    if native := native_ops():
        return native.group_norm(x, groups, epsilon) * scale + bias
    group_of = tf.constant(np.arange(channels, dtype=np.int32) // (channels // groups))

    def group_mean(by_channel: tf.Tensor) -> tf.Tensor:
        means = tf.reduce_mean(reshaped(by_channel, [1, 1, groups, -1]), 4)
        return tf.gather(means, group_of, axis=3)

    def mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values, [1, 2], keepdims=True)

    # The gradient that TensorFlow derives has twice the passes over the map, and thrice the ops.
    @tf.custom_gradient
    def normed(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Any]:
        centred = x - group_mean(mean(x))
        inverse = tf.math.rsqrt(group_mean(mean(tf.square(centred))) + epsilon)
        factor = inverse * scale

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            plain, weighted = mean(upstream), mean(upstream * centred) * inverse
            shift, slope = (inverse * group_mean(each * scale) for each in (plain, weighted))
            cells = x.shape[1] * x.shape[2]
            of_scale, of_bias = (cells * tf.reduce_sum(v, [0, 1, 2]) for v in (weighted, plain))
            return upstream * factor - centred * (slope * inverse) - shift, of_scale, of_bias

        return tf.nn.bias_add(centred * factor, bias), gradients

    inputs = tf.cast(x, tf.float32), tf.convert_to_tensor(scale), tf.convert_to_tensor(bias)
    return tf.cast(normed(*inputs), x.dtype)


def _scaled(x: tf.Tensor, factor: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(x * tf.cast(factor, x.dtype), tf.cast(shift, x.dtype))
