import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.nn.context import ForwardContext, apply_updates
from hvd_detect.nn.quantisation import Quantiser, quantised
from hvd_detect.nn.scope import Scope

RAMP = np.linspace(-1, 3, 2000, dtype=np.float32)


@pytest.fixture
def scope():
    return quantised(Scope(), delay=2, momentum=0.99)


def test_activations_are_rounded_after_the_delay_to_the_range_of_earlier_steps(scope):
    quantiser = Quantiser(scope)

    def step(*sizes):
        with ForwardContext(tf.zeros(len(sizes), tf.int64)).active() as context:
            result = quantiser(tf.constant([size * RAMP for size in sizes])).numpy()
        apply_updates(scope.store.moving, tf.reduce_mean(context.updates(scope.store.moving), 0))
        scope.quantisation.steps.assign_add(1)
        return result

    assert (step(1, 3)[0] == RAMP).all() and (step(4, 4)[0] == 4 * RAMP).all()
    assert scope.store.variables["reach"].numpy().tolist() == pytest.approx([3, 9])
    inside, beyond = step(3, 100)
    assert len(np.unique(inside)) == 256 and abs(inside - 3 * RAMP).max() < 0.51 * 12 / 255
    assert beyond.max() == pytest.approx(9, abs=0.03)


def test_a_kernel_has_a_scale_for_each_channel_and_learns_as_if_unrounded(scope):
    quantiser, kernel = Quantiser(scope), tf.constant(RAMP[:, None] * [1, 0.01], tf.float32)
    scale = np.float32([3, 0.03]) / 127
    np.testing.assert_allclose(
        quantiser.kernel(kernel), (kernel / scale).numpy().round() * scale, 1e-5
    )
    for steps, expected in [(1, kernel), (2, quantiser.kernel(kernel))]:
        scope.quantisation.steps.assign(steps)
        with tf.GradientTape() as tape, ForwardContext(tf.zeros(1, tf.int64)).active():
            tape.watch(kernel)
            used = quantiser.kernel(kernel)
        np.testing.assert_allclose(used, expected, atol=1e-6)
        assert (tape.gradient(used, kernel).numpy() == 1).all()
