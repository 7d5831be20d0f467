"""Inception v2 (Ioffe and Szegedy, 2015), in TF-slim's widths and under its blocks' names."""

from typing import Any

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import INPUT, Graph, GraphBackbone, GraphBuilder, Node
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.scope import Scope

# The widths of four branches: a 1x1; a 1x1 and a 3x3; a 1x1 and two 3x3; a pool and a 1x1.
# A block with two halves the map, and has a bare max-pool beside them.
_BLOCKS = {
    "mixed_3b": ((64,), (64, 64), (64, 96, 96), (32,)),
    "mixed_3c": ((64,), (64, 96), (64, 96, 96), (64,)),
    "mixed_4a": ((128, 160), (64, 96, 96)),
    "mixed_4b": ((224,), (64, 96), (96, 128, 128), (128,)),
    "mixed_4c": ((192,), (96, 128), (96, 128, 128), (128,)),
    "mixed_4d": ((160,), (128, 160), (128, 160, 160), (96,)),
    "mixed_4e": ((96,), (128, 192), (160, 192, 192), (96,)),
    "mixed_5a": ((128, 192), (192, 256, 256)),
    "mixed_5b": ((352,), (192, 320), (160, 224, 224), (128,)),
    "mixed_5c": ((352,), (192, 320), (192, 224, 224), (128,)),
}
_STEM_MULTIPLIER = 8
_NARROWEST = 16


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    return GraphBackbone(scope, inception_v2(config, use), config, use)


def inception_v2(config: ModelConfig, use: BackboneUse) -> Graph:
    net = GraphBuilder(norm_spec(config, 1e-3))
    is_zoos_ssd = config.zoo_backbone and use == "wide_maps"

    def conv(name: str, source: Node, width: int, size: int, stride: int = 1, **rest: Any) -> Node:
        width = max(int(width * config.depth_multiplier), _NARROWEST)
        activation = tf.nn.relu6 if is_zoos_ssd else tf.nn.relu
        return net.conv(name, source, width, size, stride, activation, **rest)

    def block(name: str, source: Node, branches: tuple[tuple[int, ...], ...]) -> Node:
        stride, ends = 2 if len(branches) == 2 else 1, []
        for number, widths in enumerate(branches):
            x, branch = source, f"{name}/branch{number}"
            if number == 3:
                x = net.pool(f"{branch}/pool", x, 1, average=name != "mixed_5c")
            for place, width in enumerate(widths, 1):
                step = stride if place == len(widths) else 1
                x = conv(f"{branch}/conv{place}", x, width, 1 if place == 1 else 3, step)
            ends.append(x)
        if stride == 2:
            ends.append(net.pool(f"{name}/pool", source, 2))
        return net.concat(name, *ends)

    bare: dict[str, Any] = {"depthwise": True, "norm": None, "initial_bias": None}
    x = net.conv("conv_1a/spatial", INPUT, _STEM_MULTIPLIER, 7, 2, **bare)
    # Slim's first layer has a bias and no norm. The Object Detection API gives it a norm.
    x = conv("conv_1a", x, 64, 1) if config.zoo_backbone else conv("conv_1a", x, 64, 1, norm=None)
    x = conv("conv_2b", net.pool("pool_2a", x, 2), 64, 1)
    x = net.pool("pool_3a", conv("conv_2c", x, 192, 3), 2)
    for name, branches in _BLOCKS.items():
        x = block(name, x, branches)
    ends = {2: "conv_2c", 3: "mixed_3c", 4: "mixed_4e", 5: "mixed_5c"}
    return Graph(net.nodes, ends, PLUS_MINUS_ONE, "mixed_4c" if is_zoos_ssd else None)
