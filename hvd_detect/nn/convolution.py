"""Convolution and padding on [images, rows, columns, channels]."""

import math
from functools import partial
from typing import Literal

import tensorflow as tf

from hvd_detect.nn.context import current_context
from hvd_detect.nn.kernel_gradient import product_is_quicker, with_kernel_gradient
from hvd_detect.system.tf_internals import is_compiling

# With a stride, TensorFlow's "same" pads one side more, which shifts what PyTorch's weights see.
Padding = Literal["symmetric", "same", "valid"]
Margins = list[tuple[int, int]]


def margins(x: tf.Tensor, window: tuple[int, int], stride: int, padding: Padding) -> Margins:
    """The padding that a window needs on `x`, as [(above, below), (left, right)]."""
    if padding == "valid":
        return [(0, 0), (0, 0)]
    if padding == "symmetric":
        return [(size // 2, size // 2) for size in window]
    around = []
    for length, size in zip(x.shape[1:3], window, strict=True):
        total = max(size - (length - 1) % stride - 1, 0)
        around.append((total // 2, total - total // 2))
    return around


def padded(x: tf.Tensor, around: Margins) -> tf.Tensor:
    """Pads the rows and columns of `x` with zeros."""
    if not any(before or after for before, after in around):
        return x
    return tf.pad(x, [(0, 0), *around, (0, 0)])


def convolve(
    x: tf.Tensor,
    kernel: tf.Tensor,
    stride: int,
    padding: Padding = "symmetric",
    depthwise: bool = False,
    dilation: int = 1,
) -> tf.Tensor:
    """A 2D convolution, which avoids the cases where oneDNN is slow, and one where it crashes.

    x: [images, rows, columns, inputs]; kernel: [height, width, inputs, outputs].
    A `depthwise` convolution treats each channel by itself, and its kernel's last axis is the
    number of outputs for each input.
    """
    window = _window(kernel, dilation)
    if window == (1, 1) and stride > 1 and x.shape[-1] % 16:
        # On AVX-512, the gradient of such a strided kernel writes beyond its buffer.
        x = x[:, ::stride, ::stride]
        stride = 1
    around = margins(x, window, stride, padding)

    trains_on_cpu = _is_for_this_cpu() and current_context().is_training and not is_compiling()
    gradient_may_be_slow = trains_on_cpu and not depthwise
    if gradient_may_be_slow and dilation > 1:
        # Only oneDNN has a dilated gradient, and on AVX2 that is dozens of times slower than this.
        return _dilated_by_phases(padded(x, around), kernel, dilation)[:, ::stride, ::stride]
    if gradient_may_be_slow and product_is_quicker(x, kernel, stride):
        y = _plain_convolution(x, tf.stop_gradient(kernel), stride, around)
        return with_kernel_gradient(y, padded(x, around), kernel, stride)
    return _plain_convolution(x, kernel, stride, around, depthwise, dilation)


def _plain_convolution(
    x: tf.Tensor,
    kernel: tf.Tensor,
    stride: int,
    around: Margins,
    depthwise: bool = False,
    dilation: int = 1,
) -> tf.Tensor:
    """TensorFlow's convolution with its own gradients, on an input in a form that it takes well."""
    operation = partial(
        tf.nn.depthwise_conv2d if depthwise else tf.nn.conv2d,
        strides=[1, stride, stride, 1],
        dilations=[dilation, dilation] if dilation > 1 else None,
    )
    window = _window(kernel, dilation)
    if x.shape[0] == 1 and (_is_for_this_cpu() or current_context().for_any_cpu):
        # On AVX2, a batch of one is hundreds of times slower than its halves as a batch of two.
        window_height, _ = window
        above, below = around[0]
        rows = (x.shape[1] + above + below - window_height) // stride + 1
        halves = _split_in_halves(x, around, math.ceil(rows / 2), window_height, stride)
        y = operation(halves, kernel, padding="VALID")
        return tf.reshape(y, [1, -1, *y.shape[2:]])[:, :rows]
    # With SAME padding, the gradient is slow on a map that is smaller than the kernel.
    if around == margins(x, window, stride, "same") and min(x.shape[1:3]) >= max(window):
        return operation(x, kernel, padding="SAME")
    return operation(padded(x, around), kernel, padding="VALID")


def _window(kernel: tf.Tensor, dilation: int) -> tuple[int, int]:
    """The height and width of the cells that a dilated kernel spans."""
    height, width = kernel.shape[:2]
    return (height - 1) * dilation + 1, (width - 1) * dilation + 1


def _is_for_this_cpu() -> bool:
    return not (current_context().portable or tf.config.get_visible_devices("GPU"))


def _dilated_by_phases(x: tf.Tensor, kernel: tf.Tensor, dilation: int) -> tf.Tensor:
    """A dilated convolution, as a plain one on each grid of cells that lie `dilation` apart."""
    return tf.nn.with_space_to_batch(
        x, [dilation] * 2, "VALID", lambda grids, *_: tf.nn.conv2d(grids, kernel, 1, "VALID")
    )


def _split_in_halves(
    x: tf.Tensor, around: Margins, rows: int, window_height: int, stride: int
) -> tf.Tensor:
    """Pads one image and cuts it into a batch of two, each of which gives `rows` rows of output."""
    (above, _), left_and_right = around
    half_height = (rows - 1) * stride + window_height
    second_start = rows * stride
    second_end = second_start + half_height
    below = max(second_end - above - x.shape[1], 0)
    x = padded(x, [(above, below), left_and_right])
    return tf.concat([x[:, :half_height], x[:, second_start:second_end]], 0)
