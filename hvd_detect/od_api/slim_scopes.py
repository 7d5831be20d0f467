"""Translates the names of our backbones' layers into the variable scopes of TF-slim's networks."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError, suggestion
from hvd_detect.models.model import build_model
from hvd_detect.nn.scope import Variables


class SlimScope(NamedTuple):
    """Where one of our layers lies in TF-slim's network."""

    # The layer's scope below the network's root. In an Inception, that of its whole block.
    name: str
    # Orders the layers that share a block's scope, where their own names are numbers.
    order: int = 0


# In each of these tables, a pattern for our layer's name, without its stage, gives TF-slim's scope.
_MOBILENET_V1 = {
    "conv1": "Conv2d_0",
    r"conv_dw_(\d+)": r"Conv2d_\1_depthwise",
    r"conv_pw_(\d+)": r"Conv2d_\1_pointwise",
}
_MOBILENET_V2 = {
    "Conv1": "Conv",
    "Conv_1": "Conv_1",
    r"expanded_conv_(\w+)": r"expanded_conv/\1",
    r"block_(\d+)_(\w+)": r"expanded_conv_\1/\2",
}
_MOBILENET_V3 = {
    r"conv(_1|)": r"Conv\1",
    r"(expanded_conv(?:_\d+)?)_squeeze_excite_conv(_1|)": r"\1/squeeze_excite/Conv\2",
    r"(expanded_conv(?:_\d+)?)_(\w+)": r"\1/\2",
}
_INCEPTION_V2 = {
    "conv_1a.*": "Conv2d_1a_7x7",
    "conv_2b": "Conv2d_2b_1x1",
    "conv_2c": "Conv2d_2c_3x3",
    r"mixed_(\w+)/.*": r"Mixed_\1",
}
_INCEPTION_RESNET_V2 = {
    "conv_7b": "Conv2d_7b_1x1",
    "block8_10_conv": "Block8/Conv2d_1x1",
    r"(block35_\d+)_conv": r"Repeat/\1/Conv2d_1x1",
    r"(block17_\d+)_conv": r"Repeat_1/\1/Conv2d_1x1",
    r"(block8_\d+)_conv": r"Repeat_2/\1/Conv2d_1x1",
}
_VGG_16 = {r"block(\d)_conv(\d)": r"conv\1/conv\1_\2", "fc1": "fc6", "fc2": "fc7"}

# Keras merely numbers most convolutions of these Inceptions. The tables list TF-slim's blocks in
# order, with how many of those convolutions each has.
_INCEPTION_STEM = {
    "Conv2d_1a_3x3": 1,
    "Conv2d_2a_3x3": 1,
    "Conv2d_2b_3x3": 1,
    "Conv2d_3b_1x1": 1,
    "Conv2d_4a_3x3": 1,
}
_INCEPTION_V3_BLOCKS = {
    **_INCEPTION_STEM,
    "Mixed_5b": 7,
    "Mixed_5c": 7,
    "Mixed_5d": 7,
    "Mixed_6a": 4,
    **{f"Mixed_6{letter}": 10 for letter in "bcde"},
    "Mixed_7a": 6,
    "Mixed_7b": 9,
    "Mixed_7c": 9,
}
_INCEPTION_RESNET_V2_BLOCKS = {
    **_INCEPTION_STEM,
    "Mixed_5b": 7,
    **{f"Repeat/block35_{number}": 6 for number in range(1, 11)},
    "Mixed_6a": 4,
    **{f"Repeat_1/block17_{number}": 4 for number in range(1, 21)},
    "Mixed_7a": 7,
    **{f"Repeat_2/block8_{number}": 4 for number in range(1, 10)},
    "Block8": 4,
}

# For each kind of MobileDet's blocks, TF-slim's name for the block, and for the layers in it.
_MOBILEDET_BLOCKS = {
    "plain": ("IBNNoExpansion", {"project": "Conv"}),
    "inverted": ("IBN", {"expand": "Conv", "project": "Conv_1"}),
    "fused": ("FusedConv", {"expand": "Conv", "project": "Conv_1"}),
    "tucker": ("TuckerConv", {"reduce": "Conv", "conv": "Conv_1", "project": "Conv_2"}),
    "block": (
        "expanded_conv",
        {"expand": "expand", "depthwise": "depthwise", "project": "project"},
    ),
}
# These layers have the same name in every kind of block that gives them no other.
_MOBILEDET_LAYERS = {
    "depthwise": "SeparableConv2d",
    "squeeze": "SqueezeExcite/Conv",
    "excite": "SqueezeExcite/Conv_1",
}

_LAST_LAYER = re.compile(r"(\w+/)?([Ll]ogits|fc8|final_layer)(/.*)?")
# Commands often name these scopes, to which nothing of ours corresponds.
_AUXILIARY = re.compile(r"(\w+/)?(AuxLogits|aux_\d+)(/.*)?|global_step")


def _without_stage(layer: str) -> str:
    _backbone, _stage, name = layer.split("/", 2)
    return name


def _resnet_scope(layer: str) -> SlimScope:
    in_block = re.fullmatch(r"backbone/stage(\d)/block(\d+)/(\w+)", layer)
    if not in_block:
        return SlimScope("conv1")
    stage, block, name = in_block.groups()
    return SlimScope(f"block{stage}/unit_{int(block) + 1}/bottleneck_v1/{name}")


def _nasnet_scope(layer: str) -> SlimScope:
    return SlimScope(_without_stage(layer).removesuffix("/spatial"))


