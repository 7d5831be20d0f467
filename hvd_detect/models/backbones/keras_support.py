"""What we can rebuild of a user's Keras network. All that is not listed here is refused."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.keras_functions import (
    ACTIVATIONS,
    ARITHMETIC,
    DROPOUTS,
    POOLS,
    WINDOWS,
    pooled_layers,
)
from hvd_detect.models.backbones.keras_network import KerasLayer, Network, refusal

_CONVOLUTION = {"filters", "kernel_size", "strides", "padding", "use_bias"}
_NORM = {"axis", "epsilon", "center", "scale"}
# For each kind of layer, the settings that may have any value, or that `_faults` judges.
_SETTINGS: dict[str, set[str]] = {
    "Conv2D": _CONVOLUTION | {"groups"},
    "DepthwiseConv2D": _CONVOLUTION | {"depth_multiplier"},
    "SeparableConv2D": _CONVOLUTION,
    "Dense": {"units", "use_bias"},
    # model.norm and model.norm_momentum decide how the statistics are gathered.
    "BatchNormalization": _NORM | {"momentum", "synchronized", "renorm_momentum"},
    "LayerNormalization": _NORM,
    "LayerScale": {"init_values", "projection_dim"},
    "Activation": set(),
    "ReLU": set(),
    "Identity": set(),
    "Concatenate": {"axis"},
    "GlobalAveragePooling2D": {"keepdims"},
    "Reshape": {"target_shape"},
    "ZeroPadding2D": {"padding"},
    "Rescaling": {"scale", "offset"},
    "Normalization": {"axis", "mean", "variance"},
    **{kind: {"pool_size", "strides", "padding"} for kind in POOLS},
    **{kind: {"rate", "drop_path_rate", "noise_shape", "seed"} for kind in DROPOUTS},
    **{kind: set() for kind in ARITHMETIC},
}
# Any other setting must have one of these values, or be unset.
_VALUES: dict[str, list[Any]] = {
    "activation": list(ACTIVATIONS),
    "data_format": ["channels_last"],
    "dilation_rate": [(1, 1)],
    "groups": [1],
    "depth_multiplier": [1],
    "max_value": [None, 6],
    "negative_slope": [0],
    "threshold": [0],
}
_TRAINING_SETTINGS = ("_regularizer", "_constraint", "frozen_weights", "dtype")

Fault = tuple[str, str]  # a cause and its fix


def require_supported(network: Network, config: ModelConfig) -> None:
    first, *layers = network.layers.values()
    if len(first.shape) != 4 or first.channels != 3:
        cause = f"has the shape {first.shape}"
        raise refusal(config.backbone, first.keras_name, cause, "Use Input((None, None, 3)).")
    pooled = pooled_layers(network)
    for layer in (network.layers[name] for name in network.outputs):
        if len(layer.shape) != 4:
            cause = f"is an output of the shape {layer.shape}"
            raise refusal(config.backbone, layer.keras_name, cause, "Return maps, not vectors.")
    for layer in layers:
        for cause, fix in _faults(layer, network, pooled, config.backbone_padding != "same"):
            raise refusal(config.backbone, layer.keras_name, cause, fix)


def _faults(layer: KerasLayer, network: Network, pooled: set[str], exact: bool) -> Iterator[Fault]:
    """Only the first fault is read, so each check may rely on those before it."""
    if layer.kind not in _SETTINGS:
        yield f"is a {layer.kind}", f"Use only Keras's own {', '.join(sorted(_SETTINGS))}."
    yield from _setting_faults(layer)
    # With backbone_padding=same, stored runs rely on these being ignored.
    if exact or layer.kind in DROPOUTS:
        yield from _training_faults(layer)
    yield from _call_faults(layer)
    yield from _shape_faults(layer, [network.layers[name] for name in layer.inputs], pooled)


def _training_faults(layer: KerasLayer) -> Iterator[Fault]:
    for key, value in layer.settings.items():
        if key.endswith("_regularizer") and value is not None:
            yield f"has a {key}", "Remove it, and use optimizer.weight_decay."
        if key.endswith("_constraint") and value is not None:
            yield f"has a {key}, which training would not keep", "Remove it."
    if frozen := layer.settings.get("frozen_weights"):
        yield f"freezes its {' and '.join(frozen)}", "Set trainable on the whole layer instead."
    if (dtype := layer.settings.get("dtype")) not in (None, "float32"):
        yield f"has dtype={dtype}", "Leave it at float32, and use train.precision."
    if layer.keywords.get("training"):
        yield "is called with training=True", "Remove that: training and prediction set it."
    is_learning_norm = layer.kind == "BatchNormalization" and layer.settings["trainable"]
    if is_learning_norm and "training" in layer.keywords:
        fix = "Set its trainable=False too, or remove that and set model.norm=frozen."
        yield "learns, but is called with training=False", fix


def _setting_faults(layer: KerasLayer) -> Iterator[Fault]:
    settings = layer.settings
    for key, value in settings.items():
        if key in _SETTINGS[layer.kind] or key in ("name", "trainable"):
            continue
        if key in _VALUES:
            if value not in _VALUES[key]:
                yield f"has {key}={value}", f"Use {' or '.join(map(str, _VALUES[key]))}."
        elif value and not key.endswith(("_initializer", *_TRAINING_SETTINGS)):
            yield f"has {key}={value}", "Leave that unset."
    if layer.kind in WINDOWS and len(set(settings["strides"])) > 1:
        yield f"has strides={settings['strides']}", "Use one stride for rows and columns."
    if layer.kind == "Normalization" and settings["mean"] is None:
        yield "learns its statistics from data", "Give it mean= and variance=."
    if layer.kind in DROPOUTS and settings.get("rate", settings.get("drop_path_rate", 0)) >= 1:
        yield "drops everything", "Use a rate below 1."


def _call_faults(layer: KerasLayer) -> Iterator[Fault]:
    for key in sorted(layer.keywords.keys() - {"training"}):
        yield f"is called with {key}=", "Pass its input alone, without a keyword."
    for constant in (x for x in layer.arguments if x is not ...):
        if layer.kind not in ARITHMETIC:
            yield f"is called with the constant {constant}", "Pass only the outputs of layers."
        if not isinstance(constant, int | float | np.number):
            yield "has a constant that is not one number", "Use a number, or a Rescaling layer."


def _shape_faults(layer: KerasLayer, inputs: list[KerasLayer], pooled: set[str]) -> Iterator[Fault]:
    """We hold a vector of channels as a map of one cell, so only channels may be told apart."""
    settings, source, rank = layer.settings, inputs[0], len(layer.shape)
    if len({len(each.shape) for each in inputs}) > 1:
        yield "joins a map and a vector", "Reshape the vector to (1, 1, channels) first."
    if "axis" in settings and np.ravel(settings["axis"]).tolist() not in ([-1], [rank - 1]):
        yield f"has axis={settings['axis']}", "Use axis=-1, the channels."
    is_vector = layer.shape[1:] in ((source.channels,), (1, 1, source.channels))
    if layer.kind == "Reshape" and not (source.name in pooled and is_vector):
        cause = f"reshapes {source.shape[1:]} to {settings['target_shape']}"
        yield cause, "Reshape only a global pool's result, to (1, 1, channels)."
    if layer.kind == "Conv2D" and settings["groups"] not in (1, source.channels):
        yield f"has groups={settings['groups']}", f"Use 1, or its {source.channels} input channels."
    if layer.kind == "Rescaling":
        for key in ("scale", "offset"):
            if np.shape(settings[key]) not in ((), (1,), (source.channels,)):
                yield (
                    f"has a {key} of shape {np.shape(settings[key])}",
                    "Give one for each channel.",
                )
    if (noise := settings.get("noise_shape")) is not None:
        allowed = [(None,), *[(None, 1)] * (rank - 2), (None, 1, layer.channels)]
        if len(noise) != rank or any(x not in each for x, each in zip(noise, allowed, strict=True)):
            fix = f"Give {rank} entries: None for the images, and then None or 1 for each axis."
            yield f"has noise_shape={noise}", fix
