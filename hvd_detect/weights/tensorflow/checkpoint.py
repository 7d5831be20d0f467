"""The layers that a TensorFlow checkpoint holds, with their tensors under our names."""

import re
from collections import defaultdict

import numpy as np
import tensorflow as tf

Layer = dict[str, np.ndarray]

_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_OUR_NAMES = {
    "gamma": "scale",
    "beta": "bias",
    "moving_mean": "mean",
    "moving_variance": "variance",
}
_OUR_NAMES |= dict.fromkeys(
    ("kernel", "weights", "pointwise_kernel", "pointwise_weights"), "kernel"
)
_OUR_NAMES |= dict.fromkeys(("depthwise_kernel", "depthwise_weights"), "depthwise")
_OUR_NAMES |= dict.fromkeys(("bias", "biases"), "bias")
_OUR_NAMES["bifpn_combine_weights"] = "weights"


class MisfitError(Exception):
    """The checkpoint is not of this backbone. Its text ends a sentence about the checkpoint."""


class Stored:
    def __init__(self, prefix: str, averaged: bool = False) -> None:
        """With `averaged`, a tensor's moving average stands for it, where there is one."""
        self._reader = tf.train.load_checkpoint(prefix)
        keys = sorted(self._reader.get_variable_to_shape_map())
        self.is_object_based = any(key.endswith(_OBJECT_SUFFIX) for key in keys)
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)
        self._unread: set[str] = set()
        known = set(keys if averaged else ())
        for key in keys:
            # An optimizer's slots and averages end in other words.
            layer, _, name = key.removesuffix(_OBJECT_SUFFIX).rpartition("/")
            if name in _OUR_NAMES and ".OPTIMIZER_SLOT" not in key:
                average = f"{key}/ExponentialMovingAverage"
                if self.is_object_based:
                    average = f"{layer}/{name}/.OPTIMIZER_SLOT/optimizer/average{_OBJECT_SUFFIX}"
                self._keys[layer][_OUR_NAMES[name]] = average if average in known else key
                self._unread.add(layer)

    @property
    def unread(self) -> list[str]:
        return [layer for layer in self._keys if layer in self._unread]

    @property
    def layers(self) -> list[str]:
        return list(self._keys)

    def first(self, pattern: str) -> str:
        """The first layer whose name matches, or nothing."""
        return next((layer for layer in self._keys if re.fullmatch(pattern, layer)), "")

    def is_norm(self, layer: str) -> bool:
        return "mean" in self._keys.get(layer, ())

    def read(self, layer: str, norm: str = "") -> Layer:
        """A layer's tensors, with those of its norm. Empty where there is no such layer."""
        self._unread -= {layer, norm}
        tensors, normed = (
            {name: self._reader.get_tensor(key) for name, key in self._keys.get(x, {}).items()}
            for x in (layer, norm)
        )
        if tensors and normed:
            normed["mean"] = normed["mean"] - tensors.pop("bias", 0)
            normed = {"scale": np.ones_like(normed["mean"]), "bias": 0 * normed["mean"]} | normed
        return tensors and tensors | normed
