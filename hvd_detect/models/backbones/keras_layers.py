"""The kinds of Keras layer that we can rebuild: what those without weights compute, and the checks
that refuse all else in a user's network.

Every tensor is a map, [images, rows, columns, channels]. Where Keras has a vector of channels,
after a global pool, we keep a map of one cell.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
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


def activation_of(layer: KerasLayer) -> Layer | None:
    """Returns the activation that a layer is or ends with, or None if that is linear."""
    if layer.kind == "ReLU":
        return tf.nn.relu6 if layer.settings["max_value"] == 6 else tf.nn.relu
    return ACTIVATIONS[layer.settings["activation"]]


def function_of(layer: KerasLayer) -> Callable[..., tf.Tensor]:
    """Returns what a layer without weights computes from its input maps."""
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
        "Concatenate": partial(_concatenate, layer),
        "CustomScaleLayer": lambda x, residual: x + residual * settings["scale"],
        "GlobalAveragePooling2D": lambda x: tf.reduce_mean(x, [1, 2], keepdims=True),
        "Identity": sequential(),
        "Reshape": sequential(),
        "ZeroPadding2D": lambda x: padded(x, list(settings["padding"])),
    }
    return functions[layer.kind]


def pooled_layers(network: Network) -> set[str]:
    """Returns the layers whose output is one cell for any image, as it follows a global pool."""
    pooled: set[str] = set()
    for name, layer in network.layers.items():
        reads_only_pooled = layer.inputs and pooled.issuperset(layer.inputs)
        stays_pooled = reads_only_pooled and layer.kind != "ZeroPadding2D"
        if stays_pooled or layer.kind == "GlobalAveragePooling2D":
            pooled.add(name)
    return pooled


def _concatenate(layer: KerasLayer, *maps: tf.Tensor) -> tf.Tensor:
    _require_one_size(layer, maps)
    return tf.concat(maps, -1)


def _arithmetic(layer: KerasLayer, *maps: tf.Tensor) -> tf.Tensor:
    # A map of one cell is broadcast to any size.
    _require_one_size(layer, [x for x in maps if x.shape[1:3] != (1, 1)])
    remaining = iter(maps)
    operands = [next(remaining) if each is ... else float(each) for each in layer.arguments]
    return reduce(ARITHMETIC[layer.kind], operands)


def _require_one_size(layer: KerasLayer, maps: Sequence[tf.Tensor]) -> None:
    sizes = sorted({f"{x.shape[1]}x{x.shape[2]}" for x in maps})
    if len(sizes) > 1:
        raise InputError(
            f"model.backbone: the layer {layer.keras_name} joins maps of {' and '.join(sizes)} "
            "cells on images of this size. Give its branches the same padding and strides."
        )


def _dropout(layer: KerasLayer) -> Layer:
    if not layer.keywords.get("training", True):
        return sequential()
    if layer.kind == "StochasticDepth":
        return Dropout(layer.name, layer.settings["drop_path_rate"], shared_axes=(1, 2, 3))
    noise_shape = layer.settings["noise_shape"] or (None, None, None, None)
    if len(noise_shape) != 4:
        # Keras's vector is our map of one cell.
        noise_shape = (None, 1, 1, noise_shape[-1])
    shared_axes = tuple(axis for axis, side in enumerate(noise_shape) if side == 1)
    return Dropout(layer.name, layer.settings["rate"], shared_axes)


def _rescaling(layer: KerasLayer) -> Layer:
    settings = layer.settings
    if layer.kind == "Rescaling":
        factor = settings["scale"]
        shift = settings["offset"]
    else:
        factor = 1 / np.maximum(np.sqrt(settings["variance"]), _KERAS_EPSILON)
        shift = -factor * np.asarray(settings["mean"])
    factor = np.asarray(factor, np.float32)
    shift = np.asarray(shift, np.float32)
    return lambda x: tf.cast(tf.cast(x, tf.float32) * factor + shift, x.dtype)


def require_supported(network: Network, config: ModelConfig) -> None:
    """Raises for the first layer of a user's network that we would not rebuild faithfully."""
    first, *layers = network.layers.values()
    if len(first.shape) != 4 or first.channels != 3:
        cause = f"has the shape {first.shape}"
        raise refusal(config.backbone, first.keras_name, cause, "Use Input((None, None, 3)).")
    for name in network.outputs:
        output = network.layers[name]
        if len(output.shape) != 4:
            cause = f"is an output of the shape {output.shape}"
            raise refusal(config.backbone, output.keras_name, cause, "Return maps, not vectors.")
    pooled = pooled_layers(network)
    is_exact = config.backbone_padding != "same"
    for layer in layers:
        if fault := next(_faults(layer, network, pooled, is_exact), None):
            cause, fix = fault
            raise refusal(config.backbone, layer.keras_name, cause, fix)


def _faults(
    layer: KerasLayer, network: Network, pooled: set[str], is_exact: bool
) -> Iterator[Fault]:
    """Yields a layer's faults. Only the first is read, so a check may rely on those before it."""
    if layer.kind not in _SETTINGS:
        yield f"is a {layer.kind}", f"Use only Keras's own {', '.join(sorted(_SETTINGS))}."
    yield from _setting_faults(layer)
    # With backbone_padding=same, stored runs rely on a layer's training settings being ignored.
    if is_exact or layer.kind in DROPOUTS:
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
    dtype = layer.settings.get("dtype")
    if dtype not in (None, "float32"):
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
    drop_rate = settings.get("rate", settings.get("drop_path_rate", 0))
    if layer.kind in DROPOUTS and drop_rate >= 1:
        yield "drops everything", "Use a rate below 1."


def _call_faults(layer: KerasLayer) -> Iterator[Fault]:
    for key in sorted(layer.keywords.keys() - {"training"}):
        yield f"is called with {key}=", "Pass its input alone, without a keyword."
    constants = [argument for argument in layer.arguments if argument is not ...]
    for constant in constants:
        if layer.kind not in ARITHMETIC:
            yield f"is called with the constant {constant}", "Pass only the outputs of layers."
        if not isinstance(constant, int | float | np.number):
            yield "has a constant that is not one number", "Use a number, or a Rescaling layer."


def _shape_faults(layer: KerasLayer, inputs: list[KerasLayer], pooled: set[str]) -> Iterator[Fault]:
    """We hold a vector of channels as a map of one cell, so only channels may be told apart."""
    settings = layer.settings
    source = inputs[0]
    rank = len(layer.shape)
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
            shape = np.shape(settings[key])
            if shape not in ((), (1,), (source.channels,)):
                yield f"has a {key} of shape {shape}", "Give one for each channel."
    noise_shape = settings.get("noise_shape")
    if noise_shape is not None and not _is_supported_noise(noise_shape, layer):
        fix = f"Give {rank} entries: None for the images, and then None or 1 for each axis."
        yield f"has noise_shape={noise_shape}", fix


def _is_supported_noise(noise_shape: Sequence[int | None], layer: KerasLayer) -> bool:
    """Whether each image has its own dropout, which any other axis shares wholly or not at all."""
    if len(noise_shape) != len(layer.shape):
        return False
    images, *sides, channels = noise_shape
    has_plain_sides = all(side in (None, 1) for side in sides)
    return images is None and has_plain_sides and channels in (None, 1, layer.channels)
