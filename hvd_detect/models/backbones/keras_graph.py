"""Rebuilds a network of keras.applications from our layers, and so with our norms."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import tensorflow as tf

from hvd_detect.config.schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.graph import (
    PIXELS,
    Graph,
    Node,
    weightless,
)
from hvd_detect.models.backbones.keras_applications import (
    APPLICATIONS,
    VGG_PIXEL_SCALE,
    KerasLayer,
    has_dense_layers,
    network_of,
)
from hvd_detect.models.spec import BackboneUse
from hvd_detect.nn.convolution import Padding, margins, padded
from hvd_detect.nn.layers import Conv, Dense, Layer, sequential
from hvd_detect.nn.norms import Norm
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2D", "SeparableConv2D")
_POOLS = {"MaxPooling2D": tf.nn.max_pool2d, "AveragePooling2D": tf.nn.avg_pool2d}
_ACTIVATIONS: dict[str, Layer | None] = {
    "linear": None,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "silu": lambda x: x * tf.sigmoid(x),
    "sigmoid": tf.sigmoid,
    "hard_silu": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
}
_KINDS = {*_CONVOLUTIONS, *_POOLS, "BatchNormalization", "Activation", "ReLU", "Add", "Multiply"}
_KINDS |= {"Concatenate", "GlobalAveragePooling2D"}
# What a user's layers may have for these settings, where they have them.
_KNOWN_VALUES: dict[str, list[Any]] = {
    "activation": list(_ACTIVATIONS),
    "strides": [(1, 1), (2, 2)],
    "padding": ["same", "valid"],
    "dilation_rate": [(1, 1)],
    "groups": [1],
    "depth_multiplier": [1],
    "axis": [-1, 3],
    "keepdims": [True],
    "max_value": [None, 6],
    "negative_slope": [0],
    "threshold": [0],
}
_VGG_PIXELS = PixelNormalisation((103.939, 116.779, 123.68), VGG_PIXEL_SCALE, blue_first=True)
# Regions come at the size that the dense layers want, and get no class here.
_NOT_IN_A_BOX_HEAD = ("block5_pool", "flatten1", "predictions")


def translate(config: ModelConfig, use: BackboneUse) -> Graph:
    translation, outputs = _Translation(config, use), network_of(config, use).outputs
    ends, wide = [translation.node_of[name] for name in outputs], None
    if application := APPLICATIONS.get(config.backbone):
        ends = [*(translation.node_of[name] for name in application.ends), ends[0]]
        wide = translation.node_of.get(application.wide_4 or "")
    return Graph(
        translation.nodes,
        dict(enumerate(ends, 2)),
        _VGG_PIXELS if config.backbone == "vgg16" else PLUS_MINUS_ONE,
        wide if use == "wide_maps" else None,
    )


class _Translation:
    """A node is a layer, with the norm and the activation that follow it alone."""

    def __init__(self, config: ModelConfig, use: BackboneUse) -> None:
        self._use = use
        (first, *layers), self._outputs = network_of(config, use)
        self._config, self._layers = config, {layer.name: layer for layer in (first, *layers)}
        self._readers = defaultdict(list)
        for layer in layers:
            _require_known(layer, config)
            for source in layer.inputs:
                self._readers[source].append(layer)
        self.nodes: list[Node] = []
        self.node_of = {first.name: PIXELS}
        for layer in layers:
            if self._is_skipped(layer):
                self.node_of[layer.name] = self.node_of[layer.inputs[0]]
            elif layer.name not in self.node_of:
                self._add(layer)

    def _is_skipped(self, layer: KerasLayer) -> bool:
        if layer.kind == "ZeroPadding2D":
            # Keras fits it to one size of image. The layer that reads it pads for any.
            return self._readers[layer.name][0].kind != "Cropping2D"
        return has_dense_layers(self._config, self._use) and layer.name in _NOT_IN_A_BOX_HEAD

    def _add(self, layer: KerasLayer) -> None:
        self.node_of[layer.name], is_convolution = layer.name, layer.kind in _CONVOLUTIONS
        normed = (
            self._absorb(layer, "BatchNormalization")
            if is_convolution and not _activation(layer)
            else None
        )
        activated = None
        if not (is_convolution and _activation(layer)):
            activated = self._absorb(normed or layer, "Activation", "ReLU")
        activation = _activation(activated) if activated else None
        make: Callable[[Scope], Callable[..., tf.Tensor]]
        if is_convolution:
            make = partial(self._convolution, layer, normed, activation or _activation(layer))
        else:
            make = partial(self._other, layer, activation or sequential())
        inputs = tuple(self.node_of[source] for source in layer.inputs)
        stride = layer.settings.get("strides", [1])[0]
        self.nodes.append(Node(layer.name, inputs, layer.channels, make, stride))

    def _absorb(self, layer: KerasLayer, *kinds: str) -> KerasLayer | None:
        readers = self._readers[layer.name]
        if len(readers) != 1 or readers[0].kind not in kinds or layer.name in self._outputs:
            return None
        self.node_of[readers[0].name] = self.node_of[layer.name]
        return readers[0]

    def _convolution(
        self, layer: KerasLayer, normed: KerasLayer | None, activation: Layer | None, scope: Scope
    ) -> Layer:
        settings, inputs = layer.settings, self._layers[layer.inputs[0]].channels
        window: dict[str, Any] = {
            "size": tuple(settings["kernel_size"]),
            "stride": settings["strides"][0],
            "padding": self._padding(layer),
        }
        rest: dict[str, Any] = {
            "norm": norm_spec(self._config, normed.settings["epsilon"]) if normed else None,
            "activation": activation,
            "initial_bias": 0.0 if settings["use_bias"] else None,
        }
        if layer.kind == "DepthwiseConv2D":
            return Conv(scope, (inputs, 1), depthwise=True, **window, **rest)
        if layer.kind == "Conv2D":
            return Conv(scope, (inputs, layer.channels), **window, **rest)
        return sequential(
            Conv(scope.child("spatial"), (inputs, 1), depthwise=True, initial_bias=None, **window),
            Conv(scope, (inputs, layer.channels), 1, **rest),
        )

    def _other(
        self, layer: KerasLayer, activation: Layer, scope: Scope
    ) -> Callable[..., tf.Tensor]:
        if layer.kind == "BatchNormalization":
            spec = norm_spec(self._config, layer.settings["epsilon"])
            return sequential(Norm(scope, layer.channels, spec), activation, Quantiser(scope))
        if layer.kind == "Dense":
            inputs = self._layers[layer.inputs[0]].channels
            dense = Dense(scope, (inputs, layer.channels))
            return lambda x: tf.nn.relu(dense(tf.reshape(x, [-1, inputs])))[:, None, None]
        function = partial(self._pool, layer) if layer.kind in _POOLS else _function(layer)
        return weightless(lambda *inputs: activation(function(*inputs)))(scope)

    def _pool(self, layer: KerasLayer, x: tf.Tensor) -> tf.Tensor:
        size, stride = layer.settings["pool_size"], layer.settings["strides"][0]
        if self._follows_padding(layer):
            # These zeros take part, which those of "SAME" do not.
            x = padded(x, margins(x, size, stride, "same"))
            return _POOLS[layer.kind](x, size, stride, "VALID")
        return _POOLS[layer.kind](x, size, stride, self._padding(layer).upper())

    def _padding(self, layer: KerasLayer) -> Padding:
        """A detector's maps must line up with the image, so there no layer drops its border."""
        exact = self._use == "last_map" and not self._follows_padding(layer)
        return layer.settings["padding"] if exact else "same"

    def _follows_padding(self, layer: KerasLayer) -> bool:
        return self._layers[layer.inputs[0]].kind == "ZeroPadding2D"


