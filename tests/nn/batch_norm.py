"""Batch norm on four images, by its definition and by our layer."""

import numpy as np
import tensorflow as tf

from hvd_detect.nn.context import ForwardContext, apply_updates
from hvd_detect.nn.norms import Norm, NormSpec
from hvd_detect.nn.scope import Scope

_RANDOM = np.random.default_rng(0)
# Each image has a mean of its own, so that a slice's statistics are far from the whole's.
INPUTS = _RANDOM.normal(np.arange(4)[:, None, None, None] + 5, 2, (4, 3, 5, 2))
UPSTREAM = _RANDOM.normal(size=INPUTS.shape)
SCALE, BIAS = np.array([0.5, 2.0]), np.array([1.0, -1.0])


def by_definition(x, upstream):
    """The outputs, the gradients by their variable's name, and the moving statistics."""
    axes = (0, 1, 2)
    deviation = np.sqrt(x.var(axes) + 1e-5)
    normal = (x - x.mean(axes)) / deviation
    through = upstream - upstream.mean(axes) - normal * (upstream * normal).mean(axes)
    return {
        "outputs": normal * SCALE + BIAS,
        "inputs": through * SCALE / deviation,
        "scale": (upstream * normal).sum(axes),
        "bias": upstream.sum(axes),
        "mean": 0.1 * x.mean(axes),
        "variance": 0.9 + 0.1 * x.var(axes, ddof=1),
    }


def by_our_layer(kind, rows, sum_over_ranks, **settings):
    """The same for those images, with the gradients of the scale and bias from them alone."""
    scope = Scope()
    norm, variables = Norm(scope, 2, NormSpec(kind, **settings)), scope.store.variables
    variables["scale"].assign(SCALE)
    variables["bias"].assign(BIAS)

    @tf.function(autograph=False)
    def step(x):
        context = ForwardContext(tf.zeros(x.shape[0], tf.int64), sum_over_ranks)
        with tf.GradientTape() as tape, context.active():
            tape.watch(x)
            outputs, changes = norm(x), context.updates(scope.store.moving)
        sources = {"inputs": x, "scale": variables["scale"], "bias": variables["bias"]}
        gradients = tape.gradient(outputs, sources, tf.constant(UPSTREAM[rows], tf.float32))
        apply_updates(scope.store.moving, tf.reduce_mean(changes, 0))
        return {"outputs": outputs, **gradients}

    found = step(tf.constant(INPUTS[rows], tf.float32)) | scope.store.moving
    return {name: value.numpy() for name, value in found.items()}
