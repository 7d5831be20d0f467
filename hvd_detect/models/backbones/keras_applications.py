"""The networks that we take from keras.applications, or from the user, as lists of layers."""

import contextlib
import io
from typing import Any, NamedTuple

import tensorflow as tf

from hvd_detect.config import extensions
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.efficientnet import EFFICIENTNETS
from hvd_detect.models.backbones.keras_network import Network, is_functional, read_network
from hvd_detect.models.backbones.specs import BackboneUse

# VGG takes raw pixels less their mean. We divide those by this, and multiply its first kernel.
VGG_PIXEL_SCALE = 64.0


class Application(NamedTuple):
    function: str
    side: int  # of the images that its ImageNet weights are filed under
    ends: tuple[str, str, str]  # a layer of the last node of levels 2, 3 and 4
    # What SSD reads at level 4 where there is no pyramid: the next block's expansion.
    wide_4: str | None = None
    # Whether its unpadded layers stay so under a detector, as they line up with the image.
    keeps_padding: bool = False
    # With model.zoo_backbone, where the Object Detection API's CenterNet reads levels 4 and 5.
    zoo_ends: tuple[str, str] | None = None


_V3_ENDS = "expanded_conv_2_add", "expanded_conv_5_add", "expanded_conv_11_add"
_V3_SMALL_ENDS = "expanded_conv_project", "expanded_conv_2_add", "expanded_conv_7_add"
_NASNET_STEM = "reduction_concat_stem_1"
APPLICATIONS = {
    "mobilenet_v1": Application("MobileNet", 224, ("conv_pw_3", "conv_pw_5", "conv_pw_11")),
    "mobilenet_v2": Application(
        "MobileNetV2",
        224,
        ("block_2_add", "block_5_add", "block_12_add"),
        "block_13_expand",
        zoo_ends=("block_9_add", "Conv_1"),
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
    "efficientnet_v2_b0": Application(
        "EfficientNetV2B0", 224, ("block2b_add", "block3b_add", "block5e_add")
    ),
    "efficientnet_v2_s": Application(
        "EfficientNetV2S", 384, ("block2d_add", "block3d_add", "block5i_add")
    ),
    "convnext_tiny": Application(
        "ConvNeXtTiny", 224, ("add3", "add6", "add15"), keeps_padding=True
    ),
    **{
        f"resnet{depth}_v2": Application(
            f"ResNet{depth}V2",
            224,
            ("conv2_block2_out", "conv3_block3_out", f"conv4_block{blocks - 1}_out"),
            keeps_padding=True,
            zoo_ends=(f"conv4_block{blocks - 1}_out", "conv5_block3_out"),
        )
        for depth, blocks in ((50, 6), (101, 23))
    },
}

# Each entry holds the user's function, so that no other can come to have its id.
_networks: dict[tuple[int | str, float, bool], tuple[object, Network]] = {}


def network_of(config: ModelConfig, use: BackboneUse) -> Network:
    """The network's layers, read once. In Python, a name may come to mean another function."""
    name, options = config.backbone, (config.depth_multiplier, has_dense_layers(config, use))
    function = own_function(name) if config.has_own_backbone else None
    key = (name if function is None else id(function), *options)
    if key not in _networks:
        _networks[key] = function, read_network(build_original(name, *options), name)
    return _networks[key][1]


def has_dense_layers(config: ModelConfig, use: BackboneUse) -> bool:
    """VGG has no stage after stride 16, so its dense layers are the box head."""
    return config.backbone == "vgg16" and use == "regions"


def function_of(name: str) -> str | None:
    """In keras.applications. Our own EfficientNets take only their weights from there."""
    if name in EFFICIENTNETS:
        return f"EfficientNetB{name[-1]}"
    return APPLICATIONS[name].function if name in APPLICATIONS else None


def build_original(name: str, multiplier: float, top: bool, weights: str | None = None) -> Any:
    import keras

    if keras.config.image_data_format() != "channels_last":
        raise InputError("set image_data_format to channels_last in ~/.keras/keras.json.")
    if not (function := function_of(name)):
        with tf.device("CPU"):
            return own_network(name, weights)
    options: dict[str, Any] = {"alpha": multiplier} if name.startswith("mobilenet") else {}
    if name.startswith("mobilenet_v3"):
        options["include_preprocessing"] = False
    side = APPLICATIONS[name].side if name in APPLICATIONS else None
    # A download's progress bar redraws one line, which a launcher's tags garble.
    with tf.device("CPU"), contextlib.redirect_stdout(io.StringIO()):
        return getattr(keras.applications, function)(
            input_shape=(side, side, 3), include_top=top, weights=weights, **options
        )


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
