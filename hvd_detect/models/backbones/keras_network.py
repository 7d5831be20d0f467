"""Reads a functional Keras model into a flat list of layers, with nested models unfolded."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.graph import PIXELS
from hvd_detect.system import tf_internals

# The operations of keras.ops that are activations, by their class.
_ACTIVATION_OPERATIONS = {
    "Relu": "relu",
    "Relu6": "relu6",
    "Silu": "silu",
    "Sigmoid": "sigmoid",
    "HardSilu": "hard_silu",
    "HardSigmoid": "hard_sigmoid",
    "Gelu": "gelu",
}


class KerasLayer(NamedTuple):
    """One call of a Keras layer or operation, as plain data."""

    name: str  # ours, which does not depend on what else the process has built
    keras_name: str
    kind: str  # the class's name, with its module if the class is not Keras's own
    settings: dict[str, Any]
    inputs: list[str]
    arguments: list[Any]  # of the call, such as [..., 3] for `x + 3`: an ellipsis is an input
    keywords: dict[str, Any]  # of the call, and of the calls of the models around it
    shape: tuple[int | None, ...]  # of the output

    @property
    def channels(self) -> int:
        return self.shape[-1] or 0

    @property
    def stride(self) -> int:
        """The stride along the rows, or 1 for a layer that has none."""
        return self.settings.get("strides", [1])[0]

    @property
    def window(self) -> tuple[int, int]:
        """The rows and columns of a convolution's kernel, or of a pool."""
        rows, columns = self.settings.get("kernel_size") or self.settings["pool_size"]
        return rows, columns

    @property
    def is_depthwise(self) -> bool:
        """A grouped convolution counts too, since we take only those with a group per channel."""
        return self.kind == "DepthwiseConv2D" or self.settings.get("groups", 1) > 1


class Network(NamedTuple):
    layers: dict[str, KerasLayer]  # by name, each after its inputs; the first is the input
    outputs: list[str]
    readers: dict[str, list[KerasLayer]]  # of each layer's output

    @property
    def input(self) -> KerasLayer:
        return next(iter(self.layers.values()))

    def source_of(self, layer: KerasLayer) -> KerasLayer:
        """Returns the layer that gives that layer's first input."""
        return self.layers[layer.inputs[0]]

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """Returns those layers' names, and the names of all layers that they are computed from."""
        found = set(names)
        for layer in reversed(self.layers.values()):
            if layer.name in found:
                found.update(layer.inputs)
        return found


class _Call(NamedTuple):
    node: Any  # Keras's record of a call
    sources: list[Any]  # the operations whose outputs it reads
    keywords: dict[str, Any]
    trainable: bool


def read_network(model: Any, backbone: str) -> Network:
    """Reads a functional keras.Model. `backbone` is its name in errors."""
    calls, output_operations = _unfolded_calls(model)
    for operation, count in Counter(call.node.operation for call in calls).items():
        if count > 1:
            fix = "Give each call its own."
            raise refusal(backbone, operation.name, "is called more than once", fix)
    name_of = {operation: name for name, operation in _name_operations(calls).items()}
    layers = [_read_layer(call, name_of) for call in calls]
    readers: dict[str, list[KerasLayer]] = {layer.name: [] for layer in layers}
    for layer in layers:
        for source in layer.inputs:
            readers[source].append(layer)
    return Network(
        layers={layer.name: layer for layer in layers},
        outputs=[name_of[operation] for operation in output_operations],
        readers=readers,
    )


def operations_by_name(model: Any) -> dict[str, Any]:
    """Returns a model's layers and operations, under the names that `read_network` gives them."""
    calls, _ = _unfolded_calls(model)
    return _name_operations(calls)


def is_functional(model: Any) -> bool:
    """Whether a model does just what its graph says, which one with its own `call` may not."""
    call = getattr(type(model), "call", None)
    return tf_internals.has_keras_graph(model) and tf_internals.is_from_keras(call)


def refusal(backbone: str, layer: str, cause: str, fix: str) -> InputError:
    """Returns the error for a layer that we cannot rebuild."""
    return InputError(f"model.backbone: the layer {layer} of {backbone} {cause}. {fix}")


def _unfolded_calls(model: Any) -> tuple[list[_Call], list[Any]]:
    """Returns all calls, each after its inputs, and the operations that give the outputs."""
    calls = [
        _Call(node, sources=[], keywords={}, trainable=True)
        for node in _own_nodes(model)
        if node.is_input
    ]

    def unfold(model: Any, inputs: list[Any], keywords: dict[str, Any], learns: bool) -> list[Any]:
        """Adds a model's calls. It takes and returns operations, which stand for their outputs."""
        producer_of = dict(zip(map(id, model.inputs), inputs, strict=True))
        for node in _own_nodes(model):
            if node.is_input:
                continue
            operation = node.operation
            sources = [producer_of[id(tensor)] for tensor in node.input_tensors]
            all_keywords = keywords | _given_keywords(node)
            trainable = learns and getattr(operation, "trainable", True)
            if is_functional(operation) and len(node.arguments.args) == 1:
                producers = unfold(operation, sources, all_keywords, trainable)
            else:
                calls.append(_Call(node, sources, all_keywords, trainable))
                producers = [operation] * len(node.outputs)
            producer_of |= dict(zip(map(id, node.outputs), producers, strict=True))
        return [producer_of[id(tensor)] for tensor in model.outputs]

    inputs = [call.node.operation for call in calls]
    outputs = unfold(model, inputs, {}, model.trainable)
    return calls, outputs