def _mobiledet_scope(layer: str) -> SlimScope:
    in_block = re.fullmatch(r"([a-z]+)(\d+)/(\w+)", _without_stage(layer))
    if not in_block:
        return SlimScope("Conv")
    kind, number, name = in_block.groups()
    block, own_layers = _MOBILEDET_BLOCKS[kind]
    # TensorFlow gives no number to the first scope of a name.
    numbered_block = f"{block}_{number}".removesuffix("_0")
    layers = _MOBILEDET_LAYERS | own_layers
    return SlimScope(f"{numbered_block}/{layers[name]}")


def _renamed_scope(patterns: Mapping[str, str], layer: str) -> SlimScope:
    for ours, theirs in patterns.items():
        if match := re.fullmatch(ours, _without_stage(layer)):
            return SlimScope(match.expand(theirs))
    raise KeyError(f"TF-slim's network has no scope for {layer}")


def _inception_scope(
    blocks: Mapping[str, int], patterns: Mapping[str, str], layer: str
) -> SlimScope:
    numbered = re.fullmatch(r"conv(\d+)", _without_stage(layer))
    if not numbered:
        return _renamed_scope(patterns, layer)
    block_of_convolution = []
    for block, convolutions in blocks.items():
        block_of_convolution += [block] * convolutions
    number = int(numbered[1])  # counted from 1
    return SlimScope(block_of_convolution[number - 1], order=number)


class _Network(NamedTuple):
    root: str  # the scope that holds the whole network; a NASNet has none
    scope_of: Callable[[str], SlimScope]


# TF-slim's network for each of our backbones that has one.
_NETWORKS = {
    "resnet50": _Network("resnet_v1_50", _resnet_scope),
    "resnet101": _Network("resnet_v1_101", _resnet_scope),
    "resnet152": _Network("resnet_v1_152", _resnet_scope),
    "mobilenet_v1": _Network("MobilenetV1", partial(_renamed_scope, _MOBILENET_V1)),
    "mobilenet_v2": _Network("MobilenetV2", partial(_renamed_scope, _MOBILENET_V2)),
    "mobilenet_v3": _Network("MobilenetV3", partial(_renamed_scope, _MOBILENET_V3)),
    "inception_v2": _Network("InceptionV2", partial(_renamed_scope, _INCEPTION_V2)),
    "inception_v3": _Network("InceptionV3", partial(_inception_scope, _INCEPTION_V3_BLOCKS, {})),
    "mobilenet_v3_small": _Network("MobilenetV3", partial(_renamed_scope, _MOBILENET_V3)),
    "inception_resnet_v2": _Network(
        "InceptionResnetV2",
        partial(_inception_scope, _INCEPTION_RESNET_V2_BLOCKS, _INCEPTION_RESNET_V2),
    ),
    "mobiledet_cpu": _Network("MobileDetCPU", _mobiledet_scope),
    "mobiledet_dsp": _Network("MobileDetDSP", _mobiledet_scope),
    "mobiledet_edgetpu": _Network("MobileDetEdgeTPU", _mobiledet_scope),
    "mobiledet_gpu": _Network("MobileDetGPU", _mobiledet_scope),
    "mobilenet_edgetpu": _Network("MobilenetEdgeTPU", _mobiledet_scope),
    "nasnet_large": _Network("", _nasnet_scope),
    "nasnet_mobile": _Network("", _nasnet_scope),
    "vgg16": _Network("vgg_16", partial(_renamed_scope, _VGG_16)),
}
ROOTS = {backbone: network.root for backbone, network in _NETWORKS.items()}


def scope_of(backbone: str, layer: str) -> SlimScope:
    """Returns TF-slim's scope for one of `backbone_names`. The backbone must be among `ROOTS`."""
    return _NETWORKS[backbone].scope_of(layer)


def backbone_names(variables: Variables) -> list[str]:
    """Returns the names of the backbone's layers that have a kernel, in the order made."""
    layers = []
    for variable in variables:
        layer, _, role = variable.rpartition("/")
        if variable.startswith("backbone/") and role in ("kernel", "depthwise"):
            layers.append(layer)
    return layers


def prefixes_of(scopes: Sequence[str], config: ModelConfig, flag: str) -> tuple[str, ...]:
    """Returns how our variables' names start, for the TF-slim `scopes` that the `flag` gave."""
    prefixes = []
    backbone_scopes = []
    for scope in scopes:
        if _LAST_LAYER.fullmatch(scope):
            prefixes.append("head")
        elif not _AUXILIARY.fullmatch(scope):
            backbone_scopes.append(scope)

    scope_by_layer = _scopes_of_layers(config) if backbone_scopes else {}
    for scope in backbone_scopes:
        layers = [ours for ours, theirs in scope_by_layer.items() if theirs.startswith(scope)]
        if not layers:
            raise InputError(
                f'{flag}: "{scope}" is not the last layer, nor a whole block of this network.'
                + suggestion(scope, scope_by_layer.values())
            )
        prefixes += [f"{layer}/" for layer in layers]
        if scope.rstrip("/") == ROOTS[config.backbone]:
            prefixes.append("head")
    return tuple(dict.fromkeys(prefixes))


def _scopes_of_layers(config: ModelConfig) -> dict[str, str]:
    """Builds the model, and returns TF-slim's whole scope for each layer of its backbone."""
    root = ROOTS.get(config.backbone)
    if not root:
        return {}
    model = build_model(updated(config, {"norm": "group"}), 1)
    return {
        layer: f"{root}/{scope_of(config.backbone, layer).name}"
        for layer in backbone_names(model.variables)
    }
