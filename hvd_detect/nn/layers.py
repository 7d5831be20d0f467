"""Layers on feature maps: [images, rows, columns, channels].

Variables are always float32, and a layer computes in the type of its input.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import tensorflow as tf

from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.context import current_context
from hvd_detect.nn.convolution import Padding, convolve
from hvd_detect.nn.norms import Norm, NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Initializer, Scope, by_fan_in, normal

Layer = Callable[[tf.Tensor], tf.Tensor]

ACTIVATIONS = {"relu": tf.nn.relu, "relu6": tf.nn.relu6}
BEFORE_RELU = by_fan_in(2)
_USUAL_LOCAL_BATCH = 4  # images


class Conv:
    """A convolution, then a bias or a norm, then an activation.

    `channels` is (inputs, outputs), or (inputs, outputs for each input) if it is `depthwise`.
    Layers with the same `kernel_scope` share their kernel.
    """

    def __init__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        size: int | tuple[int, int] = 3,
        stride: int = 1,
        norm: NormSpec | None = None,
        activation: Layer | None = None,
        *,
        padding: Padding = "symmetric",
        depthwise: bool = False,
        dilation: int = 1,
        initial: Initializer = BEFORE_RELU,
        initial_bias: float | None = 0.0,
        kernel_scope: Scope | None = None,
    ) -> None:
        self._stride = stride
        self._padding = padding
        self._depthwise = depthwise
        self._dilation = dilation
        height, width = (size, size) if isinstance(size, int) else size
        inputs, outputs = channels
        if depthwise:
            outputs *= inputs
            initial = normal((2 / (height * width)) ** 0.5)
        self._kernel = (kernel_scope or scope).add(
            "depthwise" if depthwise else "kernel",
            (height, width, *channels),
            initial,
            # MobileNet's recipes spare depthwise kernels the weight decay.
            decayed=not depthwise,
            shared=kernel_scope is not None,
        )
        self._norm = Norm(scope, outputs, norm) if norm else None
        self._bias = None
        if not norm and initial_bias is not None:
            self._bias = scope.add("bias", (outputs,), initial_bias)
        self._activation = activation
        self._quantiser = Quantiser(scope)

    def __call__(self, x: tf.Tensor, strided: bool = True) -> tf.Tensor:
        """Applies the layer to [images, rows, columns, inputs], at stride 1 unless `strided`."""
        stride = self._stride if strided else 1
        kernel, bias = self._kernel_and_bias(x, stride)
        x = convolve(x, kernel, stride, self._padding, self._depthwise, self._dilation)
        if bias is not None:
            x = tf.nn.bias_add(x, tf.cast(bias, x.dtype))
        elif self._norm:
            x = self._norm(x)
        if self._activation:
            x = self._activation(x)
        return self._quantiser(x)

    def _kernel_and_bias(self, x: tf.Tensor, stride: int) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The kernel to apply to `x`, and the bias if there is one. A folded norm gives a bias."""
        kernel = self._kernel
        bias = self._bias
        if self._depthwise:
            # Folding and quantising both need the output's channels along the last axis.
            kernel = tf.reshape(kernel, [*self._kernel.shape[:2], 1, -1])
        if self._norm and self._should_fold(x, stride) and (affine := self._norm.as_affine()):
            factor, bias = affine
            kernel = kernel * factor
        kernel = tf.cast(self._quantiser.kernel(kernel), x.dtype)
        if self._depthwise:
            kernel = tf.reshape(kernel, self._kernel.shape)
        return kernel, bias

    def _should_fold(self, x: tf.Tensor, stride: int) -> bool:
        """Whether to fold the norm into the kernel, which pays if the output is the larger one."""
        context = current_context()
        # An export holds the folded kernel, so that is also the one to quantise.
        if self._quantiser.enabled or not context.is_training:
            return True
        # Folding changes the rounding, so the real size of the local batch must not decide.
        cells_per_image = math.prod(x.shape[:3]) // context.images
        values_per_channel = cells_per_image * _USUAL_LOCAL_BATCH // stride**2
        height, width, inputs, _ = self._kernel.shape
        weights_per_channel = height * width if self._depthwise else height * width * inputs
        return weights_per_channel <= values_per_channel


