"""The networks that we take from keras.applications, or from the user, as lists of layers."""

import contextlib
import io
import re
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.own import own_network
from hvd_detect.models.spec import BackboneUse

# VGG takes raw pixels less their mean. We divide those by this, and multiply its first kernel.
VGG_PIXEL_SCALE = 64.0


class Application(NamedTuple):
    function: str
    side: int  # of the images that its ImageNet weights are filed under
    ends: tuple[str, str, str]  # a layer of the last node of levels 2, 3 and 4
    # What SSD reads at level 4 where there is no pyramid: the next block's expansion.
    wide_4: str | None = None


_V3_ENDS = "expanded_conv_2_add", "expanded_conv_5_add", "expanded_conv_11_add"
_V3_SMALL_ENDS = "expanded_conv_project", "expanded_conv_2_add", "expanded_conv_7_add"
_NASNET_STEM = "reduction_concat_stem_1"
APPLICATIONS = {
    "mobilenet_v1": Application("MobileNet", 224, ("conv_pw_3", "conv_pw_5", "conv_pw_11")),
    "mobilenet_v2": Application(
        "MobileNetV2", 224, ("block_2_add", "block_5_add", "block_12_add"), "block_13_expand"
    ),
    "mobilenet_v3": Application("MobileNetV3Large", 224, _V3_ENDS, "expanded_conv_12_expand"),
    "mobilenet_v3_small": Application(
        "MobileNetV3Small", 224, _V3_SMALL_ENDS, "expanded_conv_8_expand"
    ),
    "inception_v3": Application("InceptionV3", 299, ("conv5", "mixed2", "mixed7")),
    "inception_resnet_v2": Application(
        "InceptionResNetV2", 299, ("conv5", "block35_10_ac", "block17_20_ac")
    ),
    "nasnet_mobile": Application(
        "NASNetMobile", 224, (_NASNET_STEM, "normal_concat_3", "normal_concat_8")
    ),
    "nasnet_large": Application(
        "NASNetLarge", 331, (_NASNET_STEM, "normal_concat_5", "normal_concat_12")
    ),
    "vgg16": Application("VGG16", 224, ("block3_conv3", "block4_conv3", "block5_conv3")),
}


class KerasLayer(NamedTuple):
    name: str  # ours
    kind: str
    settings: dict[str, Any]
    inputs: list[str]
    constants: list[float]  # the other side of an operation such as `x + 3`
    channels: int


class Network(NamedTuple):
    layers: list[KerasLayer]  # each after its inputs; the first is the input
    outputs: list[str]


def network_of(config: ModelConfig, use: BackboneUse) -> Network:
    return _network(config.backbone, config.depth_multiplier, has_dense_layers(config, use))


def has_dense_layers(config: ModelConfig, use: BackboneUse) -> bool:
    """VGG has no stage after stride 16, so its dense layers are the box head."""
    return config.backbone == "vgg16" and use == "regions"


def build_original(name: str, multiplier: float, top: bool, weights: str | None = None) -> Any:
    import keras

    if keras.config.image_data_format() != "channels_last":
        raise InputError("set image_data_format to channels_last in ~/.keras/keras.json.")
    if name not in APPLICATIONS:
        with tf.device("CPU"):
            return own_network(name, weights)
    options: dict[str, Any] = {"alpha": multiplier} if name.startswith("mobilenet") else {}
    if name.startswith("mobilenet_v3"):
        options["include_preprocessing"] = False
    function, side = APPLICATIONS[name][:2]
    # A download's progress bar redraws one line, which a launcher's tags garble.
    with tf.device("CPU"), contextlib.redirect_stdout(io.StringIO()):
        return getattr(keras.applications, function)(
            input_shape=(side, side, 3), include_top=top, weights=weights, **options
        )


@cache
def _network(name: str, multiplier: float, top: bool) -> Network:
    original = build_original(name, multiplier, top)
    operations = by_our_names(original)
    ours = {operation.name: our_name for our_name, operation in operations.items()}
    layers = []
    for entry in original.get_config()["layers"]:
        if len(calls := entry["inbound_nodes"]) > 1:
            raise InputError(
                f"{name} calls its layer {entry['name']} twice. Give each call its own."
            )
        arguments = [x for each in calls[0]["args"] for x in _listed(each)] if calls else []
        inputs = [ours[x["config"]["keras_history"][0]] for x in arguments if isinstance(x, dict)]
        constants = [x for x in arguments if not isinstance(x, dict)]
        own = ours[entry["name"]]
        if isinstance(operations[own].output, list | tuple | dict):
            raise InputError(
                f"{name} has a model or layer with several outputs in it: {own}. Unfold it."
            )
        channels = operations[own].output.shape[-1]
        layers.append(
            KerasLayer(own, entry["class_name"], entry["config"], inputs, constants, channels)
        )
    return Network(layers, [ours[name] for name in original.output_names])


def _listed(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, list | tuple) else [argument]


def by_our_names(original: Any) -> dict[str, Any]:
    """Keras's automatic names count all that a process has built. Ours count within a network."""

    def serial(operation: Any) -> int | None:
        """An automatic name is the class's, in lower case, and then a number."""
        stem, number = re.findall(r"^(.*?)(?:_(\d+))?$", operation.name)[0]
        is_automatic = stem.replace("_", "") == type(operation).__name__.lower()
        return int(number or 0) if is_automatic else None

    named = {x.name: x for x in original.operations if serial(x) is None}
    counts: Counter[str] = Counter()
    unnamed = [x for x in original.operations if x.name not in named]
    for operation in sorted(unnamed, key=lambda each: serial(each) or 0):
        kind = type(operation).__name__.removesuffix("2D").lower()
        counts[kind] += 1
        named[f"{kind}{counts[kind]}"] = operation
    assert len(named) == len(original.operations)
    return named
