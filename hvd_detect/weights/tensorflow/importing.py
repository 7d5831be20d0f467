"""Imports the layers of a TensorFlow checkpoint that fit a model."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvd_detect.config.keys import updated
from hvd_detect.config.validation import has_imagenet_weights
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.tensorflow import tf1 as tf1_backbones
from hvd_detect.weights.tensorflow import tf1 as tf1_heads
from hvd_detect.weights.tensorflow import tf2 as tf2_backbones
from hvd_detect.weights.tensorflow import tf2 as tf2_heads
from hvd_detect.weights.tensorflow.checkpoint import Layer, MisfitError, Stored
from hvd_detect.weights.tensorflow.finding import OFFER, locate
from hvd_detect.weights.weights import Weights

_TENSORS = ("kernel", "depthwise", "bias", "scale", "mean", "variance", "weights")
_NORM_EPSILON = 1e-3
# What a checkpoint keeps of the classifier that its backbone was cut from, and never runs.
_NEVER_RUN = (
    "/(classification_backbone|_base_model)/|[Ll]ogits|aux_|MobilenetV1/Conv2d_1[23]_"
    r"|FirstStageFeatureExtractor/resnet_v1_\d+/block4"
)


def import_zoo(model: Model, source: str, ids: Sequence[int]) -> Weights:
    """The layers that fit. `ids` are those that the label map gives to the model's classes."""
    config, prefix, ours = model.config, locate(source), _by_layer(model.variables)
    backbone = [name for name in ours if name.startswith("backbone/")]
    try:
        stored = Stored(prefix, config.init_averaged)
        if config.has_resnet and config.resnet.layout == "torch":
            raise InputError(
                f"{prefix} is TensorFlow's, whose ResNets need model.resnet.layout=caffe."
            )
        backbones = tf2_backbones if stored.is_object_based else tf1_backbones
        heads = tf2_heads if stored.is_object_based else tf1_heads
        found = backbones.backbone_layers(stored, config, backbone)
        found |= heads.other_layers(stored, config, ids)
        # Theirs is one layer, where a separable convolution of ours is two.
        found = {f"{name}/spatial": layer for name, layer in found.items()} | found
        fitted = {name: _fitted(found.get(name, {}), tensors) for name, tensors in ours.items()}
        # A group norm that stands alone has nothing to take from a batch norm.
        needed = (name for name in backbone if ours[name].keys() != {"scale", "bias"})
        if misfit := next((name for name in needed if not fitted[name]), None):
            raise MisfitError(f"has another shape for {misfit}. Is its depth multiplier another?")
    except (MisfitError, tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        cause = str(error) if isinstance(error, MisfitError) else f"cannot be read ({error})"
        offer = "To start from scratch instead, add: model.init_from=none"
        raise InputError(
            f"{prefix} is no start for {config.backbone}: it {cause.rstrip('.?')[:300]}.\n"
            + (OFFER if has_imagenet_weights(updated(config, {"zoo_backbone": False})) else offer)
        ) from error
    arrays = {f"{name}/{kind}": x for name, layer in fitted.items() for kind, x in layer.items()}
    unused = tuple(x for x in stored.unread if not re.search(_NEVER_RUN, x))
    return Weights(prefix, arrays, unused=unused)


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
    elif "mean" in tensors and found.keys() >= {"kernel", "bias"} and "mean" not in found:
        # A norm that changes nothing.
        ones = np.ones_like(found["bias"])
        found = found | {"scale": ones, "mean": 0 * ones, "variance": ones - _NORM_EPSILON}
    fits = all(kind in found and found[kind].shape == tensors[kind].shape for kind in tensors)
    return {kind: found[kind] for kind in tensors} if fits else {}
