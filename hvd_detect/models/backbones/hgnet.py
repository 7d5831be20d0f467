"""HGNetv2, as D-FINE has it: each block joins the outputs of all its convolutions."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.convolution import Padding, padded
from hvd_detect.nn.layers import Conv, Layer, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope

_ByStage = tuple[int, int, int, int]


class HgnetSize(NamedTuple):
    stem: tuple[int, int]  # the channels within the stem, and at its end
    inner: _ByStage  # the channels within a block
    outputs: _ByStage  # the channels at a block's end
    blocks: _ByStage
    layers: int  # in each block
    has_affine: bool  # whether a learned scale and shift follow each activation


HGNETS = {
    "hgnet_v2_b0": HgnetSize(
        stem=(16, 16),
        inner=(16, 32, 64, 128),
        outputs=(64, 256, 512, 1024),
        blocks=(1, 1, 2, 1),
        layers=3,
        has_affine=True,
    ),
    "hgnet_v2_b2": HgnetSize(
        stem=(24, 32),
        inner=(32, 64, 128, 256),
        outputs=(96, 384, 768, 1536),
        blocks=(1, 1, 3, 1),
        layers=4,
        has_affine=True,
    ),
    "hgnet_v2_b4": HgnetSize(
        stem=(32, 48),
        inner=(48, 96, 192, 384),
        outputs=(128, 512, 1024, 2048),
        blocks=(1, 1, 3, 1),
        layers=6,
        has_affine=False,
    ),
    "hgnet_v2_b5": HgnetSize(
        stem=(32, 64),
        inner=(64, 128, 256, 512),
        outputs=(128, 512, 1024, 2048),
        blocks=(1, 2, 5, 2),
        layers=6,
        has_affine=False,
    ),
}
# From this level on, a block's layer is a pointwise convolution and then a 5x5 depthwise one.
FIRST_LIGHT_LEVEL = 4


class _ConvMaker(NamedTuple):
    """Makes the network's usual layer: a convolution, a norm, a ReLU and perhaps an affine."""

    norm: NormSpec
    has_affine: bool

    def __call__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        size: int = 1,
        stride: int = 1,
        padding: Padding = "symmetric",
        depthwise: bool = False,
    ) -> Layer:
        conv = Conv(
            scope,
            channels,
            size,
            stride,
            norm=self.norm,
            activation=tf.nn.relu,
            padding=padding,
            depthwise=depthwise,
        )
        if not self.has_affine:
            return conv
        affine = scope.child("affine")
        scale = affine.add("scale", (1,), 1.0)
        bias = affine.add("bias", (1,), 0.0)
        return lambda x: conv(x) * tf.cast(scale, x.dtype) + tf.cast(bias, x.dtype)


class Hgnet(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> None:
        super().__init__(scope, PixelNormalisation(deviation=255.0))
        size = HGNETS[config.backbone]
        frozen_stages = int(config.frozen_stages)
        conv = _ConvMaker(norm_spec(config, 1e-5), size.has_affine)
        self.channels = dict(enumerate(size.outputs, start=2))
        self._stem = _stem(scope.child("stem", trainable=frozen_stages < 1), size, conv)

        self._stages: dict[int, Layer] = {}
        _, channels = size.stem
        for level, depth in enumerate(size.blocks, start=2):
            stage = scope.child(f"stage{level - 1}", trainable=frozen_stages < level)
            layers: list[Layer] = []
            if level > 2:
                halving = stage.child("halving")
                layers.append(
                    Conv(halving, (channels, 1), size=3, stride=2, norm=conv.norm, depthwise=True)
                )
            for number in range(depth):
                layers.append(_Block(stage.child(f"block{number}"), size, level, channels, conv))
                channels = self.channels[level]
            self._stages[level] = sequential(*layers)

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        return self._stages[TOP_LEVEL](regions)

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        x = self._stem(x)
        maps = {}
        for level in range(2, last_level + 1):
            x = self._stages[level](x)
            maps[level] = x
        return maps


def _stem(scope: Scope, size: HgnetSize, conv: _ConvMaker) -> Layer:
    width, outputs = size.stem
    first = conv(scope.child("conv1"), (3, width), size=3, stride=2)
    branch = sequential(
        conv(scope.child("conv2a"), (width, width // 2), size=2, padding="same"),
        conv(scope.child("conv2b"), (width // 2, width), size=2, padding="same"),
    )

    def pool_beside_branch(x: tf.Tensor) -> tf.Tensor:
        pooled = tf.nn.max_pool2d(padded(x, [(0, 1), (0, 1)]), 2, 1, "VALID")
        return tf.concat([pooled, branch(x)], -1)

    return sequential(
        first,
        pool_beside_branch,
        conv(scope.child("conv3"), (2 * width, width), size=3, stride=2),
        conv(scope.child("conv4"), (width, outputs)),
    )


class _Block:
    """A chain of layers, whose input and outputs are concatenated and then merged."""

    def __init__(
        self, scope: Scope, size: HgnetSize, level: int, inputs: int, conv: _ConvMaker
    ) -> None:
        stage = level - 2
        inner = size.inner[stage]
        outputs = size.outputs[stage]
        self._is_residual = inputs == outputs
        self._layers: list[Layer] = []
        for number in range(size.layers):
            layer = scope.child(f"layer{number}")
            channels = (inputs if number == 0 else inner, inner)
            if level < FIRST_LIGHT_LEVEL:
                self._layers.append(conv(layer, channels, size=3))
            else:
                pointwise = Conv(layer.child("conv1"), channels, size=1, norm=conv.norm)
                spatial = conv(layer.child("conv2"), (inner, 1), size=5, depthwise=True)
                self._layers.append(sequential(pointwise, spatial))
        self._merge = sequential(
            conv(scope.child("merge0"), (inputs + size.layers * inner, outputs // 2)),
            conv(scope.child("merge1"), (outputs // 2, outputs)),
        )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        maps = [x]
        for layer in self._layers:
            maps.append(layer(maps[-1]))
        merged = self._merge(tf.concat(maps, -1))
        return x + merged if self._is_residual else merged
