"""Inception v2 (Ioffe and Szegedy, 2015), in TF-slim's widths and under its blocks' names."""

from functools import partial

import tensorflow as tf

from hvd_detect.config.schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import (
    PIXELS,
    Graph,
    Node,
    weightless,
)
from hvd_detect.nn.layers import Conv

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


def inception_v2(config: ModelConfig) -> Graph:
    net = _Builder(config)
    spatial = partial(
        Conv,
        channels=(3, _STEM_MULTIPLIER),
        size=7,
        stride=2,
        padding="same",
        depthwise=True,
        initial_bias=None,
    )
    x = net.add(Node("conv_1a/spatial", (PIXELS,), 3 * _STEM_MULTIPLIER, spatial, 2))
    # Slim's first layer has a bias and no norm.
    x = net.pool("pool_2a", net.conv("conv_1a", x, 64, 1, normed=False), 2)
    x = net.pool("pool_3a", net.conv("conv_2c", net.conv("conv_2b", x, 64, 1), 192, 3), 2)
    for name, branches in _BLOCKS.items():
        x = net.block(name, x, branches)
    ends = {2: "conv_2c", 3: "mixed_3c", 4: "mixed_4e", 5: "mixed_5c"}
    return Graph(net.nodes, ends, PLUS_MINUS_ONE)


class _Builder:
    def __init__(self, config: ModelConfig) -> None:
        self.nodes: list[Node] = []
        self._norm, self._multiplier = norm_spec(config, 1e-3), config.depth_multiplier

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def conv(
        self, name: str, source: Node, width: int, size: int, stride: int = 1, normed: bool = True
    ) -> Node:
        channels = source.channels, max(int(width * self._multiplier), _NARROWEST)
        settings = channels, size, stride, self._norm if normed else None, tf.nn.relu
        return self.add(
            Node(
                name,
                (source.name,),
                channels[1],
                lambda x: Conv(x, *settings, padding="same"),
                stride,
            )
        )

    def pool(self, name: str, source: Node, stride: int, average: bool = False) -> Node:
        operation = tf.nn.avg_pool2d if average else tf.nn.max_pool2d
        make = weightless(lambda x: operation(x, 3, stride, "SAME"))
        return self.add(Node(name, (source.name,), source.channels, make, stride))

    def block(self, name: str, source: Node, branches: tuple[tuple[int, ...], ...]) -> Node:
        stride, ends = 2 if len(branches) == 2 else 1, []
        for number, widths in enumerate(branches):
            x, branch = source, f"{name}/branch{number}"
            if number == 3:
                x = self.pool(f"{branch}/pool", x, 1, average=name != "mixed_5c")
            for place, width in enumerate(widths, 1):
                step = stride if place == len(widths) else 1
                x = self.conv(f"{branch}/conv{place}", x, width, 1 if place == 1 else 3, step)
            ends.append(x)
        if stride == 2:
            ends.append(self.pool(f"{name}/pool", source, 2))
        inputs, channels = tuple(x.name for x in ends), sum(x.channels for x in ends)
        return self.add(Node(name, inputs, channels, weightless(lambda *x: tf.concat(x, -1))))
