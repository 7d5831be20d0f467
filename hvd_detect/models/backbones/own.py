"""A user's own backbone: a function that returns a Keras model."""

from typing import Any

from hvd_detect.config import extensions
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_network import is_functional

_WANTED = (
    "a functional keras.Model, without a call() of its own, that has one input and four outputs: "
    "its maps at strides 4, 8, 16 and 32"
)


def own_function(name: str) -> Any:
    return extensions.load(name, "model.backbone")


def own_network(name: str, weights: str | None) -> Any:
    network = own_function(name)()
    if not is_functional(network) or (len(network.inputs), len(network.outputs)) != (1, 4):
        raise InputError(f"model.backbone: {name} must return {_WANTED}.")
    if weights:
        network.load_weights(weights)
    return network
