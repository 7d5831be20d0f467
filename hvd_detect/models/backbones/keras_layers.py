"""Keras's layers without weights, as functions of [rows, height, width, channels].

Where Keras has a vector of channels, after a global pool, we keep a map of one cell.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_network import KerasLayer, Network, refusal
from hvd_detect.nn.convolution import padded
from hvd_detect.nn.dropout import Dropout
from hvd_detect.nn.layers import Layer, gelu, gelu_tanh, hard_silu, sequential, silu

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2D", "SeparableConv2D")
POOLS = {"MaxPooling2D": tf.nn.max_pool2d, "AveragePooling2D": tf.nn.avg_pool2d}
WINDOWS = (*CONVOLUTIONS, *POOLS)
DROPOUTS = ("Dropout", "SpatialDropout2D", "StochasticDepth")
RESCALINGS = ("Rescaling", "Normalization")
ARITHMETIC = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.truediv,
    "TrueDivide": operator.truediv,
}
ACTIVATIONS: dict[str, Layer | None] = {
    "linear": None,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "silu": silu,
    "sigmoid": tf.sigmoid,
    "hard_silu": hard_silu,
    "hard_sigmoid": lambda x: tf.nn.relu6(x + 3) * (1 / 6),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}
_KERAS_EPSILON = 1e-7


def activation_of(layer: KerasLayer) -> Layer | None:
    if layer.kind == "ReLU":
        return ACTIVATIONS[{None: "relu", 6: "relu6"}[layer.settings["max_value"]]]
    return ACTIVATIONS[layer.settings["activation"]]


def function_of(layer: KerasLayer) -> Callable[..., tf.Tensor]:
    settings = layer.settings
    if layer.kind in ("Activation", "ReLU"):
        return activation_of(layer) or sequential()
    if layer.kind in ARITHMETIC:
        return partial(_arithmetic, layer)
    if layer.kind in DROPOUTS:
        return _dropout(layer)
    if layer.kind in RESCALINGS:
        return _rescaling(layer)
    if layer.kind == "Cropping2D":
        (top, _), (left, _) = settings["cropping"]
        return lambda x: x[:, top:, left:]
    functions: dict[str, Any] = {
        "Concatenate": lambda *x: tf.concat(_of_one_size(layer, x), -1),
        "CustomScaleLayer": lambda x, residual: x + residual * settings["scale"],
        "GlobalAveragePooling2D": lambda x: tf.reduce_mean(x, [1, 2], keepdims=True),
        "Identity": sequential(),
        "Reshape": sequential(),
        "ZeroPadding2D": lambda x: padded(x, list(settings["padding"])),
    }
    return functions[layer.kind]


def pooled_layers(network: Network) -> set[str]:
    """The layers whose output is one cell for any image, because it comes from a global pool."""
    pooled: set[str] = set()
    for name, layer in network.layers.items():
        follows = layer.inputs and pooled.issuperset(layer.inputs) and layer.kind != "ZeroPadding2D"
        if follows or layer.kind == "GlobalAveragePooling2D":
            pooled.add(name)
    return pooled


def _arithmetic(layer: KerasLayer, *inputs: tf.Tensor) -> tf.Tensor:
    _of_one_size(layer, tuple(x for x in inputs if x.shape[1:3] != (1, 1)))
    tensors = iter(inputs)
    operands = [next(tensors) if x is ... else float(x) for x in layer.arguments]
    return reduce(ARITHMETIC[layer.kind], operands)


def _of_one_size(layer: KerasLayer, maps: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
    sizes = sorted({f"{x.shape[1]}x{x.shape[2]}" for x in maps})
    if len(sizes) > 1:
        raise InputError(
            f"model.backbone: the layer {layer.keras_name} joins maps of {' and '.join(sizes)} "
            "cells on images of this size. Give its branches the same padding and strides."
        )
    return maps


def _dropout(layer: KerasLayer) -> Layer:
    if not layer.keywords.get("training", True):
        return sequential()
    if layer.kind == "StochasticDepth":
        return Dropout(layer.name, layer.settings["drop_path_rate"], shared_axes=(1, 2, 3))
    noise = layer.settings["noise_shape"] or (None,) * 4
    sides = noise if len(noise) == 4 else (None, 1, 1, noise[-1])
    shared = tuple(axis for axis, side in enumerate(sides) if side == 1)
    return Dropout(layer.name, layer.settings["rate"], shared)


def _rescaling(layer: KerasLayer) -> Layer:
    settings = layer.settings
    if layer.kind == "Rescaling":
        factor, shift = settings["scale"], settings["offset"]
    else:
        factor = 1 / np.maximum(np.sqrt(settings["variance"]), _KERAS_EPSILON)
        shift = -factor * np.asarray(settings["mean"])
    factor, shift = np.asarray(factor, np.float32), np.asarray(shift, np.float32)
    return lambda x: tf.cast(tf.cast(x, tf.float32) * factor + shift, x.dtype)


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
