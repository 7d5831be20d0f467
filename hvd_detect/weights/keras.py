"""Imports a backbone's weights from keras.applications, or from a Keras weights file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_applications import (
    VGG_PIXEL_SCALE,
    application_function,
    build_keras_model,
    has_dense_layers,
)
from hvd_detect.models.backbones.keras_graph import Translation
from hvd_detect.models.backbones.keras_network import KerasLayer, operations_by_name
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.weights import Arrays, Weights

# Our names for a layer's tensors, where they differ from Keras's.
_OUR_NAMES = {
    "gamma": "scale",
    "beta": "bias",
    "moving_mean": "mean",
    "moving_variance": "variance",
    "depthwise_kernel": "spatial/depthwise",
    "pointwise_kernel": "kernel",
}


def import_keras(config: ModelConfig, use: BackboneUse, variables: Variables) -> Weights:
    """Imports `config.weights`. Under a group norm, the batch norms' values are left out."""
    original = load_original(config, use)
    if backbone_of(config).importer == "keras_in_order":
        arrays = _match_in_order(original, variables, with_norms=config.norm != "group")
    else:
        arrays = _match_by_name(original, config, use, variables)
    return Weights(config.weights, arrays)


def load_original(config: ModelConfig, use: BackboneUse) -> Any:
    """Returns the backbone's keras.Model with `config.weights`, which Keras may download."""
    source = config.weights
    include_top = has_dense_layers(config, use)
    network = config.backbone
    if function := application_function(config):
        network = f"{function}(include_top={include_top})"
    ways_out = f"Set model.weights to a Keras weights file of {network}, or to none."
    if source != "imagenet" and not Path(source).is_file():
        raise InputError(f"model.weights: {source} is neither imagenet nor a file.\n{ways_out}")
    try:
        # Another network's file brings a warning for each layer, and then the error.
        with warnings.catch_warnings(action="ignore"):
            return build_keras_model(config, include_top, weights=source)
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


def _match_by_name(
    original: Any, config: ModelConfig, use: BackboneUse, variables: Variables
) -> Arrays:
    """Finds the values of a backbone that was rebuilt from `original`, layer by layer."""
    values = _values_by_node(original, Translation(config, use), with_norms=config.norm != "group")
    if config.backbone == "vgg16":
        values["block1_conv1/kernel"] = values["block1_conv1/kernel"] * VGG_PIXEL_SCALE

    # A variable's full name begins with its stage, as in backbone/stage1/.
    full_names = {
        name.split("/", 2)[-1]: name for name in variables if name.startswith("backbone/")
    }
    arrays = {}
    for short_name, value in values.items():
        if name := full_names.get(short_name):
            # A dense layer on a map is a 1x1 convolution here, and a grouped one is depthwise.
            arrays[name] = value.reshape(variables[name].shape)
    return arrays


def _values_by_node(original: Any, translation: Translation, with_norms: bool) -> Arrays:
    """Returns the values of `original`, under names such as block1_conv1/kernel."""
    operations = operations_by_name(original)
    values: Arrays = {}
    for name, layer in translation.network.layers.items():
        weights = getattr(operations[name], "weights", ())
        tensors = {_our_name(layer, weight.name): np.asarray(weight.numpy()) for weight in weights}
        node = name
        if layer.kind == "BatchNormalization":
            node = translation.node_of[name]
            if node != name:
                # The norm is part of our convolution, which has no bias before its norm.
                tensors["mean"] = tensors["mean"] - values.pop(f"{node}/bias", 0)
            if not with_norms:
                continue
        values |= {f"{node}/{kind}": value for kind, value in tensors.items()}
    return values


def _our_name(layer: KerasLayer, keras_name: str) -> str:
    if layer.kind == "LayerScale":
        return "scale"
    if layer.is_depthwise and keras_name == "kernel":
        return "depthwise"
    return _OUR_NAMES.get(keras_name, keras_name)


def _match_in_order(original: Any, variables: Variables, with_norms: bool) -> Arrays:
    """Finds the values of a backbone that has the convolutions and norms of `original` in turn."""
    our_convolutions = (
        name.rpartition("/")[0]
        for name in variables
        if name.startswith("backbone/") and name.endswith(("/kernel", "/depthwise"))
    )
    arrays: Arrays = {}
    our_layer = None
    for layer in original.layers:
        kind = type(layer).__name__
        if kind.endswith("Conv2D"):
            our_layer = next(our_convolutions, None)
            if our_layer is None:
                # Keras's network goes on with a last convolution, which ours does not have.
                break
        elif not (kind == "BatchNormalization" and with_norms):
            continue
        for weight in layer.weights:
            tensor = _OUR_NAMES.get(weight.name, weight.name)
            if kind == "DepthwiseConv2D" and weight.name == "kernel":
                tensor = "depthwise"
            arrays[f"{our_layer}/{tensor}"] = weight.numpy()
    return arrays
