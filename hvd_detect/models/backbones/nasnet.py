"""NASNet-A (Zoph et al., 2018) as TF-slim builds it. Keras's has other pools and padding."""

from typing import NamedTuple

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
from hvd_detect.nn.layers import Layer
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope


class _Size(NamedTuple):
    stem_width: int
    width: int  # of the first stage's cells; each later stage doubles it
    cells: int  # in each stage
    # Whether the cell after a reduction reads past the reduction's input, to the cell before that.
    skips_reduction_input: bool


_SIZES = {
    "nasnet_mobile": _Size(stem_width=32, width=44, cells=4, skips_reduction_input=False),
    "nasnet_large": _Size(stem_width=96, width=168, cells=6, skips_reduction_input=True),
}
# A cell makes five sums, each of a left and a right side. A side is an operation, and the number
# of the state that it reads. State 0 is the last cell's output, state 1 is that of the cell before
# it, and the sums follow. An operation such as "5x5" is two separable convolutions of that size.
_NORMAL_CELL = (
    (("5x5", 0), ("3x3", 1)),
    (("5x5", 1), ("3x3", 1)),
    (("average", 0), ("identity", 1)),
    (("average", 1), ("average", 1)),
    (("3x3", 0), ("identity", 0)),
)
_REDUCTION_CELL = (
    (("5x5", 0), ("7x7", 1)),
    (("max", 0), ("7x7", 1)),
    (("average", 0), ("5x5", 1)),
    (("identity", 3), ("average", 2)),
    (("3x3", 2), ("max", 0)),
)
_WINDOWS = {"3x3": 3, "5x5": 5, "7x7": 7}
_INPUT_STATES = 2


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    size = _SIZES[config.backbone]
    net = _CellBuilder(norm_spec(config, 1e-3))
    stem = net.stem(size.stem_width)
    # Each cell reads the outputs of the last two: `x`, and the one `before` it.
    before = net.cell("cell_stem_0", stem, None, size.width // 4, stride=2)
    x = net.cell("cell_stem_1", before, stem, size.width // 2, stride=2)
    ends = {2: before.name}

    for stage in range(3):
        width = size.width * 2**stage
        if stage == 2 and use == "regions":
            # Regions are cut from one map, so that map has to hold both of a cell's inputs.
            both = net.concat("both", before, x)
            ends[4] = both.name
            before, x = net.split(both, like=x)
        if stage > 0:
            reduced = net.cell(f"reduction_cell_{stage - 1}", x, before, width, stride=2)
            if not size.skips_reduction_input:
                before = x
            x = reduced
        for number in range(stage * size.cells, (stage + 1) * size.cells):
            output = net.cell(f"cell_{number}", x, before, width, stride=1)
            before = x
            x = output
        ends[3 + stage] = x.name
    ends[5] = net.apply("last", tf.nn.relu, x).name
    return GraphBackbone(scope, Graph(net.nodes, ends, PLUS_MINUS_ONE), config, use)


class _CellBuilder(GraphBuilder):
    def __init__(self, norm: NormSpec) -> None:
        super().__init__(norm)
        self._strides: dict[str, int] = {}  # of each node that a cell may read, against the image

    def stem(self, width: int) -> Node:
        self._strides["conv0"] = 2
        return self.conv("conv0", INPUT, width, size=3, stride=2, padding="valid")

    def cell(self, name: str, x: Node, before: Node | None, width: int, stride: int) -> Node:
        """Adds a normal cell, or with a stride of 2 a reduction cell."""
        earlier = self._fit_earlier_cell(name, before, x, width) if before else x
        latest = self.conv(f"{name}/1x1", self._relu(f"{name}/1x1", x), width)
        states = [latest, earlier]
        is_normal = stride == 1
        for number, pair in enumerate(_NORMAL_CELL if is_normal else _REDUCTION_CELL):
            sides = []
            for side, (operation, state) in zip(("left", "right"), pair, strict=True):
                place = f"{name}/comb_iter_{number}/{side}"
                # The sums have been reduced already.
                side_stride = stride if state < _INPUT_STATES else 1
                sides.append(self._operation(place, operation, states[state], width, side_stride))
            states.append(self.apply(f"{name}/sum{number}", tf.add, *sides))
        self._strides[name] = self._strides[x.name] * stride
        first_output_state = 1 if is_normal else 3
        return self.concat(name, *states[first_output_state:])

    def split(self, both: Node, like: Node) -> tuple[Node, Node]:
        """Adds the two halves of a map's channels, each with the channels and stride of `like`."""
        half = like.channels
        inputs = (both.name,)
        first = self.add(Node("both/before", inputs, half, weightless(lambda x: x[..., :half])))
        second = self.add(Node("both/last", inputs, half, weightless(lambda x: x[..., half:])))
        self._strides[first.name] = self._strides[like.name]
        self._strides[second.name] = self._strides[like.name]
        return first, second

    def _operation(self, name: str, operation: str, x: Node, width: int, stride: int) -> Node:
        if operation == "identity":
            return x
        if operation in ("average", "max"):
            return self.pool(name, x, stride, average=operation == "average")
        for number, layer_stride in enumerate((stride, 1), start=1):
            layer = f"{name}/separable_{operation}_{number}"
            x = self._relu(layer, x)
            x = self.conv(layer, x, width, _WINDOWS[operation], layer_stride, separable=True)
        return x

    def _fit_earlier_cell(self, name: str, before: Node, x: Node, width: int) -> Node:
        """Brings the map `before` to the size of `x`, and to that width."""
        activated = self._relu(f"{name}/before", before)
        if self._strides[before.name] == self._strides[x.name]:
            return self.conv(f"{name}/prev_1x1", activated, width)
        # In this factorised reduction, each half of the channels sees another quarter of the cells.
        paths = [
            self._strided_path(f"{name}/path1", lambda y: y, activated, width // 2),
            self._strided_path(f"{name}/path2", _shifted, activated, (width + 1) // 2),
        ]
        return self.norm(f"{name}/final_path_bn", self.concat(f"{name}/paths", *paths))

    def _strided_path(self, name: str, shift: Layer, x: Node, width: int) -> Node:
        x = self.apply(name, shift, x)
        return self.conv(f"{name}_conv", x, width, stride=2, norm=None, initial_bias=None)

    def _relu(self, name: str, x: Node) -> Node:
        return self.apply(f"{name}/relu", tf.nn.relu, x)


def _shifted(x: tf.Tensor) -> tf.Tensor:
    """Moves a map, [images, rows, columns, channels], one cell up and one cell to the left."""
    return tf.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]])[:, 1:, 1:]
