"""ResNet-18 to 152, with the stride on the 3x3 convolution, as timm and torchvision have it."""

import tensorflow as tf

from hvd_detect.models.layers import Conv, pad_evenly
from hvd_detect.models.parameters import Scope

# Blocks per stage, and whether they are bottlenecks.
_DEPTHS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_DEVIATION = (58.395, 57.12, 57.375)


class ResNet:
    """Level n has stride 2^n. The stem is level 1."""

    def __init__(self, scope: Scope, name: str, width: int, norm: str, frozen_stages: int) -> None:
        depths, bottleneck = _DEPTHS[name]
        self._stem = Conv(scope.child("stem", frozen_stages < 1), (3, width), 7, 2, norm)
        self.channels = {1: width}
        self._stages: dict[int, list[_Block]] = {}
        for level, depth in enumerate(depths, 2):
            stage = scope.child(f"stage{level - 1}", frozen_stages < level)
            inner = width << (level - 2)
            blocks: list[_Block] = []
            for number in range(depth):
                inputs = blocks[-1].channels if blocks else self.channels[level - 1]
                stride = 2 if number == 0 and level > 2 else 1
                block = stage.child(f"block{number}")
                blocks.append(_Block(block, inputs, inner, stride, bottleneck, norm))
            self._stages[level], self.channels[level] = blocks, blocks[-1].channels

    def __call__(self, images: tf.Tensor, dtype: str, last_level: int = 5) -> dict[int, tf.Tensor]:
        """images: [images, height, width, 3], uint8 RGB. Returns the maps from level 2 up."""
        x = (tf.cast(images, tf.float32) - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        x = tf.nn.relu(self._stem(tf.cast(x, dtype)))
        x = tf.nn.max_pool2d(pad_evenly(x, 1), 3, 2, "VALID")
        features = {}
        for level in range(2, last_level + 1):
            for block in self._stages[level]:
                x = block(x)
            features[level] = x
        return features

    def last_stage(self, regions: tf.Tensor) -> tf.Tensor:
        """Level 5's blocks as a box head: regions are small already, so it takes no stride."""
        for block in self._stages[5]:
            regions = block(regions, strided=False)
        return regions


class _Block:
    def __init__(
        self, scope: Scope, inputs: int, inner: int, stride: int, bottleneck: bool, norm: str
    ) -> None:
        self.channels = 4 * inner if bottleneck else inner
        shapes = (
            [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, self.channels, 1, 1)]
            if bottleneck
            else [(inputs, inner, 3, stride), (inner, inner, 3, 1)]
        )
        # A quiet last layer keeps a deep network from scratch near the identity.
        scales = [1.0] * (len(shapes) - 1) + [0.2]
        self._convs = [
            Conv(scope.child(f"conv{n + 1}"), (a, b), size, step, norm, initial_scale=scales[n])
            for n, (a, b, size, step) in enumerate(shapes)
        ]
        self._shortcut = None
        if stride > 1 or inputs != self.channels:
            self._shortcut = Conv(scope.child("shortcut"), (inputs, self.channels), 1, stride, norm)

    def __call__(self, x: tf.Tensor, strided: bool = True) -> tf.Tensor:
        y = self._convs[0](x, strided)
        for conv in self._convs[1:]:
            y = conv(tf.nn.relu(y), strided)
        return tf.nn.relu(y + (self._shortcut(x, strided) if self._shortcut else x))
