"""Lists the layers of a network that we describe ourselves. All padding is TensorFlow's "same"."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvd_detect.models.backbones.graph import PIXELS, Node, weightless
from hvd_detect.nn.layers import Conv, Layer, SeparableConv
from hvd_detect.nn.norms import Norm, NormSpec

INPUT = Node(PIXELS, (), 3, weightless(tf.identity))


class GraphBuilder:
    """Each method adds a node, and returns it."""

    def __init__(self, norm: NormSpec) -> None:
        self.nodes: list[Node] = []
        self._norm = norm

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def conv(
        self,
        name: str,
        source: Node,
        width: int,
        size: int = 1,
        stride: int = 1,
        activation: Layer | None = None,
        separable: bool = False,
        **options: Any,
    ) -> Node:
        """`options` go to `Conv`. A depthwise one has `width` maps for each input."""
        options = {"norm": self._norm, "activation": activation, "padding": "same"} | options
        kind, channels = SeparableConv if separable else Conv, (source.channels, width)
        outputs = source.channels * width if options.get("depthwise") else width

        def make(scope: Any) -> Layer:
            return kind(scope, channels, size, stride, **options)

        return self.add(Node(name, (source.name,), outputs, make, stride))

    def norm(self, name: str, source: Node) -> Node:
        width = source.channels
        return self.add(Node(name, (source.name,), width, lambda x: Norm(x, width, self._norm)))

    def apply(
        self, name: str, function: Callable[..., tf.Tensor], *sources: Node, stride: int = 1
    ) -> Node:
        """A function without weights, which keeps the first source's channels."""
        names = tuple(each.name for each in sources)
        return self.add(Node(name, names, sources[0].channels, weightless(function), stride))

    def pool(self, name: str, source: Node, stride: int, average: bool = False) -> Node:
        operation = tf.nn.avg_pool2d if average else tf.nn.max_pool2d
        return self.apply(name, lambda x: operation(x, 3, stride, "SAME"), source, stride=stride)

    def concat(self, name: str, *sources: Node) -> Node:
        names, channels = tuple(x.name for x in sources), sum(x.channels for x in sources)
        return self.add(Node(name, names, channels, weightless(lambda *x: tf.concat(x, -1))))
