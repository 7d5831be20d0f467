"""Keras's layers without weights, as functions of [rows, height, width, channels].

Where Keras has a vector of channels, after a global pool, we keep a map of one cell.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_network import KerasLayer, Network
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
