"""ResNet-18 to 152: as timm and torchvision have it, or as Caffe and TensorFlow's zoo do."""

import math

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.native import native_ops
from hvd_detect.models.backbones.backbone import (
    IMAGENET,
    TOP_LEVEL,
    Backbone,
    PixelNormalisation,
    cells_inside,
    norm_spec,
)
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.convolution import padded
from hvd_detect.nn.layers import ACTIVATIONS, Conv, Layer, sequential
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

# Blocks per stage, and whether they are bottlenecks.
_DEPTHS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
_PIXELS = {"torch": IMAGENET, "caffe": PixelNormalisation((123.68, 116.779, 103.939))}
_PIXELS["keras"] = PixelNormalisation((103.939, 116.779, 123.68), blue_first=True)
_AS_IT_IS = sequential()


class ResNet(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> None:
        super().__init__(scope, _PIXELS[config.resnet.layout])
        width, frozen_stages = config.backbone_width, int(config.frozen_stages)
        depths, bottleneck = _DEPTHS[config.backbone]
        stem, self._resnet = scope.child("stem", frozen_stages < 1), config.resnet
        norm = norm_spec(config, self._resnet.norm_epsilon)
        self._stem = Conv(stem, (3, width), 7, 2, norm, ACTIVATIONS[self._resnet.activation])
        self.channels = {}
        self._stages: dict[int, list[_Block]] = {}
        for level, depth in enumerate(depths, 2):
            stage = scope.child(f"stage{level - 1}", frozen_stages < level)
            inner = width << (level - 2)
            blocks: list[_Block] = []
            for number in range(depth):
                inputs = blocks[-1].channels if blocks else self.channels.get(level - 1, width)
                dilation = 2 if config.atrous and level == 4 else 1
                stride = 2 if number == 0 and level > 2 and dilation == 1 else 1
                block = stage.child(f"block{number}")
                blocks.append(_Block(block, config, inputs, inner, stride, bottleneck, dilation))
            self._stages[level], self.channels[level] = blocks, blocks[-1].channels

    def without_padding(self, images: tf.Tensor, sizes: tf.Tensor) -> dict[int, tf.Tensor]:
        def blank(x: tf.Tensor) -> tf.Tensor:
            # A side of one cell fits several levels, any of which keeps that cell.
            halvings = max(images.shape[n] / x.shape[n] for n in (1, 2))
            level = math.ceil(math.log2(halvings))
            return x * tf.cast(cells_inside(x, sizes, level), x.dtype)

        return self._maps(self._normalised(images), TOP_LEVEL, blank)

    def _maps(
        self, x: tf.Tensor, last_level: int, blank: Layer = _AS_IT_IS
    ) -> dict[int, tf.Tensor]:
        """`blank` comes before each layer that reads a cell's neighbours."""
        x = blank(self._stem(blank(x)))
        if self._resnet.layout == "caffe":
            x = tf.nn.max_pool2d(x, 3, 2, "SAME")
        elif native_ops():
            # After a ReLU this is the same, and spares a runtime a copy of the largest map.
            x = tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])
        else:
            x = tf.nn.max_pool2d(padded(x, [(1, 1), (1, 1)]), 3, 2, "VALID")
        features = {}
        for level in range(2, last_level + 1):
            for block in self._stages[level]:
                x = block(x, blank=blank)
            features[level] = x
        return features

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        for block in self._stages[TOP_LEVEL]:
            regions = block(regions, self._resnet.strided_head)
        return regions


class _Block:
    def __init__(
        self,
        scope: Scope,
        config: ModelConfig,
        inputs: int,
        inner: int,
        stride: int,
        bottleneck: bool,
        dilation: int,
    ) -> None:
        self.channels = 4 * inner if bottleneck else inner
        resnet = config.resnet
        first, second = (1, stride) if resnet.layout == "torch" else (stride, 1)
        shapes = (
            [(inputs, inner, 1, first), (inner, inner, 3, second), (inner, self.channels, 1, 1)]
            if bottleneck
            else [(inputs, inner, 3, stride), (inner, inner, 3, 1)]
        )
        norm = norm_spec(config, resnet.norm_epsilon)
        self._activation = ACTIVATIONS[resnet.activation]
        # A quiet last layer keeps a deep network from scratch near the identity.
        endings = [(norm, self._activation)] * (len(shapes) - 1) + [
            (norm._replace(initial_scale=0.2), None)
        ]
        self._convs = [
            Conv(
                scope.child(f"conv{n + 1}"),
                (a, b),
                size,
                step,
                *endings[n],
                dilation=dilation ** (size > 1),
            )
            for n, (a, b, size, step) in enumerate(shapes)
        ]
        self._sizes, self._shortcut = [size for _, _, size, _ in shapes], None
        if stride > 1 or inputs != self.channels:
            self._shortcut = Conv(scope.child("shortcut"), (inputs, self.channels), 1, stride, norm)
        self._quantiser = Quantiser(scope)

    def __call__(self, x: tf.Tensor, strided: bool = True, blank: Layer = _AS_IT_IS) -> tf.Tensor:
        y = x
        for conv, size in zip(self._convs, self._sizes, strict=True):
            y = conv(blank(y) if size > 1 else y, strided)
        y += self._shortcut(x, strided) if self._shortcut else x
        return self._quantiser(self._activation(y))
