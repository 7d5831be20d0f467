"""NASNet-A (Zoph et al., 2018) as TF-slim builds it. Keras's has other pools and padding."""

from typing import Any

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import (
    INPUT,
    Graph,
    GraphBackbone,
    GraphBuilder,
    Node,
    weightless,
)
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.scope import Scope

# The stem's width, the first cells' width, and the cells of each stage.
_SIZES = {"nasnet_mobile": (32, 44, 4), "nasnet_large": (96, 168, 6)}
# A cell adds five pairs. Each side is a window's size, a pool or nothing, and the state it reads:
# 0 is the cell before, 1 the one before that, and the sums follow.
_NORMAL = "5:0 3:1", "5:1 3:1", "avg:0 :1", "avg:1 avg:1", "3:0 :0"
_REDUCTION = "5:0 7:1", "max:0 7:1", "avg:0 5:1", ":3 avg:2", "3:2 max:0"


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    return GraphBackbone(scope, nasnet(config, use), config, use)


def nasnet(config: ModelConfig, use: BackboneUse) -> Graph:
    (stem, width, depth), net = _SIZES[config.backbone], _Cells(norm_spec(config, 1e-3))
    before = x = net.conv("conv0", INPUT, stem, 3, 2, padding="valid")
    before, x = x, net.cell("cell_stem_0", x, None, width // 4, 2)
    ends = {2: x.name}
    before, x = x, net.cell("cell_stem_1", x, before, width // 2, 2)
    for stage in range(3):
        if stage == 2 and use == "regions":
            before, x = net.through_one_map(ends, before, x)
        if stage:
            reduced = net.cell(f"reduction_cell_{stage - 1}", x, before, width << stage, 2)
            # In the large network, the next cell reads past the reduction's input.
            before, x = before if config.backbone == "nasnet_large" else x, reduced
        for number in range(stage * depth, (stage + 1) * depth):
            before, x = x, net.cell(f"cell_{number}", x, before, width << stage, 1)
        ends[3 + stage] = x.name
    ends[5] = net.apply("last", tf.nn.relu, x).name
    return Graph(net.nodes, ends, PLUS_MINUS_ONE)


class _Cells(GraphBuilder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._strides = {"conv0": 2}

    def cell(self, name: str, x: Node, before: Node | None, width: int, stride: int) -> Node:
        earlier = self._fitted(name, before, x, width) if before else x
        states = [self.conv(f"{name}/1x1", self._relu(f"{name}/1x1", x), width), earlier]
        for number, pair in enumerate(_NORMAL if stride == 1 else _REDUCTION):
            sides = []
            for side, word in zip(("left", "right"), pair.split(), strict=True):
                (operation, source), place = word.split(":"), f"{name}/comb_iter_{number}/{side}"
                step = stride if int(source) < 2 else 1
                sides.append(self._operation(place, operation, states[int(source)], width, step))
            states.append(self.apply(f"{name}/sum{number}", tf.add, *sides))
        self._strides[name] = self._strides[x.name] * stride
        return self.concat(name, *states[1 if stride == 1 else 3 :])

    def through_one_map(self, ends: dict[int, str], before: Node, x: Node) -> tuple[Node, Node]:
        """A cell reads two, so the map that regions are cut from holds both."""
        ends[4], half = (both := self.concat("both", before, x)).name, before.channels
        parts = {"before": lambda y: y[..., :half], "last": lambda y: y[..., half:]}
        first, second = (
            self.add(Node(f"both/{name}", (both.name,), half, weightless(part)))
            for name, part in parts.items()
        )
        self._strides |= dict.fromkeys((first.name, second.name), self._strides[x.name])
        return first, second

    def _operation(self, name: str, operation: str, x: Node, width: int, stride: int) -> Node:
        if not operation.isdecimal():
            return self.pool(name, x, stride, operation == "avg") if operation else x
        for number, step in ((1, stride), (2, 1)):
            layer = f"{name}/separable_{operation}x{operation}_{number}"
            x = self.conv(layer, self._relu(layer, x), width, int(operation), step, separable=True)
        return x

    def _fitted(self, name: str, before: Node, x: Node, width: int) -> Node:
        """The cell before the last, at the last one's size and this one's width."""
        positive = self._relu(f"{name}/before", before)
        if self._strides[before.name] == self._strides[x.name]:
            return self.conv(f"{name}/prev_1x1", positive, width)
        # Each half of the channels sees another quarter of the cells.
        shifts = {
            1: lambda y: y,
            2: lambda y: tf.pad(y, [[0, 0], [0, 1], [0, 1], [0, 0]])[:, 1:, 1:],
        }
        halves = [
            self.conv(
                f"{name}/path{number}_conv",
                self.apply(f"{name}/path{number}", shift, positive),
                (width + number - 1) // 2,
                stride=2,
                norm=None,
                initial_bias=None,
            )
            for number, shift in shifts.items()
        ]
        return self.norm(f"{name}/final_path_bn", self.concat(f"{name}/paths", *halves))

    def _relu(self, name: str, x: Node) -> Node:
        return self.apply(f"{name}/relu", tf.nn.relu, x)
