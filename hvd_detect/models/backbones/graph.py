"""A backbone that is given as a graph of layers, which is cut into stages here."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone, PixelNormalisation
from hvd_detect.models.backbones.specs import BackboneUse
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
