"""A user's own backbone: a function that returns a Keras model."""

from typing import Any

from hvd_detect.config import extensions
from hvd_detect.errors import InputError

_WANTED = "a functional keras.Model with four outputs: its maps at strides 4, 8, 16 and 32"


def own_network(name: str, weights: str | None) -> Any:
    import keras

    network = extensions.load(name, "model.backbone")()
    if not isinstance(network, keras.Model) or len(getattr(network, "outputs", ())) != 4:
        raise InputError(f"model.backbone: {name} must return {_WANTED}.")
    if weights:
        network.load_weights(weights)
    return network
