"""Calls a graph at the least cost to the host."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvd_detect.system import tf_internals


class DirectCall:
    """A function of tensors as a graph, traced once for each set of shapes.

    At each call, `tf.function` hashes and compares the type of every variable that the graph uses.
    For a ResNet-50, that takes as long as launching all of its kernels.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def is_traced(self, *tensors: tf.Tensor) -> bool:
        return _shapes(tensors) in self._graphs

    def __call__(self, *tensors: tf.Tensor) -> Any:
        if tf.config.functions_run_eagerly():
            return self._function(*tensors)
        shapes = _shapes(tensors)
        if shapes not in self._graphs:
            traced = tf.function(self._function, autograph=False).get_concrete_function(*tensors)
            self._graphs[shapes] = tf_internals.unchecked_call(traced)
        return self._graphs[shapes](*tensors)


def _shapes(tensors: tuple[tf.Tensor, ...]) -> tuple[Any, ...]:
    return tuple(map(tf_internals.shape_tuple, tensors))
