"""Inception v2 (Ioffe and Szegedy, 2015), in TF-slim's widths and under its blocks' names."""

from typing import Any

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import INPUT, Graph, GraphBackbone, GraphBuilder, Node
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.layers import Layer
from hvd_detect.nn.scope import Scope

_Branches = tuple[tuple[int, ...], ...]

# The widths in each block's four branches: a 1x1; a 1x1 and a 3x3; a 1x1 and two 3x3; a pool and
# a 1x1. A block with only two branches halves the map, and has a bare max-pool beside them.
_BLOCKS: dict[str, _Branches] = {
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
_ENDS = {2: "conv_2c", 3: "mixed_3c", 4: "mixed_4e", 5: "mixed_5c"}
_POOLED_BRANCH = 3
_STEM_MULTIPLIER = 8
_NARROWEST = 16


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    # The Object Detection API's SSD has another activation, and taps level 4 earlier.
    is_zoos_ssd = config.zoo_backbone and use == "wide_maps"
    net = _InceptionBuilder(config, tf.nn.relu6 if is_zoos_ssd else tf.nn.relu)

    x = net.conv(
        "conv_1a/spatial",
        INPUT,
        _STEM_MULTIPLIER,
        size=7,
        stride=2,
        depthwise=True,
        norm=None,
        initial_bias=None,
    )
    # Slim's first layer has a bias and no norm. The Object Detection API gives it a norm.
    if config.zoo_backbone:
        x = net.scaled_conv("conv_1a", x, 64, size=1)
    else:
        x = net.scaled_conv("conv_1a", x, 64, size=1, norm=None)
    x = net.pool("pool_2a", x, stride=2)
    x = net.scaled_conv("conv_2b", x, 64, size=1)
    x = net.scaled_conv("conv_2c", x, 192, size=3)
    x = net.pool("pool_3a", x, stride=2)
    for name, branches in _BLOCKS.items():
        x = net.block(name, x, branches)

    level_4_tap = "mixed_4c" if is_zoos_ssd else None
    return GraphBackbone(scope, Graph(net.nodes, _ENDS, PLUS_MINUS_ONE, level_4_tap), config, use)


class _InceptionBuilder(GraphBuilder):
    def __init__(self, config: ModelConfig, activation: Layer) -> None:
        super().__init__(norm_spec(config, 1e-3))
        self._multiplier = config.depth_multiplier
        self._activation = activation

    def scaled_conv(
        self, name: str, source: Node, width: int, size: int, stride: int = 1, **options: Any
    ) -> Node:
        """Adds an activated convolution, whose width is scaled by `model.depth_multiplier`."""
        width = max(int(width * self._multiplier), _NARROWEST)
        return self.conv(name, source, width, size, stride, self._activation, **options)

    def block(self, name: str, source: Node, branches: _Branches) -> Node:
        halves = len(branches) == 2
        outputs = []
        for number, widths in enumerate(branches):
            branch = f"{name}/branch{number}"
            x = source
            if number == _POOLED_BRANCH:
                x = self.pool(f"{branch}/pool", x, stride=1, average=name != "mixed_5c")
            for place, width in enumerate(widths, start=1):
                size = 1 if place == 1 else 3
                stride = 2 if halves and place == len(widths) else 1
                x = self.scaled_conv(f"{branch}/conv{place}", x, width, size, stride)
            outputs.append(x)
        if halves:
            outputs.append(self.pool(f"{name}/pool", source, stride=2))
        return self.concat(name, *outputs)
