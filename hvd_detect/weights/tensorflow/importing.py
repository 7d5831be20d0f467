"""Imports the layers of a TensorFlow checkpoint that fit a model."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.model import Model
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.tensorflow.checkpoint import Layer, Layers, MisfitError, ZooCheckpoint
from hvd_detect.weights.tensorflow.finding import OFFER, locate
from hvd_detect.weights.weights import Arrays, Weights

# The kinds of tensor that a checkpoint can give to a layer.
_TENSORS = ("kernel", "depthwise", "bias", "scale", "mean", "variance", "weights")
_NORM_EPSILON = 1e-3
# What a checkpoint keeps of the classifier that its backbone was cut from, and never runs.
_NEVER_RUN = (
    "/(classification_backbone|_base_model)/|[Ll]ogits|aux_|MobilenetV1/Conv2d_1[23]_"
    r"|FirstStageFeatureExtractor/resnet_v1_\d+/block4"
)


def import_zoo(model: Model, source: str, ids: Sequence[int]) -> Weights:
    """Imports the whole backbone, and each other layer that fits.

    ids: those that the label map gives to the model's classes.
    """
    config = model.config
    prefix = locate(source)
    try:
        checkpoint = ZooCheckpoint(prefix, config.init_averaged)
        if backbone_of(config).reads_resnet_settings and config.resnet.layout == "torch":
            raise InputError(
                f"{prefix} is TensorFlow's, whose ResNets need model.resnet.layout=caffe."
            )
        layers = _fitting_layers(checkpoint, model, ids)
    except MisfitError as error:
        raise _no_start(prefix, config, str(error)) from error
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise _no_start(prefix, config, f"cannot be read ({error})") from error

    arrays: Arrays = {}
    for name, layer in layers.items():
        arrays |= {f"{name}/{kind}": value for kind, value in layer.items()}
    unused = tuple(name for name in checkpoint.unread if not re.search(_NEVER_RUN, name))
    return Weights(prefix, arrays, unused=unused)


def _fitting_layers(checkpoint: ZooCheckpoint, model: Model, ids: Sequence[int]) -> Layers:
    # tf1 takes TF-slim's scopes from od_api, which only a run from such a checkpoint may load.
    from hvd_detect.weights.tensorflow import tf1, tf2

    ours = _variables_by_layer(model.variables)
    backbone = [name for name in ours if name.startswith("backbone/")]
    version = tf2 if checkpoint.is_object_based else tf1
    found = version.backbone_layers(checkpoint, model.config, backbone)
    found |= version.other_layers(checkpoint, model.config, ids)
    # A separable convolution is one layer of theirs, and two of ours.
    found = {f"{name}/spatial": layer for name, layer in found.items()} | found

    fitted = {name: _fitted(found.get(name, {}), variables) for name, variables in ours.items()}
    for name in backbone:
        # A group norm that stands alone has nothing to take from a batch norm.
        is_lone_group_norm = ours[name].keys() == {"scale", "bias"}
        if not (fitted[name] or is_lone_group_norm):
            raise MisfitError(f"has another shape for {name}. Is its depth multiplier another?")
    return fitted


def _no_start(prefix: str, config: ModelConfig, cause: str) -> InputError:
    offer = "To start from scratch instead, add: model.init_from=none"
    if backbone_of(updated(config, {"zoo_backbone": False})).can_load_weights:
        offer = OFFER
    return InputError(
        f"{prefix} is no start for {config.backbone}: it {cause.rstrip('.?')[:300]}.\n{offer}"
    )


def _variables_by_layer(variables: Variables) -> dict[str, dict[str, tf.Variable]]:
    layers: dict[str, dict[str, tf.Variable]] = defaultdict(dict)
    for name, variable in variables.items():
        layer, _, kind = name.rpartition("/")
        if kind in _TENSORS:
            layers[layer][kind] = variable
    return layers


def _fitted(theirs: Layer, ours: dict[str, tf.Variable]) -> Layer:
    """Returns a value for each of our layer's variables, or none if any does not fit."""
    wanted = list(ours)
    if "scale" in ours and "mean" not in ours:
        # Ours has a group norm, which has no use for a batch norm's values.
        wanted = [kind for kind in ("kernel", "depthwise") if kind in ours]
    elif ours.keys() == {"kernel", "bias"} and theirs.keys() >= {"kernel", "mean"}:
        theirs = _with_norm_folded_in(theirs)
    elif "mean" in ours and "mean" not in theirs and theirs.keys() >= {"kernel", "bias"}:
        theirs = _with_neutral_norm(theirs)
    if all(kind in theirs and theirs[kind].shape == ours[kind].shape for kind in wanted):
        return {kind: theirs[kind] for kind in wanted}
    return {}


def _with_norm_folded_in(layer: Layer) -> Layer:
    factor = layer["scale"] / np.sqrt(layer["variance"] + _NORM_EPSILON)
    return {"kernel": layer["kernel"] * factor, "bias": layer["bias"] - layer["mean"] * factor}


def _with_neutral_norm(layer: Layer) -> Layer:
    """Adds a batch norm that does nothing but add the layer's bias."""
    ones = np.ones_like(layer["bias"])
    return layer | {"scale": ones, "mean": np.zeros_like(ones), "variance": ones - _NORM_EPSILON}
