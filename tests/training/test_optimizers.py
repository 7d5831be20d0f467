from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.schema import OptimizerConfig
from hvd_detect.nn.scope import Scope
from hvd_detect.training.step.muon import orthogonalised
from hvd_detect.training.step.optimizer import Optimizer

START = np.array([[1.0, -2.0], [0.5, 3.0]])  # a kernel and a bias
ALLOWED = tf.constant(True)


def make(scale_loss=False, **settings):
    layer = Scope().child("layer")
    kernel = layer.add("kernel", (2,), lambda *_: START[0], decayed=True)
    weights = [kernel, layer.add("bias", (2,), lambda *_: START[1])]
    return Optimizer(OptimizerConfig(**settings), layer.store, scale_loss), weights


@pytest.mark.parametrize("kind", ["sgd", "adamw", "adam", "rmsprop"])
def test_updates_follow_the_published_rules(kind):
    optimizer, weights = make(type=kind, weight_decay=0.1, clip_norm=2.0, adam_epsilon=0.1)
    expected, first, second, decay = START.copy(), 0, kind == "rmsprop", np.array([[0.1], [0.0]])
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(8, 2, 2)), 1):
        rate = 0.1 / step
        norm = optimizer.apply(list(tf.constant(gradient, tf.float32)), tf.constant(rate), ALLOWED)
        assert float(norm) == pytest.approx(np.linalg.norm(gradient))
        gradient = gradient * min(1, 2 / np.linalg.norm(gradient))
        if kind == "sgd":
            first = 0.9 * first + gradient + decay * expected
            expected -= rate * first
        elif kind == "rmsprop":
            # TensorFlow 1's: the rate is inside the momentum, and epsilon under the root.
            gradient += decay * expected
            second = 0.9 * second + 0.1 * gradient**2
            first = 0.9 * first + rate * gradient / np.sqrt(second + 1)
            expected -= first
        elif kind == "adam":
            # TensorFlow's: L2, and epsilon before the bias correction.
            gradient += decay * expected
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            corrected = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            expected -= corrected * first / (np.sqrt(second) + 0.1)
        else:
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 0.1)
            expected -= rate * (change + decay * expected)
    np.testing.assert_allclose([each.numpy() for each in weights], expected, atol=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([(3, 3, 16, 128), (40, 5), (8, 24), (70, 67)]))
def test_muon_levels_the_singular_values_of_each_block_of_outputs(seed, shape):
    random, layer = np.random.default_rng(seed), Scope().child("layer")
    kernel, bias = layer.add("kernel", shape, 1.0, decayed=True), layer.add("bias", (2,), 0.0)
    config = OptimizerConfig(type="muon", weight_decay=0.1, clip_norm=0)
    optimizer, expected, velocity = Optimizer(config, layer.store, False), np.ones(shape), 0
    blocks = {128: 2, 67: 67}.get(shape[-1], 1)
    for _ in range(3):
        gradient = random.normal(size=shape) * random.lognormal(size=shape[-1])
        gradients = [tf.constant(gradient, tf.float32), tf.constant([1.0, -3.0])]
        optimizer.apply(gradients, tf.constant(0.1), ALLOWED)
        velocity, steps = 0.9 * velocity + gradient, []
        for block in np.split((gradient + 0.9 * velocity).reshape(-1, shape[-1]), blocks, 1):
            left, values, right = np.linalg.svd(block, full_matrices=False)
            values /= np.linalg.norm(values, 4)
            for _ in range(4):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            assert 0.6 < np.median(values) < 1.25
            steps.append(0.2 * np.sqrt(max(block.shape)) * (left * values) @ right)
        expected -= 0.1 * (0.1 * expected + np.hstack(steps).reshape(shape))
    np.testing.assert_allclose(kernel, expected, atol=2e-4)
    # Under a constant gradient, AdamW moves by the rate.
    np.testing.assert_allclose(bias, [-0.3, 0.3], rtol=1e-4)


def test_muon_gives_each_kernel_the_step_that_it_would_get_alone():
    random = np.random.default_rng(0)
    shapes = [(3, 3, 8, 128), (40, 5), (70, 64), (9, 5)]
    momenta = [
        tf.constant(10.0**n * random.normal(size=x), "float32") for n, x in enumerate(shapes)
    ]
    rates = [tf.constant(rate) for rate in (0.1, 0.2, 0.3, 0.4)]
    for momentum, rate, step in zip(momenta, rates, orthogonalised(momenta, rates), strict=True):
        np.testing.assert_allclose(step, orthogonalised([momentum], [rate])[0], atol=1e-5)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-15])
def test_muon_does_not_blow_up_a_gradient_that_has_vanished(size):
    (step,) = orthogonalised([size * tf.ones([9, 8])], [tf.constant(1.0)])
    assert np.abs(step).max() < 1e-3


def test_a_float16_overflow_skips_the_step_and_halves_the_scale():
    optimizer, weights = make(True, type="sgd", weight_decay=0, clip_norm=0)
    scale, rate = float(optimizer.loss_scale()), tf.constant(0.1)
    optimizer.apply([tf.constant([np.inf, 0.0])] * 2, rate, ALLOWED)
    assert float(optimizer.loss_scale()) == scale / 2
    assert weights[0].numpy().tolist() == START[0].tolist()

    optimizer.variables["clean_steps"].assign(999)
    optimizer.apply([tf.constant([scale / 2, 0.0])] * 2, rate, ALLOWED)
    assert weights[0].numpy() == pytest.approx([0.9, -2.0])
    assert float(optimizer.loss_scale()) == scale


def test_the_narrowest_group_sets_a_layers_rate_and_decay():
    scope = Scope()
    backbone = replace(scope.child("backbone"), in_backbone=True)
    layers = [backbone.child("stem"), backbone.child("top"), scope.child("backbone_adapter")]
    kernels = [layer.add("kernel", (), 1.0, decayed=True) for layer in layers]
    bias = layers[1].add("bias", (), 1.0)
    config = OptimizerConfig(
        type="sgd",
        weight_decay=0.1,
        clip_norm=0,
        rate_factors={"backbone": 0.5, "backbone/top": 2},
        weight_decays={"backbone": 1},
    )
    Optimizer(config, scope.store, False).apply([tf.constant(1.0)] * 4, tf.constant(0.1), ALLOWED)
    moved = [1 - each.numpy() for each in (*kernels, bias)]
    assert moved == pytest.approx([0.05 * 2, 0.2 * 2, 0.1 * 1.1, 0.2], rel=1e-5)
