"""Convolution and padding on [images, rows, columns, channels]."""

import math
from typing import Literal

import tensorflow as tf

from hvd_detect.geometry.xla import is_compiling
from hvd_detect.nn.context import current_context

# With a stride, TensorFlow's "same" pads one side more, which shifts what PyTorch's weights see.
Padding = Literal["symmetric", "same", "valid"]
Margins = list[tuple[int, int]]


def margins(x: tf.Tensor, window: tuple[int, int], stride: int, padding: Padding) -> Margins:
    """The padding before and after, for rows and for columns."""
    if padding != "same":
        return [(size // 2 * (padding == "symmetric"),) * 2 for size in window]
    sides = zip(x.shape[1:3], window, strict=True)
    totals = [max(size - (length - 1) % stride - 1, 0) for length, size in sides]
    return [(total // 2, total - total // 2) for total in totals]


def padded(x: tf.Tensor, around: Margins) -> tf.Tensor:
    return tf.pad(x, [(0, 0), *around, (0, 0)]) if any(map(any, around)) else x


def convolve(
    x: tf.Tensor,
    kernel: tf.Tensor,
    stride: int,
    padding: Padding = "symmetric",
    depthwise: bool = False,
    dilation: int = 1,
) -> tf.Tensor:
    """A 2D convolution. A `depthwise` one convolves each channel by itself.

    This goes round three cases that oneDNN leaves to a slow plain loop, and one where it crashes.
    """
    window = (kernel.shape[0] - 1) * dilation + 1, (kernel.shape[1] - 1) * dilation + 1
    if window == (1, 1) and stride > 1 and x.shape[-1] % 16:
        # On AVX-512, the kernel's gradient writes beyond its buffer.
        x, stride = x[:, ::stride, ::stride], 1
    around = margins(x, window, stride, padding)

    def apply(x: tf.Tensor, mode: str) -> tf.Tensor:
        spread = [dilation] * 2 if dilation > 1 else None
        operation = tf.nn.depthwise_conv2d if depthwise else tf.nn.conv2d
        return operation(x, kernel, [1, stride, stride, 1], mode, dilations=spread)

    on_this_cpu = not (current_context().portable or tf.config.get_visible_devices("GPU"))
    trains_on_cpu = on_this_cpu and current_context().is_training and not is_compiling()
    if dilation > 1 and trains_on_cpu and not depthwise:
        # Only oneDNN has this gradient, and on AVX2 it is dozens of times slower than this way.
        return _by_phases(padded(x, around), kernel, dilation)[:, ::stride, ::stride]
    if x.shape[0] == 1 and on_this_cpu:
        # On AVX2, a batch of one is hundreds of times slower than its halves as a batch of two.
        rows = (x.shape[1] + sum(around[0]) - window[0]) // stride + 1
        y = apply(_halves(x, around, math.ceil(rows / 2), window[0], stride), "VALID")
        return tf.reshape(y, [1, -1, *y.shape[2:]])[:, :rows]
    # The other is the gradient on a map smaller than the kernel.
    if around == margins(x, window, stride, "same") and min(x.shape[1:3]) >= max(window):
        return apply(x, "SAME")
    return apply(padded(x, around), "VALID")


def _by_phases(x: tf.Tensor, kernel: tf.Tensor, dilation: int) -> tf.Tensor:
    """A dilated convolution, as a plain one on each grid of cells that lie `dilation` apart."""
    return tf.nn.with_space_to_batch(
        x, [dilation] * 2, "VALID", lambda grids, *_: tf.nn.conv2d(grids, kernel, 1, "VALID")
    )


def _halves(x: tf.Tensor, around: Margins, rows: int, window: int, stride: int) -> tf.Tensor:
    """The padded inputs of the first `rows` rows of output, and of the next."""
    start, span, above = rows * stride, (rows - 1) * stride + window, around[0][0]
    x = padded(x, [(above, max(start + span - above - x.shape[1], 0)), around[1]])
    return tf.concat([x[:, :span], x[:, start : start + span]], 0)
