import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.nn.context import ForwardContext, alone, apply_updates
from hvd_detect.nn.layers import Conv
from hvd_detect.nn.norms import Norm, NormSpec, group_norm
from hvd_detect.nn.scope import Scope
from tests.nn.batch_norm import INPUTS, UPSTREAM, by_definition, by_our_layer


def test_ghost_norm_is_batch_norm_over_each_group():
    found = by_our_layer("ghost", slice(4), alone, ghost_size=2)
    first, second = (by_definition(INPUTS[n : n + 2], UPSTREAM[n : n + 2]) for n in (0, 2))
    combine = {"outputs": np.concatenate, "inputs": np.concatenate, "scale": sum, "bias": sum}
    for name, value in found.items():
        expected = combine.get(name, lambda pair: sum(pair) / 2)([first[name], second[name]])
        np.testing.assert_allclose(value, expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_prediction_uses_the_moving_statistics(depthwise):
    scope = Scope()
    conv = Conv(scope, (3, 2), norm=NormSpec("ghost", momentum=0.0), depthwise=depthwise)
    x = tf.constant(np.random.default_rng(0).normal(2, 3, (4, 30, 30, 3)), tf.float32)
    with ForwardContext(tf.zeros(4, tf.int64)).active() as context:
        trained, changes = conv(x), context.updates(scope.store.moving)
    assert abs(conv(x) - trained).numpy().max() > 1
    apply_updates(scope.store.moving, tf.reduce_mean(changes, 0))
    np.testing.assert_allclose(conv(x), trained, atol=2e-3)


def test_a_norm_that_is_called_twice_follows_the_mean_of_both_calls():
    scope = Scope()
    norm, x = Norm(scope, 2, NormSpec("ghost", momentum=0.0)), tf.constant(INPUTS, tf.float32)
    with ForwardContext(tf.zeros(4, tf.int64)).active() as context:
        norm(x), norm(-3 * x)
    apply_updates(scope.store.moving, tf.reduce_mean(context.updates(scope.store.moving), 0))
    np.testing.assert_allclose(scope.store.moving["mean"], -INPUTS.mean((0, 1, 2)), 1e-5)
    variance = 5 * INPUTS.var((0, 1, 2), ddof=1)
    np.testing.assert_allclose(scope.store.moving["variance"], variance, 1e-5)


def test_a_layer_that_is_not_trained_keeps_its_statistics():
    scope = Scope(only=("head",))
    for name in ("backbone", "head"):
        Conv(scope.child(name), (3, 2), norm=NormSpec("ghost"))
    assert set(scope.store.moving) == {"head/mean", "head/variance"}
    trained = {name for name, each in scope.store.variables.items() if each.trainable}
    assert trained == {"head/kernel", "head/scale", "head/bias"}


def test_group_norm_and_its_gradients_follow_the_definition():
    random = np.random.default_rng(0)
    inputs = [
        tf.constant(random.normal(1, 2, shape), tf.float32) for shape in ((2, 3, 5, 16), 16, 16)
    ]
    upstream = tf.constant(random.normal(size=(2, 3, 5, 16)), tf.float32)

    def by_definition(x, scale, bias):
        groups = tf.reshape(x, [2, 15, 2, 8])
        mean, variance = tf.nn.moments(groups, [1, 3], keepdims=True)
        return tf.reshape((groups - mean) / tf.sqrt(variance + 1e-5), x.shape) * scale + bias

    def results(norm):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = norm(*inputs)
        return [outputs, *tape.gradient(outputs, inputs, upstream)]

    for found, expected in zip(results(group_norm), results(by_definition), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
