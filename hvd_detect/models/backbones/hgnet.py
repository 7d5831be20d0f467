"""HGNetv2, as D-FINE has it: each block joins the outputs of all its convolutions."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.hgnet_sizes import HGNETS, HgnetSize
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.convolution import Padding, padded
from hvd_detect.nn.layers import Conv, Layer, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope

# From this level on, a convolution is a pointwise one and then a 5x5 depthwise one.
_FIRST_LIGHT_LEVEL = 4


class _Convs(NamedTuple):
    """Makes the network's activated convolutions."""

    norm: NormSpec
    has_affine: bool

    def __call__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        size: int = 1,
        stride: int = 1,
        padding: Padding = "symmetric",
    ) -> Layer:
        """With 1 as its second number of channels, it is depthwise."""
        options = self.norm, tf.nn.relu
        depthwise = channels[1] == 1
        conv = Conv(scope, channels, size, stride, *options, padding=padding, depthwise=depthwise)
        if not self.has_affine:
            return conv
        affine = scope.child("affine")
        scale, bias = affine.add("scale", (1,), 1.0), affine.add("bias", (1,), 0.0)
        return lambda x: conv(x) * tf.cast(scale, x.dtype) + tf.cast(bias, x.dtype)


class Hgnet(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> None:
        super().__init__(scope, PixelNormalisation(deviation=255.0))
        size, frozen_stages = HGNETS[config.backbone], int(config.frozen_stages)
        conv = _Convs(norm_spec(config, 1e-5), size.has_affine)
        self._stem = _stem(scope.child("stem", frozen_stages < 1), size, conv)
        self.channels, inputs = dict(enumerate(size.outputs, 2)), size.stem[1]
        self._halvings: dict[int, Conv] = {}
        self._stages: dict[int, Layer] = {}
        for level, outputs in self.channels.items():
            stage, blocks = scope.child(f"stage{level - 1}", frozen_stages < level), []
            if level > 2:
                halving = stage.child("halving")
                self._halvings[level] = Conv(halving, (inputs, 1), 3, 2, conv.norm, depthwise=True)
            for number in range(size.blocks[level - 2]):
                blocks.append(_Block(stage.child(f"block{number}"), size, level, inputs, conv))
                inputs = outputs
            self._stages[level] = sequential(*blocks)

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        features = {2: self._stages[2](self._stem(x))}
        for level in range(3, last_level + 1):
            features[level] = self._stages[level](self._halvings[level](features[level - 1]))
        return features

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        return self._stages[TOP_LEVEL](self._halvings[TOP_LEVEL](regions))


def _stem(scope: Scope, size: HgnetSize, conv: _Convs) -> Layer:
    width, outputs = size.stem
    first = conv(scope.child("conv1"), (3, width), 3, 2)
    branch = sequential(
        conv(scope.child("conv2a"), (width, width // 2), 2, padding="same"),
        conv(scope.child("conv2b"), (width // 2, width), 2, padding="same"),
    )

    def both_ways(x: tf.Tensor) -> tf.Tensor:
        pooled = tf.nn.max_pool2d(padded(x, [(0, 1), (0, 1)]), 2, 1, "VALID")
        return tf.concat([pooled, branch(x)], -1)

    third = conv(scope.child("conv3"), (2 * width, width), 3, 2)
    return sequential(first, both_ways, third, conv(scope.child("conv4"), (width, outputs)))


class _Block:
    def __init__(
        self, scope: Scope, size: HgnetSize, level: int, inputs: int, conv: _Convs
    ) -> None:
        inner, outputs = size.inner[level - 2], size.outputs[level - 2]
        self._is_residual, self._layers = inputs == outputs, list[Layer]()
        for number in range(size.layers):
            layer, channels = scope.child(f"layer{number}"), (inner if number else inputs, inner)
            if level < _FIRST_LIGHT_LEVEL:
                self._layers.append(conv(layer, channels, 3))
            else:
                pointwise = Conv(layer.child("conv1"), channels, 1, 1, conv.norm)
                spatial = conv(layer.child("conv2"), (inner, 1), 5)
                self._layers.append(sequential(pointwise, spatial))
        self._merge = sequential(
            conv(scope.child("merge0"), (inputs + size.layers * inner, outputs // 2)),
            conv(scope.child("merge1"), (outputs // 2, outputs)),
        )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        steps = [x]
        for layer in self._layers:
            steps.append(layer(steps[-1]))
        merged = self._merge(tf.concat(steps, -1))
        return x + merged if self._is_residual else merged
