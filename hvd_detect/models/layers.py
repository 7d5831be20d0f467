"""Layers on [images, rows, columns, channels]. Variables are float32; maths follows the input."""

import math
from collections.abc import Callable

import tensorflow as tf

from hvd_detect.models.parameters import Initializer, Scope, by_fan_in, normal

Layer = Callable[[tf.Tensor], tf.Tensor]

_EPSILON = 1e-5
_BEFORE_RELU = by_fan_in(2)


class Conv:
    """A convolution with symmetric padding, then a bias, a frozen batch norm or a group norm."""

    def __init__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        size: int = 3,
        stride: int = 1,
        norm: str | None = None,
        initial: Initializer = _BEFORE_RELU,
        initial_scale: float = 1.0,
        initial_bias: float = 0.0,
    ) -> None:
        self._stride, self._norm = stride, norm
        self._kernel = scope.add("kernel", (size, size, *channels), initial)
        shape, frozen = channels[1:], norm == "frozen"
        self._bias = scope.add("bias", shape, initial_bias, fixed=frozen)
        if norm:
            self._scale = scope.add("scale", shape, initial_scale, fixed=frozen)
        if frozen:
            self._mean = scope.add("mean", shape, 0.0, fixed=True)
            self._variance = scope.add("variance", shape, 1.0, fixed=True)

    def __call__(self, x: tf.Tensor, strided: bool = True) -> tf.Tensor:
        kernel, bias, stride = self._kernel, self._bias, self._stride if strided else 1
        if self._norm == "frozen":
            # Folded into the kernel, it costs no pass over the activations.
            scale = self._scale * tf.math.rsqrt(self._variance + _EPSILON)
            kernel, bias = kernel * scale, bias - self._mean * scale
        x = convolve(x, tf.cast(kernel, x.dtype), stride)
        if self._norm == "group":
            return group_norm(x, self._scale, bias)
        return tf.nn.bias_add(x, tf.cast(bias, x.dtype))


class Dense:
    def __init__(
        self, scope: Scope, units: tuple[int, int], initial: Initializer = _BEFORE_RELU
    ) -> None:
        self._kernel = scope.add("kernel", units, initial)
        self._bias = scope.add("bias", units[1:], 0.0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        product = tf.matmul(x, tf.cast(self._kernel, x.dtype))
        return tf.nn.bias_add(product, tf.cast(self._bias, x.dtype))


class Tower:
    """3x3 convolutions of one width, each followed by a ReLU."""

    def __init__(
        self, scope: Scope, channels: tuple[int, int], depth: int, normed: bool, small: bool = False
    ) -> None:
        widths = [channels[0], *[channels[1]] * depth]
        norm = "group" if normed else None
        # A norm undoes the kernel's size, and small kernels turn faster at the same rate.
        initial = normal(0.01) if normed or small else _BEFORE_RELU
        self.channels = widths[-1]
        self._convs = [
            Conv(scope.child(f"conv{n}"), (widths[n - 1], widths[n]), norm=norm, initial=initial)
            for n in range(1, depth + 1)
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for conv in self._convs:
            x = tf.nn.relu(conv(x))
        return x


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """With symmetric padding, and round two cases that oneDNN leaves to a slow plain loop."""
    size = kernel.shape[0]
    if x.shape[0] == 1 and not tf.config.get_visible_devices("GPU"):
        return _convolve_in_halves(x, kernel, stride)
    # The other is the gradient on a map smaller than the kernel.
    if stride > 1 or min(x.shape[1:3]) < size:
        return tf.nn.conv2d(pad_evenly(x, size // 2), kernel, stride, "VALID")
    return tf.nn.conv2d(x, kernel, 1, "SAME")


def _convolve_in_halves(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """One image as a batch of two: on AVX2, a batch of one is hundreds of times slower."""
    size, margin = kernel.shape[0], kernel.shape[0] // 2
    rows = math.ceil(x.shape[1] / stride)
    half = math.ceil(rows / 2)
    start, span = half * stride, (half - 1) * stride + size
    below = max(start + span - margin - x.shape[1], 0)
    x = tf.pad(x, [[0, 0], [margin, below], [margin, margin], [0, 0]])
    halves = tf.concat([x[:, :span], x[:, start : start + span]], 0)
    y = tf.nn.conv2d(halves, kernel, stride, "VALID")
    return tf.reshape(y, [1, 2 * half, *y.shape[2:]])[:, :rows]


def pad_evenly(x: tf.Tensor, margin: int) -> tf.Tensor:
    """With a stride, "SAME" pads one side more, which shifts what PyTorch's weights see."""
    return tf.pad(x, [[0, 0], [margin, margin], [margin, margin], [0, 0]]) if margin else x


def group_norm(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Up to 32 groups, of at least 8 channels where the width allows."""
    images, channels = x.shape[0], x.shape[-1]
    groups = math.gcd(channels, min(32, max(1, channels // 8)))

    def group_mean(values: tf.Tensor) -> tf.Tensor:
        by_group = tf.reshape(tf.reduce_mean(values, [1, 2]), [images, groups, -1])
        means = tf.reduce_mean(by_group, 2, keepdims=True)
        return tf.reshape(tf.broadcast_to(means, by_group.shape), [images, 1, 1, channels])

    centred = tf.cast(x, tf.float32)
    centred -= group_mean(centred)
    factor = tf.math.rsqrt(group_mean(tf.square(centred)) + _EPSILON) * scale
    return tf.cast(tf.nn.bias_add(centred * factor, bias), x.dtype)


def per_anchor(prediction: tf.Tensor, values: int) -> tf.Tensor:
    """[images, rows, columns, anchors per cell * values] -> float32 [images, anchors, values]"""
    return tf.cast(tf.reshape(prediction, [prediction.shape[0], -1, values]), tf.float32)
