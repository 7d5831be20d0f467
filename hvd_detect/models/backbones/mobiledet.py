"""MobileDet (Xiong et al., 2021) and MobileNet EdgeTPU: each found by a search, for one chip."""

import re
from collections import Counter
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, norm_spec
from hvd_detect.models.backbones.graph import INPUT, Graph, GraphBackbone, Node
from hvd_detect.models.backbones.mobile_blocks import MobileBlocks, make_divisible
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.layers import Layer, hard_silu
from hvd_detect.nn.scope import Scope


class _Network(NamedTuple):
    """A network that a search has found.

    Each string of `levels` lists the blocks of one level, from level 1 on, as words:

      72    the width of the blocks that follow; the first of them has no shortcut
      i8    an inverted bottleneck that expands 8 times
      f4    a fused bottleneck that expands 4 times
      t13   a Tucker block, whose inner widths are 1/4 of its input's and 3/4 of its output's
      i8k5  such a block with a 5x5 window, in place of 3x3
    """

    stem_width: int
    levels: tuple[str, ...]
    activation: Layer = tf.nn.relu6
    has_squeeze_excitation: bool = False
    # MobileNet EdgeTPU rounds widths, names blocks and is tapped as the other MobileNets are.
    is_mobilenet: bool = False


_NETWORKS = {
    "mobiledet_cpu": _Network(
        stem_width=16,
        levels=(
            "8 i1",
            "16 i4",
            "32 i8 i4 i4 i4",
            "72 i8k5 i8 i4k5 i4 72 i8 i8 i8 i8",
            "104 i8k5 i4k5 i4k5 i4 144 i8",
        ),
        activation=hard_silu,
        has_squeeze_excitation=True,
    ),
    "mobiledet_dsp": _Network(
        stem_width=32,
        levels=(
            "24 i1",
            "32 f4 f4 i4 t13",
            "64 f8 i4 f4 f4",
            "120 f8 i4 i8 i8 144 f8 i8 i8 i8",
            "160 i4 i4 f4 t33 240 i8",
        ),
    ),
    "mobiledet_edgetpu": _Network(
        stem_width=32,
        levels=(
            "16 t13",
            "16 f8 f4 f8 f4",
            "40 f8k5 f4 f4 f4",
            "72 i8 i8 f4 f4 96 i8k5 i8k5 i8 i8",
            "120 i8k5 i8 i4k5 i8 384 i8k5",
        ),
    ),
    "mobiledet_gpu": _Network(
        stem_width=32,
        levels=(
            "16 t11",
            "32 f8 t11 t11 t11",
            "64 f8 f8 f8 f4",
            "128 f8 f4 f4 f4 128 f8 f8 f8 f8",
            "128 f4 f4 f4 f4 384 i8",
        ),
    ),
    "mobilenet_edgetpu": _Network(
        stem_width=32,
        levels=(
            "16 f1",
            "32 f8 f4 f4 f4",
            "48 f8 f4 f4 f4",
            "96 i8 i4 i4 i4 96 i8 i4 i4 i4",
            "160 i8k5 i4k5 i4k5 i4k5 192 i8",
        ),
        activation=tf.nn.relu,
        is_mobilenet=True,
    ),
}
_KINDS = {"i": "inverted", "f": "fused", "t": "tucker"}


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    network = _NETWORKS[config.backbone]
    net = _MobileDetBuilder(network, config)
    x = net.conv("conv", INPUT, net.scaled(network.stem_width), 3, 2, network.activation)
    ends = {}
    for level, words in enumerate(network.levels, start=1):
        x = net.level(x, words, stride=1 if level == 1 else 2)
        if level > 1:
            ends[level] = x.name

    level_4_tap = None
    if network.is_mobilenet and use == "wide_maps":
        level_4_tap = f"{ends[4]}/expand"
    return GraphBackbone(scope, Graph(net.nodes, ends, PLUS_MINUS_ONE, level_4_tap), config, use)


class _MobileDetBuilder(MobileBlocks):
    def __init__(self, network: _Network, config: ModelConfig) -> None:
        epsilon = 1e-3 if network.is_mobilenet else 1e-2
        super().__init__(norm_spec(config, epsilon), network.activation)
        self._network = network
        self._multiplier = config.depth_multiplier
        self._blocks_so_far = Counter[str]()  # of each kind

    def scaled(self, width: int) -> int:
        """Returns a width under `model.depth_multiplier`."""
        if self._network.is_mobilenet:
            return make_divisible(width * self._multiplier)
        return _nearest_multiple_of_8(width * self._multiplier)

    def level(self, x: Node, words: str, stride: int) -> Node:
        """Adds the blocks that `words` lists. The first of them has the stride."""
        width = 0
        has_shortcut = False
        for word in words.split():
            if word.isdecimal():
                width = self.scaled(int(word))
                has_shortcut = False
                continue
            name = self._next_name(word)
            branch = self._block(name, x, word, width, stride)
            x = self.residual(name, x, branch) if has_shortcut else branch
            stride = 1
            has_shortcut = True
        return x

    def _next_name(self, word: str) -> str:
        """Returns a block's kind and its number among those of that kind, as TF-slim counts."""
        if self._network.is_mobilenet:
            kind = "block"
        elif word == "i1":
            kind = "plain"
        else:
            kind = _KINDS[word[0]]
        number = self._blocks_so_far[kind]
        self._blocks_so_far[kind] += 1
        return f"{kind}{number}"

    def _block(self, name: str, x: Node, word: str, width: int, stride: int) -> Node:
        letter, digits, window = re.findall(r"(\w)(\d+)(?:k(\d))?", word)[0]
        size = int(window or 3)
        if letter == "t":
            input_quarters, output_quarters = map(int, digits)
            reduced = _nearest_multiple_of_8(x.channels * input_quarters / 4)
            inner = _nearest_multiple_of_8(width * output_quarters / 4)
            x = self.conv(f"{name}/reduce", x, reduced, activation=self.activation)
            x = self.conv(f"{name}/conv", x, inner, size, stride, self.activation)
            return self.conv(f"{name}/project", x, width)

        expansion = int(digits)
        squeezed = 0
        if self._network.has_squeeze_excitation:
            squeezed = _nearest_multiple_of_8(x.channels * expansion / 4)
        return self.inverted_bottleneck(
            name,
            x,
            width=width,
            size=size,
            stride=stride,
            expansion=expansion,
            squeezed=squeezed,
            fused=letter == "f",
        )


def _nearest_multiple_of_8(channels: float) -> int:
    return max(8, int(channels / 8 + 0.5) * 8)