def _require_known(layer: KerasLayer, config: ModelConfig) -> None:
    if not config.has_own_backbone:
        return
    start = f"model.backbone: the layer {layer.name} of {config.backbone}"
    if layer.kind not in _KINDS:
        raise InputError(f"{start} is a {layer.kind}. Use only: {', '.join(sorted(_KINDS))}.")
    for key, known in _KNOWN_VALUES.items():
        if layer.settings.get(key, known[0]) not in known:
            raise InputError(f"{start} has {key}={layer.settings[key]}. Use one of {known}.")


def _activation(layer: KerasLayer) -> Layer | None:
    if layer.kind == "ReLU":
        return _ACTIVATIONS[{None: "relu", 6: "relu6"}[layer.settings["max_value"]]]
    return _ACTIVATIONS[layer.settings["activation"]]


def _function(layer: KerasLayer) -> Callable[..., tf.Tensor]:
    settings, constants = layer.settings, layer.constants
    if layer.kind in ("Activation", "ReLU"):
        return _activation(layer) or sequential()
    if layer.kind == "Cropping2D":
        (top, _), (left, _) = settings["cropping"]
        return lambda x: x[:, top:, left:]
    functions: dict[str, Any] = {
        "Add": lambda *x: reduce(operator.add, [*x, *constants]),
        "Multiply": lambda *x: reduce(operator.mul, [*x, *constants]),
        "Concatenate": lambda *x: tf.concat(x, -1),
        "CustomScaleLayer": lambda x, residual: x + residual * settings["scale"],
        "GlobalAveragePooling2D": lambda x: tf.reduce_mean(x, [1, 2], keepdims=True),
        "ZeroPadding2D": lambda x: padded(x, list(settings["padding"])),
    }
    return functions[layer.kind]
