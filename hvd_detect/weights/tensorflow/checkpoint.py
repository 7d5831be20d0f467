"""The layers that a TensorFlow checkpoint holds, with their tensors under our names."""

import re
from collections import defaultdict

import numpy as np
import tensorflow as tf

# One layer's tensors by our names, such as kernel and bias. A layer that is missing has none.
Layer = dict[str, np.ndarray]
# The checkpoint's tensors for each of our layers, by that layer's name.
Layers = dict[str, Layer]

# TensorFlow 2's checkpoints are object-based, and end each variable's key with this.
_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_OUR_NAMES = {
    "kernel": "kernel",
    "weights": "kernel",
    "pointwise_kernel": "kernel",
    "pointwise_weights": "kernel",
    "depthwise_kernel": "depthwise",
    "depthwise_weights": "depthwise",
    "bias": "bias",
    "biases": "bias",
    "beta": "bias",
    "gamma": "scale",
    "moving_mean": "mean",
    "moving_variance": "variance",
    "bifpn_combine_weights": "weights",
}


class MisfitError(Exception):
    """The checkpoint is not of this backbone. Its text ends a sentence about the checkpoint."""


class ZooCheckpoint:
    """A checkpoint of TensorFlow 1 or 2, which remembers the layers that have been read."""

    def __init__(self, prefix: str, averaged: bool = False) -> None:
        """With `averaged`, a tensor's moving average stands for it, where there is one."""
        self._reader = tf.train.load_checkpoint(prefix)
        keys = set(self._reader.get_variable_to_shape_map())
        self.is_object_based = any(key.endswith(_OBJECT_SUFFIX) for key in keys)
        # For each layer, the key of each of its tensors.
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)
        self._already_read: set[str] = set()
        for key in sorted(keys):
            layer, _, tensor = key.removesuffix(_OBJECT_SUFFIX).rpartition("/")
            if tensor not in _OUR_NAMES or ".OPTIMIZER_SLOT" in key:
                continue
            average = self._key_of_average(f"{layer}/{tensor}" if self.is_object_based else key)
            self._keys[layer][_OUR_NAMES[tensor]] = average if averaged and average in keys else key

    @property
    def layers(self) -> list[str]:
        return list(self._keys)

    @property
    def unread(self) -> list[str]:
        return [layer for layer in self._keys if layer not in self._already_read]

    def find(self, pattern: str) -> str:
        """Returns the name of the first layer that matches, or an empty name."""
        return next((layer for layer in self._keys if re.fullmatch(pattern, layer)), "")

    def is_norm(self, layer: str) -> bool:
        return "mean" in self._keys.get(layer, ())

    def read(self, layer: str, norm: str = "") -> Layer:
        """Returns a layer's tensors together with its norm's. Either may be missing."""
        tensors = self._tensors(layer)
        of_norm = self._tensors(norm)
        if not (tensors and of_norm):
            return tensors
        # Our layers have no bias before their norm, and every norm has a scale and a bias.
        mean = of_norm["mean"] - tensors.pop("bias", 0)
        neutral = {"scale": np.ones_like(mean), "bias": np.zeros_like(mean)}
        return tensors | neutral | of_norm | {"mean": mean}

    def _tensors(self, layer: str) -> Layer:
        self._already_read.add(layer)
        keys = self._keys.get(layer, {})
        return {name: self._reader.get_tensor(key) for name, key in keys.items()}

    def _key_of_average(self, variable: str) -> str:
        if self.is_object_based:
            return f"{variable}/.OPTIMIZER_SLOT/optimizer/average{_OBJECT_SUFFIX}"
        return f"{variable}/ExponentialMovingAverage"
