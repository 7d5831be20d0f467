"""A backbone that is given as a graph of layers, which is cut into stages here."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone, PixelNormalisation
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.layers import Conv, Layer, SeparableConv
from hvd_detect.nn.norms import Norm, NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

PIXELS = "pixels"


class Node(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    channels: int
    make: Callable[[Scope], Callable[..., tf.Tensor]]
    stride: int = 1
    trainable: bool = True


class Graph(NamedTuple):
    nodes: list[Node]  # each after its inputs; the first reads PIXELS
    ends: Mapping[int, str]  # the node that each level from 2 up ends with
    pixels: PixelNormalisation
    # Another node to offer for level 4.
    instead_of_4: str | None = None


def weightless(function: Callable[..., tf.Tensor]) -> Callable[[Scope], Callable[..., tf.Tensor]]:
    def make(scope: Scope) -> Callable[..., tf.Tensor]:
        quantiser = Quantiser(scope)
        return lambda *inputs: quantiser(function(*inputs))

    return make


class GraphBackbone(Backbone):
    def __init__(self, scope: Scope, graph: Graph, config: ModelConfig, use: BackboneUse) -> None:
        super().__init__(scope, graph.pixels)
        if use == "first_maps":
            graph = graph._replace(ends={n: x for n, x in graph.ends.items() if n < TOP_LEVEL})
        self._graph, self._nodes = graph, {node.name: node for node in graph.nodes}
        self._offered = {**graph.ends, 4: graph.instead_of_4 or graph.ends[4]}
        self.channels = {n: self._nodes[name].channels for n, name in self._offered.items()}
        self._level_of, self._layers = self._levels(config.has_own_backbone), {}
        for name, level in self._level_of.items():
            stage = "stem" if level == 1 else f"stage{level - 1}"
            trainable = self._nodes[name].trainable and int(config.frozen_stages) < level
            self._layers[name] = self._nodes[name].make(scope.child(f"{stage}/{name}", trainable))

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        known = {PIXELS: x}
        self._run(range(1, last_level + 1), known)
        return {n: known[name] for n, name in self._offered.items() if n <= last_level}

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        # A NASNet cell reads the two cells before it. The regions stand for both.
        known = {name: regions for name, level in self._level_of.items() if level < TOP_LEVEL}
        self._run([TOP_LEVEL], known)
        return known[self._graph.ends[TOP_LEVEL]]

    def _run(self, levels: Iterable[int], known: dict[str, tf.Tensor]) -> None:
        for name, layer in self._layers.items():
            if self._level_of[name] in levels:
                known[name] = layer(*(known[each] for each in self._nodes[name].inputs))

    def _levels(self, is_users: bool) -> dict[str, int]:
        """For each node, the first level that needs it. Those up to stride 2 are the stem."""
        levels = {name: level for level, name in self._graph.ends.items()}
        for node in reversed(self._graph.nodes):
            for source in node.inputs if node.name in levels else ():
                levels[source] = min(levels[node.name], levels.get(source, TOP_LEVEL))
        strides = {PIXELS: 1}
        for node in self._graph.nodes:
            strides[node.name] = node.stride * max(strides[each] for each in node.inputs)
        found = [strides[name] for name in self._graph.ends.values()]
        if is_users and found != [4, 8, 16, 32]:
            raise InputError(
                f"model.backbone: its maps have strides {found}, not 4, 8, 16 and 32. "
                "Return the last map at each of those strides, in that order."
            )
        needed = [name for name in self._nodes if name in levels]
        return {x: 1 if strides[x] <= 2 and levels[x] == 2 else levels[x] for x in needed}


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
