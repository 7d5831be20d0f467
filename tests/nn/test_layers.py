import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.convolution import convolve
from hvd_detect.nn.kernel_gradient import product_is_quicker
from tests.launching import PYTHON, run

SIDES = st.integers(1, 9)


def sum_over_windows(x, kernel, stride, dilation=1):
    reach = len(kernel) // 2 * dilation
    padded = np.pad(x, [(0, 0), *[(reach, reach)] * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, [2 * reach + 1] * 2, (1, 2))
    taps = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("nrcihw,hwio->nrco", taps, kernel)


@given(st.integers(1, 2), SIDES, SIDES, st.sampled_from([1, 3, 7]), st.integers(1, 2))
def test_a_convolution_is_the_sum_over_each_window(images, rows, columns, size, stride):
    random = np.random.default_rng(0)
    x = random.standard_normal((images, rows, columns, 2), np.float32)
    kernel = random.standard_normal((size, size, 2, 3), np.float32)
    expected = sum_over_windows(x, kernel, stride)
    found = convolve(tf.constant(x), tf.constant(kernel), stride)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@given(st.integers(1, 3), SIDES, st.sampled_from([3, 8, 16, 24]), st.sampled_from([1, 3]))
def test_a_strided_convolution_has_the_right_gradient_at_any_width(images, half, channels, size):
    x = np.random.default_rng(0).standard_normal((images, 12, 2 * half, channels), np.float32)
    kernel = tf.Variable(tf.zeros([size, size, channels, 16]))
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(convolve(tf.constant(x), kernel, 2))
    found = tape.gradient(total, kernel)[size // 2, size // 2, :, 5]
    np.testing.assert_allclose(found, x[:, ::2, ::2].sum(axis=(0, 1, 2)), atol=1e-4)


@given(
    SIDES,
    SIDES,
    st.sampled_from([(1, 1), (3, 3), (1, 7), (5, 5)]),
    st.integers(1, 2),
    st.booleans(),
)
def test_one_image_is_padded_as_tensorflow_pads_it(rows, columns, window, stride, depthwise):
    random = np.random.default_rng(0)
    x = tf.constant(random.standard_normal((1, rows, columns, 2), np.float32))
    kernel = tf.constant(random.standard_normal((*window, 2, 3), np.float32))
    operation = tf.nn.depthwise_conv2d if depthwise else tf.nn.conv2d
    expected = operation(x, kernel, [1, stride, stride, 1], "SAME")
    np.testing.assert_allclose(convolve(x, kernel, stride, "same", depthwise), expected, atol=1e-4)


@given(st.integers(1, 2), SIDES, SIDES, st.integers(2, 3), st.integers(1, 2))
def test_a_dilated_convolution_in_training_skips_cells(images, rows, columns, dilation, stride):
    random = np.random.default_rng(0)
    x = random.standard_normal((images, rows, columns, 2), np.float32)
    kernel = random.standard_normal((3, 3, 2, 3), np.float32)
    expected = sum_over_windows(x, kernel, stride, dilation)
    with ForwardContext(tf.range(images)).active():
        found = convolve(tf.constant(x), tf.constant(kernel), stride, dilation=dilation)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def training_gradients(x, kernel, upstream, stride, padding):
    """The gradients for `x` and the kernel in a traced training pass, and the types of its ops."""

    def gradients(x, kernel):
        with tf.GradientTape() as tape, ForwardContext(tf.range(x.shape[0])).active():
            tape.watch([x, kernel])
            y = convolve(x, kernel, stride, padding)
        return tape.gradient(y, [x, kernel], upstream)

    traced = tf.function(gradients, autograph=False).get_concrete_function(x, kernel)
    return traced(x, kernel), {op.type for op in traced.graph.get_operations()}


@settings(max_examples=15)
@given(
    st.integers(1, 3),
    st.integers(3, 8),
    st.integers(7, 9),
    st.sampled_from([(3, 3), (1, 7), (2, 3)]),
    st.integers(1, 2),
    st.sampled_from(["same", "valid"]),
)
def test_a_wide_kernel_gets_tensorflows_own_gradient_from_one_product(
    images, rows, columns, window, stride, padding
):
    random = np.random.default_rng(0)
    x = tf.constant(random.standard_normal((images, rows, columns, 64), np.float32))
    kernel = tf.constant(random.standard_normal((*window, 64, 72), np.float32))
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = tf.nn.conv2d(x, kernel, stride, padding.upper())
    upstream = tf.constant(random.standard_normal(y.shape, np.float32))
    expected = tape.gradient(y, [x, kernel], upstream)

    found, op_types = training_gradients(x, kernel, upstream, stride, padding)
    assert "MatMul" in op_types
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-4)


def test_windows_are_not_copied_where_they_would_fill_the_memory():
    kernel = tf.zeros([3, 3, 64, 64])
    assert product_is_quicker(tf.zeros([2, 100, 100, 64]), kernel, stride=1)
    assert not product_is_quicker(tf.zeros([4, 100, 100, 64]), kernel, stride=1)


def test_a_dilated_convolution_has_a_gradient_without_onednn():
    program = """
from hvd_detect.system.quiet_tensorflow import tensorflow
tf = tensorflow()
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.convolution import convolve

kernel = tf.Variable(tf.zeros([3, 3, 1, 1]))
with tf.GradientTape() as tape, ForwardContext(tf.range(2)).active():
    y = convolve(tf.ones([2, 5, 5, 1]), kernel, 1, dilation=2)
print(tape.gradient(y, kernel)[0, :, 0, 0].numpy())
"""
    # Of five cells, three have a neighbour two before them.
    assert "[18. 30. 18.]" in run(["env", "TF_ENABLE_ONEDNN_OPTS=0", PYTHON, "-c", program])
