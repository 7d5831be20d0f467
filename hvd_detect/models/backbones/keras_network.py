"""Reads a functional Keras model into a flat list of layers, with nested models unfolded."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.graph import PIXELS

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
    name: str  # ours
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


class Network(NamedTuple):
    layers: dict[str, KerasLayer]  # by name, each after its inputs; the first is the input
    outputs: list[str]
    readers: dict[str, list[KerasLayer]]  # of each layer's output


class _Call(NamedTuple):
    node: Any  # Keras's record of a call
    sources: list[Any]  # the operations whose outputs it reads
    keywords: dict[str, Any]
    trainable: bool


def read_network(model: Any, backbone: str) -> Network:
    calls, outputs = _calls(model)
    for operation, count in Counter(call.node.operation for call in calls).items():
        if count > 1:
            fix = "Give each call its own."
            raise refusal(backbone, operation.name, "is called more than once", fix)
    ours = {operation: name for name, operation in _named(calls).items()}
    layers = [_layer(call, ours) for call in calls]
    readers: dict[str, list[KerasLayer]] = {layer.name: [] for layer in layers}
    for layer in layers:
        for source in layer.inputs:
            readers[source].append(layer)
    return Network({x.name: x for x in layers}, [ours[x] for x in outputs], readers)


def by_our_names(model: Any) -> dict[str, Any]:
    """A model's layers and operations, under the names that `read_network` gives them."""
    return _named(_calls(model)[0])


def ancestors(network: Network, names: Iterable[str]) -> set[str]:
    """Those layers, and all that they follow from."""
    found = set(names)
    for layer in reversed(network.layers.values()):
        found.update(layer.inputs if layer.name in found else ())
    return found


def is_functional(model: Any) -> bool:
    """Whether a model does just what its graph says, which one with its own `call` may not."""
    inner = getattr(model, "_functional", None) or model
    return hasattr(inner, "_nodes_by_depth") and _is_from_keras(getattr(type(model), "call", None))


def refusal(backbone: str, layer: str, cause: str, fix: str) -> InputError:
    return InputError(f"model.backbone: the layer {layer} of {backbone} {cause}. {fix}")


def _calls(model: Any) -> tuple[list[_Call], list[Any]]:
    """The calls in the order of their inputs, and the operations that give the outputs."""
    calls = [_Call(node, [], {}, True) for node in _nodes(model) if node.is_input]

    def unfold(model: Any, inputs: list[Any], keywords: dict[str, Any], learns: bool) -> list[Any]:
        made_by = dict(zip(map(id, model.inputs), inputs, strict=True))
        for node in (each for each in _nodes(model) if not each.is_input):
            operation, sources = node.operation, [made_by[id(x)] for x in node.input_tensors]
            given = keywords | {k: v for k, v in node.arguments.kwargs.items() if _is_given(v)}
            trainable = learns and getattr(operation, "trainable", True)
            if is_functional(operation) and len(node.arguments.args) == 1:
                makers = unfold(operation, sources, given, trainable)
            else:
                calls.append(_Call(node, sources, given, trainable))
                makers = [operation] * len(node.outputs)
            made_by |= dict(zip(map(id, node.outputs), makers, strict=True))
        return [made_by[id(x)] for x in model.outputs]

    outputs = unfold(model, [call.node.operation for call in calls], {}, model.trainable)
    return calls, outputs


def _nodes(model: Any) -> list[Any]:
    """A model's own calls. Its layers also remember those from other models."""
    model = getattr(model, "_functional", None) or model
    levels = [model._nodes_by_depth[depth] for depth in sorted(model._nodes_by_depth, reverse=True)]
    nodes = [node for level in levels for node in level]
    by_operation = {node.operation: node for node in nodes}
    if len(by_operation) < len(nodes):
        return nodes
    # Where no layer is called twice, the layers' order will do. Our variables follow it.
    return [by_operation[operation] for operation in model.operations]


def _is_given(keyword: Any) -> bool:
    """Keras itself adds masks of None to a call."""
    values = keyword if isinstance(keyword, list | tuple) else [keyword]
    return any(value is not None for value in values)


def _named(calls: list[_Call]) -> dict[str, Any]:
    """Keras's automatic names count all that a process has built. Ours count within a network."""

    def serial(operation: Any) -> int | None:
        """An automatic name is the class's, in lower case, and then a number."""
        stem, number = re.findall(r"^(.*?)(?:_(\d+))?$", operation.name)[0]
        is_automatic = stem.replace("_", "") == type(operation).__name__.lower()
        return int(number or 0) if is_automatic else None

    operations = [call.node.operation for call in calls]
    wanted = [(x.name, x) for x in operations if serial(x) is None]
    counts: Counter[str] = Counter()
    unnamed = [x for x in operations if serial(x) is not None]
    for operation in sorted(unnamed, key=lambda each: serial(each) or 0):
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


def _layer(call: _Call, ours: dict[Any, str]) -> KerasLayer:
    import keras

    operation = call.node.operation
    kind, settings = type(operation).__name__, {}
    if _is_from_keras(type(operation)):
        settings = _settings(operation) | {"trainable": call.trainable}
    else:
        kind = f"{type(operation).__module__}.{kind}"
    if kind in _ACTIVATION_OPERATIONS:
        name = "gelu_tanh" if settings.pop("approximate", False) else _ACTIVATION_OPERATIONS[kind]
        kind, settings = "Activation", settings | {"activation": name}
    arguments = keras.tree.flatten(call.node.arguments.args)
    return KerasLayer(
        ours[operation],
        operation.name,
        kind,
        settings,
        [ours[source] for source in call.sources],
        [... if isinstance(x, keras.KerasTensor) else x for x in arguments],
        call.keywords,
        tuple(call.node.outputs[0].shape),
    )


def _settings(operation: Any) -> dict[str, Any]:
    """A layer's config, with what that leaves out or holds only in a serialised form."""
    settings: dict[str, Any] = {}
    # Some operations have none. They are refused by their kind.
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
    weights = [x for x in getattr(operation, "weights", ()) if not x.name.startswith("moving_")]
    if len({weight.trainable for weight in weights}) > 1 or (
        weights and operation.trainable and not weights[0].trainable
    ):
        settings["frozen_weights"] = [x.name for x in weights if not x.trainable]
    return settings


def _activation_name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None) or ""
    if not module.startswith(("keras.src.", "tensorflow.python.ops.")):
        return f"{module}.{name}"
    # Unlike the activation of that name, keras.ops.gelu approximates unless told not to.
    return "gelu_tanh" if (module, name) == ("keras.src.ops.nn", "gelu") else name


def _is_from_keras(definition: Any) -> bool:
    return getattr(definition, "__module__", "").startswith("keras.src.")
