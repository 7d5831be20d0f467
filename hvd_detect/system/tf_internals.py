"""Every use of TensorFlow's and Keras's private names, which any new version may change.

Each function has a test in tests/system/test_tf_internals.py. Run those first after an upgrade.
Importing this file loads TensorFlow. One private name is needed before TensorFlow loads, and so
stands in `quiet_tensorflow.py` instead.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

_KERAS_MODULES = "keras.src."
_TENSORFLOW_OP_MODULES = "tensorflow.python.ops."


def is_compiling() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_runtime_started() -> bool:
    """Whether TensorFlow has run an op, after which its devices and threads cannot be changed."""
    return context.context()._initialized


def set_gpu_polling_delay(microseconds: int) -> None:
    """Sets how long TensorFlow waits between asking the GPU whether a copy has finished.

    It takes effect only if it is called before the runtime starts.
    """
    config = context.context()._config or tf.compat.v1.ConfigProto()
    config.gpu_options.polling_active_delay_usecs = microseconds
    context.context()._config = config


def shape_tuple(tensor: tf.Tensor) -> tuple[int, ...]:
    """Returns an eager tensor's shape, without the cost of building a `TensorShape`."""
    return tensor._shape_tuple()


def unchecked_call(function: tf.types.experimental.ConcreteFunction) -> Callable[..., Any]:
    """Returns a callable that runs a traced function without checking its arguments' types.

    The callable takes the flat tensors that the function was traced for, and returns what the
    function returns.
    """
    run = function.inference_fn.call_preflattened
    captured = function.captured_inputs
    return lambda *tensors: run([*tensors, *captured])


def add_control_inputs(op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
    """Makes an op that is already in a graph wait for the `earlier` ops."""
    op._add_control_inputs(list(earlier))


def remove_colocation(node: tf.compat.v1.NodeDef) -> None:
    """Frees a node from sharing a device with other nodes, so that it imports without them."""
    node.attr.pop("_class", None)


def profiler_step(name: str, step: int) -> AbstractContextManager[Any]:
    """Returns a context that TensorBoard's profiler shows as one training step."""
    return tf.profiler.experimental.Trace(name, step_num=step, _r=1)


def has_keras_graph(model: Any) -> bool:
    """Whether a Keras model records its layers' calls, as functional and sequential ones do."""
    return hasattr(_functional_model(model), "_nodes_by_depth")


def keras_nodes(model: Any) -> list[Any]:
    """Returns the calls in a Keras model's graph, each after those that give its inputs."""
    nodes_by_depth = _functional_model(model)._nodes_by_depth
    # Depth counts back from the outputs.
    depths = sorted(nodes_by_depth, reverse=True)
    return [node for depth in depths for node in nodes_by_depth[depth]]


def is_from_keras(definition: Any) -> bool:
    """Whether a class or function is Keras's own, rather than a user's."""
    return _module_of(definition).startswith(_KERAS_MODULES)


def is_tensorflow_op(function: Any) -> bool:
    """Whether a function is one of TensorFlow's own ops, such as `tf.nn.relu`."""
    return _module_of(function).startswith(_TENSORFLOW_OP_MODULES)


def is_keras_ops_gelu(function: Any) -> bool:
    """Whether a function is `keras.ops.gelu`, which approximates, unlike the activation "gelu"."""
    return _module_of(function) == "keras.src.ops.nn" and function.__name__ == "gelu"


def _functional_model(model: Any) -> Any:
    """Returns the functional model that a sequential one wraps, or else the model itself."""
    return getattr(model, "_functional", None) or model


def _module_of(definition: Any) -> str:
    return getattr(definition, "__module__", None) or ""
