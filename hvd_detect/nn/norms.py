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
    """The settings of a `Norm`."""

    kind: str  # frozen, group, ghost or sync
    epsilon: float = 1e-5
    initial_scale: float = 1.0
    ghost_size: int = 4
    momentum: float = 0.9  # of the moving statistics
    has_scale: bool = True
    has_bias: bool = True


class Norm:
    """A norm over [images, rows, columns, channels], of one of four kinds.

    `frozen` is batch norm with fixed statistics, and `group` is group norm. `ghost` is batch norm
    over a few neighbouring images, and `sync` is batch norm over the global batch.
    """

    def __init__(self, scope: Scope, channels: int, spec: NormSpec) -> None:
        self._spec = spec
        self._epsilon = spec.epsilon
        self._kind = spec.kind
        if not scope.learns and spec.kind != "group":
            # A layer that is not trained keeps its statistics too.
            self._kind = "frozen"
        is_frozen = self._kind == "frozen"
        shape = (channels,)
        add = partial(scope.add, shape=shape, trainable=not is_frozen)
        self._bias = add("bias", initial=0.0) if spec.has_bias else tf.zeros(shape)
        self._scale = add("scale", initial=spec.initial_scale) if spec.has_scale else tf.ones(shape)
        if is_frozen:
            self._mean = scope.add("mean", shape, 0.0, trainable=False)
            self._variance = scope.add("variance", shape, 1.0, trainable=False)
        elif self._kind != "group":
            self._mean = scope.add_moving("mean", shape, 0.0)
            self._variance = scope.add_moving("variance", shape, 1.0)

    def as_affine(self) -> tuple[tf.Tensor, tf.Tensor] | None:
        """The norm as a factor and a shift, each [channels], or None if it measures its input."""
        context = current_context()
        is_frozen = self._kind == "frozen"
        if self._kind == "group" or (context.is_training and not is_frozen):
            return None
        values = [self._scale, self._bias, self._mean, self._variance]
        if is_frozen and context.fixes_norms:
            values = _as_constants(values)
        scale, bias, mean, variance = values
        factor = scale * tf.math.rsqrt(variance + self._epsilon)
        return factor, bias - mean * factor

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if affine := self.as_affine():
            return _scale_and_shift(x, *affine)
        if self._kind == "group":
            return group_norm(x, self._scale, self._bias, self._epsilon)
        y, means, variances = self._ghost(x) if self._kind == "ghost" else self._sync(x)
        self._record_statistic(self._mean, means)
        self._record_statistic(self._variance, variances)
        return y

    def _record_statistic(self, moving: tf.Variable, measured: tf.Tensor) -> None:
        """Moves a statistic towards what each group of images measured: [groups, channels]."""
        context = current_context()
        change = (1 - self._spec.momentum) * (measured - moving)
        images_per_group = context.images // measured.shape[0]
        context.record_update(moving, tf.repeat(change, images_per_group, 0))

    def _ghost(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Normalises each group of images by itself. The first axis may also be their regions.

        Returns the output, and the groups' means and unbiased variances: [groups, channels].
        """
        groups, spare = divmod(current_context().images, self._spec.ghost_size)
        assert not spare, "a pass holds whole groups"
        parts = tf.split(x, groups) if groups > 1 else [x]
        results = [
            tf.compat.v1.nn.fused_batch_norm(part, self._scale, self._bias, epsilon=self._epsilon)
            for part in parts
        ]
        outputs, means, variances = zip(*results, strict=True)
        return tf.concat(outputs, 0), tf.stack(means), tf.stack(variances)

    def _sync(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Normalises over the images of all ranks.

        Returns the output, and the mean and the unbiased variance: [1, channels].
        """
        mean, variance = tf.nn.moments(tf.cast(x, tf.float32), [0, 1, 2])
        # In float32, the mean of squares less the square of the mean would lose a small variance.
        mean = tf.cast(mean, tf.float64)
        variance = tf.cast(variance, tf.float64)
        cells = math.prod(x.shape[:3])
        local_sums = cells * tf.stack([tf.ones_like(mean), mean, variance + mean * mean])
        count, total, squares = tf.unstack(current_context().sum_over_ranks(local_sums))

        mean = total / count
        variance = squares / count - mean * mean
        unbiased = variance * count / tf.maximum(count - 1, 1)
        mean = tf.cast(mean, tf.float32)
        variance = tf.cast(variance, tf.float32)
        unbiased = tf.cast(unbiased, tf.float32)
        factor = self._scale * tf.math.rsqrt(variance + self._epsilon)
        y = _scale_and_shift(tf.cast(x, tf.float32) - mean, factor, self._bias)
        return tf.cast(y, x.dtype), mean[None], unbiased[None]


class LayerNorm:
    """Normalises the last axis of [..., channels], in float32 whatever the input's type is."""

    def __init__(
        self,
        scope: Scope,
        channels: int,
        epsilon: float = 1e-5,
        has_scale: bool = True,
        has_bias: bool = True,
    ) -> None:
        self._epsilon = epsilon
        shape = (channels,)
        self._bias = scope.add("bias", shape, 0.0) if has_bias else tf.zeros(shape)
        self._scale = scope.add("scale", shape, 1.0) if has_scale else tf.ones(shape)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        in_float32 = tf.cast(x, tf.float32)
        centred = in_float32 - tf.reduce_mean(in_float32, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        normed = centred * tf.math.rsqrt(variance + self._epsilon)
        return tf.cast(normed * self._scale + self._bias, x.dtype)


def group_norm(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, epsilon: float = 1e-5) -> tf.Tensor:
    """Group norm with up to 32 groups, of at least 8 channels where the width allows.

    x: [images, rows, columns, channels]; scale, bias: [channels].
    """
    channels = x.shape[-1]
    groups = math.gcd(channels, min(32, max(1, channels // 8)))
    if native := native_ops():
        return native.group_norm(x, groups, epsilon) * scale + bias
    group_of_channel = tf.constant(np.arange(channels, dtype=np.int32) // (channels // groups))

    def group_mean(by_channel: tf.Tensor) -> tf.Tensor:
        """Replaces each value of [images, 1, 1, channels] with the mean of its group."""
        means = tf.reduce_mean(reshaped(by_channel, [1, 1, groups, -1]), 4)
        return tf.gather(means, group_of_channel, axis=3)

    def spatial_mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values, [1, 2], keepdims=True)

    # The gradient that TensorFlow derives has twice the passes over the map, and thrice the ops.
    @tf.custom_gradient
    def normed(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Any]:
        centred = x - group_mean(spatial_mean(x))
        variance = group_mean(spatial_mean(tf.square(centred)))
        inverse_std = tf.math.rsqrt(variance + epsilon)
        factor = inverse_std * scale

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            mean_upstream = spatial_mean(upstream)
            mean_times_normed = spatial_mean(upstream * centred) * inverse_std
            through_mean = inverse_std * group_mean(mean_upstream * scale)
            through_variance = inverse_std * group_mean(mean_times_normed * scale)
            cells = x.shape[1] * x.shape[2]
            scale_gradient = cells * tf.reduce_sum(mean_times_normed, [0, 1, 2])
            bias_gradient = cells * tf.reduce_sum(mean_upstream, [0, 1, 2])
            x_gradient = upstream * factor - centred * (through_variance * inverse_std)
            return x_gradient - through_mean, scale_gradient, bias_gradient

        return tf.nn.bias_add(centred * factor, bias), gradients

    y = normed(tf.cast(x, tf.float32), tf.convert_to_tensor(scale), tf.convert_to_tensor(bias))
    return tf.cast(y, x.dtype)


def _as_constants(variables: list[tf.Variable]) -> list[tf.Tensor]:
    """The variables' present values, as constants of the graph that is being traced."""
    with tf.init_scope():
        values = [variable.numpy() for variable in variables]
    return [tf.constant(value) for value in values]


def _scale_and_shift(x: tf.Tensor, factor: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(x * tf.cast(factor, x.dtype), tf.cast(shift, x.dtype))