def _own_nodes(model: Any) -> list[Any]:
    """Returns a model's own calls. Its layers also remember their calls in other models."""
    import keras

    nodes = tf_internals.keras_nodes(model)
    node_of = {node.operation: node for node in nodes}
    calls_a_layer_twice = len(node_of) < len(nodes)
    if calls_a_layer_twice or isinstance(model, keras.Sequential):
        return nodes
    # Our variables are made in this order, so it has to be that of the model's operations.
    return [node_of[operation] for operation in model.operations]


def _given_keywords(node: Any) -> dict[str, Any]:
    """Returns a call's keywords, without the masks of None that Keras itself adds."""
    given = {}
    for key, value in node.arguments.kwargs.items():
        items = value if isinstance(value, list | tuple) else [value]
        if any(item is not None for item in items):
            given[key] = value
    return given


def _name_operations(calls: list[_Call]) -> dict[str, Any]:
    """Gives each operation a name of ours.

    A name that the network's author chose is kept. Keras's automatic names count all that a process
    has built, so we number those operations anew, within the network.
    """
    wanted = []
    serials = {}
    for call in calls:
        operation = call.node.operation
        serial = _automatic_serial(operation)
        if serial is None:
            wanted.append((operation.name, operation))
        else:
            serials[operation] = serial

    counts: Counter[str] = Counter()
    for operation in sorted(serials, key=lambda each: serials[each]):
        kind = type(operation).__name__.removesuffix("2D").lower()
        counts[kind] += 1
        wanted.append((f"{kind}{counts[kind]}", operation))

    named: dict[str, Any] = {}
    for name, operation in wanted:
        # Two nested models may use the same names.
        while name in named or name == PIXELS:
            name += "_"
        named[name] = operation
    return named


def _automatic_serial(operation: Any) -> int | None:
    """Returns the number in an automatic name, such as conv2d_7, or None for any other name."""
    stem, number = re.findall(r"^(.*?)(?:_(\d+))?$", operation.name)[0]
    if stem.replace("_", "") != type(operation).__name__.lower():
        return None
    return int(number or 0)


def _read_layer(call: _Call, name_of: dict[Any, str]) -> KerasLayer:
    import keras

    operation = call.node.operation
    kind = type(operation).__name__
    settings: dict[str, Any] = {}
    if tf_internals.is_from_keras(type(operation)):
        settings = _read_settings(operation) | {"trainable": call.trainable}
    else:
        kind = f"{type(operation).__module__}.{kind}"
    if kind in _ACTIVATION_OPERATIONS:
        is_approximate = settings.pop("approximate", False)
        settings["activation"] = "gelu_tanh" if is_approximate else _ACTIVATION_OPERATIONS[kind]
        kind = "Activation"
    arguments = keras.tree.flatten(call.node.arguments.args)
    return KerasLayer(
        name=name_of[operation],
        keras_name=operation.name,
        kind=kind,
        settings=settings,
        inputs=[name_of[source] for source in call.sources],
        arguments=[... if isinstance(each, keras.KerasTensor) else each for each in arguments],
        keywords=call.keywords,
        shape=tuple(call.node.outputs[0].shape),
    )


def _read_settings(operation: Any) -> dict[str, Any]:
    """Returns a layer's config, with what that leaves out or holds only in a serialised form."""
    settings: dict[str, Any] = {}
    # Some operations have no config. They are refused later, by their kind.
    with contextlib.suppress(NotImplementedError):
        settings |= operation.get_config()
    for key in ("noise_shape", "activity_regularizer", "offset"):
        if hasattr(operation, key):
            settings[key] = getattr(operation, key)
    if "offset" in settings:
        settings["scale"] = getattr(operation, "scale", None)
    if "activation" in settings:
        settings["activation"] = _activation_name(operation.activation)
    if hasattr(operation, "dtype_policy") and "batch_shape" not in settings:
        settings["dtype"] = operation.dtype_policy.name
    if frozen := _separately_frozen_weights(operation):
        settings["frozen_weights"] = frozen
    return settings


def _separately_frozen_weights(operation: Any) -> list[str]:
    """Returns the names of a layer's frozen weights, unless the layer is frozen as a whole."""
    weights = getattr(operation, "weights", ())
    learnable = [weight for weight in weights if not weight.name.startswith("moving_")]
    frozen = [weight.name for weight in learnable if not weight.trainable]
    if frozen and (operation.trainable or len(frozen) < len(learnable)):
        return frozen
    return []


def _activation_name(function: Any) -> str:
    """Returns an activation's name, with its module if it is not Keras's or TensorFlow's own."""
    name = getattr(function, "__name__", type(function).__name__)
    if tf_internals.is_keras_ops_gelu(function):
        # Unlike the activation of that name, keras.ops.gelu approximates unless told not to.
        return "gelu_tanh"
    if tf_internals.is_from_keras(function) or tf_internals.is_tensorflow_op(function):
        return name
    module = getattr(function, "__module__", None) or ""
    return f"{module}.{name}"
