"""Imports a backbone's weights from keras.applications, or from a Keras weights file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.efficientnet import EFFICIENTNETS
from hvd_detect.models.backbones.keras_applications import (
    VGG_PIXEL_SCALE,
    build_original,
    function_of,
    has_dense_layers,
    network_of,
)
from hvd_detect.models.backbones.keras_graph import Translation, is_depthwise
from hvd_detect.models.backbones.keras_network import KerasLayer, by_our_names
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.tensorflow.slim_scopes import backbone_names
from hvd_detect.weights.weights import Weights

_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "variance"}
_NAMES |= {"depthwise_kernel": "spatial/depthwise", "pointwise_kernel": "kernel"}


def import_keras(config: ModelConfig, use: BackboneUse, variables: Variables) -> Weights:
    """The backbone from `config.weights`. A group norm has no use for batch norm's values."""
    original = load_original(config, use)
    if config.backbone in EFFICIENTNETS:
        return Weights(config.weights, _in_order(original, variables, config.norm != "group"))
    operations = by_our_names(original)
    layers, node_of = network_of(config, use).layers, Translation(config, use).node_of
    # Without "backbone/stage1/".
    ours = {name.split("/", 2)[-1]: name for name in variables if name.startswith("backbone/")}
    values: dict[str, np.ndarray] = {}
    for name, layer in layers.items():
        weights = getattr(operations[name], "weights", ())
        found = {_our_name(layer, each.name): np.asarray(each.numpy()) for each in weights}
        if layer.kind == "BatchNormalization":
            if node_of[name] != name:
                # It is part of our convolution, which has no bias before its norm.
                name = node_of[name]
                found["mean"] = found["mean"] - values.pop(f"{name}/bias", 0)
            found = {} if config.norm == "group" else found
        values |= {f"{name}/{key}": value for key, value in found.items()}
    if config.backbone == "vgg16":
        values["block1_conv1/kernel"] = values["block1_conv1/kernel"] * VGG_PIXEL_SCALE
    arrays = {ours[name]: x for name, x in values.items() if name in ours}
    # A dense layer on a map is a 1x1 convolution here, and one in groups a depthwise one.
    return Weights(config.weights, {k: x.reshape(variables[k].shape) for k, x in arrays.items()})


def load_original(config: ModelConfig, use: BackboneUse) -> Any:
    source, network, top = config.weights, config.backbone, has_dense_layers(config, use)
    if function := function_of(network):
        network = f"{function}(include_top={top})"
    ways_out = f"Set model.weights to a Keras weights file of {network}, or to none."
    if source != "imagenet" and not Path(source).is_file():
        raise InputError(f"model.weights: {source} is neither imagenet nor a file.\n{ways_out}")
    try:
        # Another network's file brings a warning for each layer, and then the error.
        with warnings.catch_warnings(action="ignore"):
            return build_original(config.backbone, config.depth_multiplier, top, source)
    except Exception as error:  # Keras reports a failed download as a bare Exception
        cause = str(error).strip().partition("\n")[0][:300]
        if source == "imagenet":
            ways_out += (
                "\nFor a node without internet, first run this where there is some:\n"
                "  python -m hvd_detect.download CONFIG"
            )
        raise InputError(
            f"model.weights: Keras cannot load {source}: {cause}\n{ways_out}"
        ) from error


def _in_order(original: Any, variables: Variables, with_norms: bool) -> dict[str, np.ndarray]:
    """For a network of ours that has Keras's convolutions and norms, in the same order."""
    ours, arrays, name = iter(backbone_names(variables)), dict[str, np.ndarray](), None
    for layer in original.layers:
        kind = type(layer).__name__
        if kind.endswith("Conv2D") and not (name := next(ours, None)):
            break
        if kind.endswith("Conv2D") or (kind == "BatchNormalization" and with_norms):
            names = _NAMES | ({"kernel": "depthwise"} if kind == "DepthwiseConv2D" else {})
            arrays |= {f"{name}/{names.get(x.name, x.name)}": x.numpy() for x in layer.weights}
    return arrays


def _our_name(layer: KerasLayer, keras_name: str) -> str:
    if layer.kind == "LayerScale":
        return "scale"
    if is_depthwise(layer) and keras_name == "kernel":
        return "depthwise"
    return _NAMES.get(keras_name, keras_name)
