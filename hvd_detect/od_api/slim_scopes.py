"""The scopes that TF-slim's networks give to our backbones' layers."""

import re
from collections.abc import Sequence

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError, suggestion
from hvd_detect.models.model import build_model
from hvd_detect.nn.scope import Variables

ROOTS = {
    **{f"resnet{depth}": f"resnet_v1_{depth}" for depth in (50, 101, 152)},
    **{f"mobilenet_v{n}": f"MobilenetV{n}" for n in (1, 2, 3)},
    **{f"inception_v{n}": f"InceptionV{n}" for n in (2, 3)},
    **{"mobilenet_v3_small": "MobilenetV3", "inception_resnet_v2": "InceptionResnetV2"},
    **{f"mobiledet_{x.lower()}": f"MobileDet{x}" for x in ("CPU", "DSP", "EdgeTPU", "GPU")},
    **{"mobilenet_edgetpu": "MobilenetEdgeTPU", "nasnet_large": "", "nasnet_mobile": ""},
    "vgg16": "vgg_16",
}
_STEM = dict.fromkeys(("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"), 1)
_STEM = {f"Conv2d_{name}": count for name, count in _STEM.items()}
# How many of Keras's numbered convolutions each block has, in their order.
_NUMBERED = {
    "inception_v3": {
        **_STEM,
        **{"Mixed_5b": 7, "Mixed_5c": 7, "Mixed_5d": 7, "Mixed_6a": 4},
        **{f"Mixed_6{letter}": 10 for letter in "bcde"},
        **{"Mixed_7a": 6, "Mixed_7b": 9, "Mixed_7c": 9},
    },
    "inception_resnet_v2": {
        **_STEM,
        **{"Mixed_5b": 7, **{f"Repeat/block35_{n}": 6 for n in range(1, 11)}},
        **{"Mixed_6a": 4, **{f"Repeat_1/block17_{n}": 4 for n in range(1, 21)}},
        **{"Mixed_7a": 7, **{f"Repeat_2/block8_{n}": 4 for n in range(1, 10)}, "Block8": 4},
    },
}
# From our name, without its stage, to a layer's scope or to that of a block with branches.
_RENAMED = {
    "mobilenet_v1": {
        "conv1": "Conv2d_0",
        r"conv_dw_(\d+)": r"Conv2d_\1_depthwise",
        r"conv_pw_(\d+)": r"Conv2d_\1_pointwise",
    },
    "mobilenet_v2": {
        "Conv1": "Conv",
        "Conv_1": "Conv_1",
        r"expanded_conv_(\w+)": r"expanded_conv/\1",
        r"block_(\d+)_(\w+)": r"expanded_conv_\1/\2",
    },
    "mobilenet_v3": {
        r"conv(_1|)": r"Conv\1",
        r"(expanded_conv(?:_\d+)?)_squeeze_excite_conv(_1|)": r"\1/squeeze_excite/Conv\2",
        r"(expanded_conv(?:_\d+)?)_(\w+)": r"\1/\2",
    },
    "inception_v2": {
        "conv_1a.*": "Conv2d_1a_7x7",
        "conv_2b": "Conv2d_2b_1x1",
        "conv_2c": "Conv2d_2c_3x3",
        r"mixed_(\w+)/.*": r"Mixed_\1",
    },
    "inception_resnet_v2": {
        "conv_7b": "Conv2d_7b_1x1",
        "block8_10_conv": "Block8/Conv2d_1x1",
        r"(block35_\d+)_conv": r"Repeat/\1/Conv2d_1x1",
        r"(block17_\d+)_conv": r"Repeat_1/\1/Conv2d_1x1",
        r"(block8_\d+)_conv": r"Repeat_2/\1/Conv2d_1x1",
    },
    "vgg16": {r"block(\d)_conv(\d)": r"conv\1/conv\1_\2", "fc1": "fc6", "fc2": "fc7"},
}
# Each kind of MobileDet's blocks has a scope, and its layers are numbered within that.
_MOBILEDET_BLOCKS = {
    "plain": ("IBNNoExpansion", {"project": "Conv"}),
    "inverted": ("IBN", {"expand": "Conv", "project": "Conv_1"}),
    "fused": ("FusedConv", {"expand": "Conv", "project": "Conv_1"}),
    "tucker": ("TuckerConv", {"reduce": "Conv", "conv": "Conv_1", "project": "Conv_2"}),
    "block": ("expanded_conv", {x: x for x in ("expand", "depthwise", "project")}),
}
_MOBILEDET_LAYERS = {"depthwise": "SeparableConv2d", "squeeze": "SqueezeExcite/Conv"}
_MOBILEDET_LAYERS["excite"] = "SqueezeExcite/Conv_1"
_LAST_LAYER = re.compile(r"(\w+/)?([Ll]ogits|fc8|final_layer)(/.*)?")
_AUXILIARY = re.compile(r"(\w+/)?(AuxLogits|aux_\d+)(/.*)?|global_step")


