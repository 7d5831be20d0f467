"""MobileDet (Xiong et al., 2021) and MobileNet EdgeTPU: each found by a search, for one chip."""

import re
from collections import Counter
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import INPUT, Graph, GraphBackbone, Node
from hvd_detect.models.backbones.mobile_blocks import MobileBlocks, divisible
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.layers import hard_silu
from hvd_detect.nn.scope import Scope


class _Network(NamedTuple):
    stem: int
    # A word for each block: i is inverted, f fused and t a Tucker block; then the expansion, or a
    # Tucker block's two ranks in quarters; k5 for a window of 5. A number gives the width from
    # there on, and the next block has no shortcut. Each string is a level, from 1.
    levels: tuple[str, ...]


MOBILEDETS = {
    "mobiledet_cpu": _Network(
        16,
        (
            "8 i1",
            "16 i4",
            "32 i8 i4 i4 i4",
            "72 i8k5 i8 i4k5 i4 72 i8 i8 i8 i8",
            "104 i8k5 i4k5 i4k5 i4 144 i8",
        ),
    ),
    "mobiledet_dsp": _Network(
        32,
        (
            "24 i1",
            "32 f4 f4 i4 t13",
            "64 f8 i4 f4 f4",
            "120 f8 i4 i8 i8 144 f8 i8 i8 i8",
            "160 i4 i4 f4 t33 240 i8",
        ),
    ),
    "mobiledet_edgetpu": _Network(
        32,
        (
            "16 t13",
            "16 f8 f4 f8 f4",
            "40 f8k5 f4 f4 f4",
            "72 i8 i8 f4 f4 96 i8k5 i8k5 i8 i8",
            "120 i8k5 i8 i4k5 i8 384 i8k5",
        ),
    ),
    "mobiledet_gpu": _Network(
        32,
        (
            "16 t11",
            "32 f8 t11 t11 t11",
            "64 f8 f8 f8 f4",
            "128 f8 f4 f4 f4 128 f8 f8 f8 f8",
            "128 f4 f4 f4 f4 384 i8",
        ),
    ),
    "mobilenet_edgetpu": _Network(
        32,
        (
            "16 f1",
            "32 f8 f4 f4 f4",
            "48 f8 f4 f4 f4",
            "96 i8 i4 i4 i4 96 i8 i4 i4 i4",
            "160 i8k5 i4k5 i4k5 i4k5 192 i8",
        ),
    ),
}
_KINDS = {"i": "inverted", "f": "fused", "t": "tucker"}


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    return GraphBackbone(scope, mobiledet(config, use), config, use)


def mobiledet(config: ModelConfig, use: BackboneUse) -> Graph:
    stem, levels = MOBILEDETS[config.backbone]
    is_mobilenet = config.backbone.startswith("mobilenet")
    is_for_cpu = config.backbone.endswith("cpu")
    activation = tf.nn.relu if is_mobilenet else hard_silu if is_for_cpu else tf.nn.relu6
    net = MobileBlocks(norm_spec(config, 1e-3 if is_mobilenet else 1e-2), activation)
    rounded, scale = divisible if is_mobilenet else _nearest, config.depth_multiplier
    x = net.conv("conv", INPUT, rounded(stem * scale), 3, 2, activation)
    ends, counts = {}, Counter[str]()
    for level, words in enumerate(levels, 1):
        stride, width, has_shortcut = min(level, 2), 0, False
        for word in words.split():
            if word.isdecimal():
                width, has_shortcut = rounded(int(word) * scale), False
                continue
            letter, digits, size = re.findall(r"(\w)(\d+)(?:k(\d))?", word)[0]
            kind = "block" if is_mobilenet else "plain" if word == "i1" else _KINDS[letter]
            name, window = f"{kind}{counts[kind]}", (int(size or 3), stride)
            if letter == "t":
                y = _tucker(net, name, x, width, window, digits)
            else:
                squeezed = _nearest(x.channels * int(digits) / 4) if is_for_cpu else 0
                y = net.inverted(name, x, width, window, int(digits), squeezed, letter == "f")
            x = net.residual(name, x, y) if has_shortcut else y
            counts[kind], stride, has_shortcut = counts[kind] + 1, 1, True
        ends[level] = x.name
    del ends[1]
    wide = f"{ends[4]}/expand" if is_mobilenet and use == "wide_maps" else None
    return Graph(net.nodes, ends, PLUS_MINUS_ONE, wide)


def _tucker(
    net: MobileBlocks, name: str, source: Node, width: int, window: tuple[int, int], ranks: str
) -> Node:
    first, second = (
        _nearest(x * int(n) / 4) for x, n in zip((source.channels, width), ranks, strict=True)
    )
    x = net.conv(f"{name}/reduce", source, first, activation=net.activation)
    x = net.conv(f"{name}/conv", x, second, *window, net.activation)
    return net.conv(f"{name}/project", x, width)


def _nearest(channels: float) -> int:
    return max(8, int(channels / 8 + 0.5) * 8)
