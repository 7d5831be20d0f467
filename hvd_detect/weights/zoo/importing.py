"""Imports the layers of a TensorFlow checkpoint that fit a model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvd_detect.errors import InputError
from hvd_detect.models.model import Model
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.imported import Imported
from hvd_detect.weights.zoo import tf1_layers, tf2_layers
from hvd_detect.weights.zoo.finding import OFFER, locate
from hvd_detect.weights.zoo.slim_scopes import backbone_names
from hvd_detect.weights.zoo.stored import Layer, MisfitError, Stored

_TENSORS = ("kernel", "depthwise", "bias", "scale", "mean", "variance")
_NORM_EPSILON = 1e-3


def import_zoo(model: Model, source: str, ids: Sequence[int]) -> Imported:
    """The layers that fit. `ids` are those that the label map gives to the model's classes."""
    config, prefix, ours = model.config, locate(source), _by_layer(model.variables)
    backbone = backbone_names(model.variables)
    try:
        stored = Stored(prefix)
        if config.has_resnet and config.resnet.layout != "caffe":
            raise InputError(
                f"{prefix} is TensorFlow's, whose ResNets need model.resnet.layout=caffe."
            )
        reader = tf2_layers if stored.is_object_based else tf1_layers
        found = reader.backbone_layers(stored, config, backbone)
        found |= reader.other_layers(stored, config, ids)
        fitted = {name: _fitted(found.get(name, {}), tensors) for name, tensors in ours.items()}
        if misfit := next((name for name in backbone if not fitted[name]), None):
            raise MisfitError(f"has another shape for {misfit}. Is its depth multiplier another?")
    except (MisfitError, tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        cause = str(error) if isinstance(error, MisfitError) else f"cannot be read ({error})"
        offer = "To start from scratch instead, add: model.init_from=none"
        raise InputError(
            f"{prefix} is no start for {config.backbone}: it {cause.rstrip('.?')[:300]}.\n"
            + (offer if config.backbone == "inception_v2" else OFFER)
        ) from error
    arrays = {f"{name}/{kind}": x for name, layer in fitted.items() for kind, x in layer.items()}
    return Imported(prefix, arrays)


def _by_layer(variables: Variables) -> dict[str, dict[str, tf.Variable]]:
    layers: dict[str, dict[str, tf.Variable]] = defaultdict(dict)
    for name, variable in variables.items():
        layer, _, kind = name.rpartition("/")
        if kind in _TENSORS:
            layers[layer][kind] = variable
    return layers


def _fitted(found: Layer, tensors: dict[str, tf.Variable]) -> Layer:
    """A value for each of the layer's variables, or for none."""
    if "scale" in tensors and "mean" not in tensors:
        # A group norm has no use for batch norm's.
        tensors = {kind: tensors[kind] for kind in ("kernel", "depthwise") if kind in tensors}
    elif "mean" in found and "kernel" in found and tensors.keys() == {"kernel", "bias"}:
        factor = found["scale"] / np.sqrt(found["variance"] + _NORM_EPSILON)
        found = {"kernel": found["kernel"] * factor, "bias": found["bias"] - found["mean"] * factor}
    fits = all(kind in found and found[kind].shape == tensors[kind].shape for kind in tensors)
    return {kind: found[kind] for kind in tensors} if fits else {}
