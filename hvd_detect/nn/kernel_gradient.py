"""A convolution's gradient for its kernel, as one matrix product over the input's windows.

On a CPU this is quicker than oneDNN's own, which must also reorder its whole result in each pass.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

# With fewer channels, copying the windows takes longer than the product saves.
_FEWEST_CHANNELS = 64
# The windows hold each input several times over. This bounds their memory to 64 MB.
_MOST_VALUES = 2**24


def product_is_quicker(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> bool:
    height, width, inputs, outputs = kernel.shape
    values = x.shape.num_elements()
    if values is None or height * width == 1:
        return False
    window_values = values * height * width // stride**2
    return min(inputs, outputs) >= _FEWEST_CHANNELS and window_values <= _MOST_VALUES


def with_kernel_gradient(
    y: tf.Tensor, padded_x: tf.Tensor, kernel: tf.Tensor, stride: int
) -> tf.Tensor:
    """Returns `y`, the convolution of `padded_x`, and gives the kernel its gradient through it.

    `y` itself must have been computed with that gradient stopped.
    """

    @tf.custom_gradient
    def attached(y: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        def gradients(for_y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # Copied during the forward pass, every layer's windows would be in memory at once.
            with tf.control_dependencies([for_y]):
                windows = _windows(padded_x, kernel.shape[:2], stride)
            by_cell = tf.reshape(for_y, [-1, y.shape[-1]])
            product = tf.matmul(windows, by_cell, transpose_a=True)
            return for_y, tf.reshape(product, kernel.shape)

        return y, gradients

    return attached(y, tf.convert_to_tensor(kernel))


def _windows(x: tf.Tensor, window: tf.TensorShape, stride: int) -> tf.Tensor:
    """[images, rows, columns, inputs] -> [output cells of all images, window's cells * inputs]

    One gather copies all windows, which is quicker than joining a slice for each of their cells.
    """
    images, rows, columns, inputs = x.shape
    cells = np.arange(images * rows * columns, dtype=np.int32).reshape(images, rows, columns)
    in_windows = np.lib.stride_tricks.sliding_window_view(cells, tuple(window), axis=(1, 2))
    gathered = tf.gather(tf.reshape(x, [-1, inputs]), in_windows[:, ::stride, ::stride].ravel())
    return tf.reshape(gathered, [-1, window.num_elements() * inputs])