def backbone_names(variables: Variables) -> list[str]:
    """The names of the layers with a kernel, in the order that they were made."""
    names = (x for x in variables if x.startswith("backbone/"))
    return [x.rpartition("/")[0] for x in names if x.endswith(("/kernel", "/depthwise"))]


def scope_of(backbone: str, layer: str) -> tuple[str, int]:
    """A layer's scope below the network's, and a number that orders the layers of one block."""
    if backbone.startswith("resnet"):
        block = re.fullmatch(r"backbone/stage(\d)/block(\d+)/(\w+)", layer)
        unit = block and f"block{block[1]}/unit_{int(block[2]) + 1}/bottleneck_v1/{block[3]}"
        return unit or "conv1", 0
    name = layer.split("/", 2)[2]
    if backbone.startswith("nasnet"):
        return name.removesuffix("/spatial"), 0
    if backbone.startswith(("mobiledet", "mobilenet_edgetpu")):
        return _mobiledet_scope(name), 0
    if backbone in _NUMBERED and (number := re.fullmatch(r"conv(\d+)", name)):
        blocks = [block for block, count in _NUMBERED[backbone].items() for _ in range(count)]
        return blocks[int(number[1]) - 1], int(number[1])
    renamed = _RENAMED[backbone.removesuffix("_small")]
    found = ((re.fullmatch(ours, name), theirs) for ours, theirs in renamed.items())
    return next(match.expand(theirs) for match, theirs in found if match), 0


def _mobiledet_scope(name: str) -> str:
    if not (parts := re.fullmatch(r"([a-z]+)(\d+)/(\w+)", name)):
        return "Conv"
    block, layers = _MOBILEDET_BLOCKS[parts[1]]
    return f"{block}_{parts[2]}".removesuffix("_0") + f"/{(_MOBILEDET_LAYERS | layers)[parts[3]]}"


def prefixes_of(scopes: Sequence[str], config: ModelConfig, flag: str) -> tuple[str, ...]:
    """The starts of our layers' names."""
    prefixes = ["head"] if any(map(_LAST_LAYER.fullmatch, scopes)) else []
    inner = [x for x in scopes if not (_LAST_LAYER.fullmatch(x) or _AUXILIARY.fullmatch(x))]
    theirs = {}
    if inner and ROOTS.get(config.backbone):
        names = backbone_names(build_model(updated(config, {"norm": "group"}), 1).variables)
        theirs = {x: f"{ROOTS[config.backbone]}/{scope_of(config.backbone, x)[0]}" for x in names}
    for scope in inner:
        if not (layers := [f"{ours}/" for ours, x in theirs.items() if x.startswith(scope)]):
            raise InputError(
                f'{flag}: "{scope}" is not the last layer, nor a whole block of this network.'
                + suggestion(scope, theirs.values())
            )
        prefixes += layers + (["head"] if scope.rstrip("/") == ROOTS[config.backbone] else [])
    return tuple(dict.fromkeys(prefixes))