class SeparableConv:
    """A depthwise convolution with neither norm nor bias, and then a 1x1 convolution.

    The `rest` of the arguments, such as the norm and the activation, go to the 1x1 `Conv`.
    """

    def __init__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        size: int | tuple[int, int] = 3,
        stride: int = 1,
        *,
        padding: Padding = "same",
        kernel_scope: Scope | None = None,
        **rest: Any,
    ) -> None:
        self._spatial = Conv(
            scope.child("spatial"),
            (channels[0], 1),
            size,
            stride,
            padding=padding,
            depthwise=True,
            initial_bias=None,
            kernel_scope=kernel_scope,
        )
        self._pointwise = Conv(scope, channels, 1, kernel_scope=kernel_scope, **rest)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._pointwise(self._spatial(x))


class Dense:
    """A fully connected layer. `units` is (inputs, outputs)."""

    def __init__(
        self,
        scope: Scope,
        units: tuple[int, int],
        initial: Initializer = BEFORE_RELU,
        initial_bias: Initializer | float | None = 0.0,
    ) -> None:
        self._kernel = scope.add("kernel", units, initial, decayed=True)
        _, outputs = units
        self._bias = None
        if initial_bias is not None:
            self._bias = scope.add("bias", (outputs,), initial_bias)
        self._quantiser = Quantiser(scope)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """[..., inputs] -> [..., outputs]"""
        if x.shape.rank > 2:
            y = self(tf.reshape(x, [-1, x.shape[-1]]))
            return tf.reshape(y, [-1, *x.shape[1:-1], y.shape[-1]])
        product = tf.matmul(x, tf.cast(self._quantiser.kernel(self._kernel), x.dtype))
        if self._bias is not None:
            product = tf.nn.bias_add(product, tf.cast(self._bias, x.dtype))
        return self._quantiser(product)


class ChannelScale:
    """A learned factor for each channel: the LayerScale of Touvron et al. (2021)."""

    def __init__(self, scope: Scope, channels: int, initial: float) -> None:
        self._scale = scope.add("scale", (channels,), initial)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x * tf.cast(self._scale, x.dtype)


class Tower:
    """`depth` 3x3 convolutions, each followed by a ReLU. `channels` is (inputs, width).

    If `normed`, each has group norm. If `normed` or `small`, the kernels start near zero.
    """

    def __init__(
        self, scope: Scope, channels: tuple[int, int], depth: int, normed: bool, small: bool = False
    ) -> None:
        inputs, width = channels
        widths = [inputs] + [width] * depth
        norm = NormSpec("group") if normed else None
        # A norm undoes the kernel's size, and small kernels turn faster at the same rate.
        initial = normal(0.01) if normed or small else BEFORE_RELU
        self.channels = widths[-1]
        convolutions = [
            Conv(scope.child(f"conv{n}"), pair, norm=norm, activation=tf.nn.relu, initial=initial)
            for n, pair in enumerate(pairwise(widths), 1)
        ]
        self._layers = sequential(*convolutions)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._layers(x)


def gelu(x: tf.Tensor) -> tf.Tensor:
    """The exact GELU. TensorFlow's own uses erfc, which ONNX does not have."""
    in_float32 = tf.cast(x, tf.float32)
    return tf.cast(0.5 * in_float32 * (1 + tf.math.erf(in_float32 * math.sqrt(0.5))), x.dtype)


def silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


def hard_silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.nn.relu6(x + 3) * (1 / 6)


def gelu_tanh(x: tf.Tensor) -> tf.Tensor:
    """The GELU as tanh approximates it."""
    return tf.cast(tf.nn.gelu(tf.cast(x, tf.float32), approximate=True), x.dtype)


def sequential(*layers: Layer) -> Layer:
    """One layer that applies these layers in turn."""

    def apply(x: tf.Tensor) -> tf.Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return apply


def per_anchor(prediction: tf.Tensor, values: int) -> tf.Tensor:
    """Flattens a head's prediction into one row for each anchor.

    [images, rows, columns, anchors per cell * values] -> float32 [images, anchors, values]
    """
    return tf.cast(reshaped(prediction, [-1, values]), tf.float32)
