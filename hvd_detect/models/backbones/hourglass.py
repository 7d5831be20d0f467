"""Hourglass-104 (Law and Deng, 2018): two stacked hourglasses, which each end at stride 4."""

from itertools import pairwise

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import Backbone, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.layers import Conv, Layer, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

# The maps' widths in units of model.backbone_width, from the finest map to the coarsest.
_WIDTHS = 4, 4, 6, 6, 6, 8
_BLOCKS = 2
_INNERMOST_BLOCKS = 4
_PIXELS = PixelNormalisation(
    mean=(104.01362, 114.034225, 119.916595),
    deviation=(73.60277, 69.89082, 70.91508),
    blue_first=True,
)


class Hourglass(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> None:
        super().__init__(scope, _PIXELS)
        widths = [units * config.backbone_width for units in _WIDTHS]
        width = widths[0]
        norm = norm_spec(config, 1e-5)
        frozen_stages = int(config.frozen_stages)
        self.channels = {2: width}

        stem = scope.child("stem", trainable=frozen_stages < 1)
        self._stem = sequential(
            Conv(
                stem.child("conv"), (3, width // 2), 7, stride=2, norm=norm, activation=tf.nn.relu
            ),
            _Residual(stem.child("block"), (width // 2, width), stride=2, norm=norm),
        )
        # Each stage is half of the network, so the usual model.frozen_stages=2 freezes neither.
        first = scope.child("stage1", trainable=frozen_stages < 3)
        second = scope.child("stage2", trainable=frozen_stages < 4)
        self._first = _stack(first, widths, norm)
        self._second = _stack(second, widths, norm)
        self._from_stem = Conv(second.child("from_stem"), (width, width), size=1, norm=norm)
        self._from_first = Conv(second.child("from_first"), (width, width), size=1, norm=norm)
        self._between = _Residual(second.child("between"), (width, width), stride=1, norm=norm)

    def stacks(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Returns the map of each hourglass, since both are trained to give the answer.

        [images, height, width, 3] -> two of [images, height / 4, width / 4, channels]
        """
        return self._stacks(self._normalised(images))

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError("an hourglass is for CenterNet, which pools no regions")

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        return {2: self._stacks(x)[-1]}

    def _stacks(self, x: tf.Tensor) -> list[tf.Tensor]:
        x = self._stem(x)
        first = self._first(x)
        x = self._between(tf.nn.relu(self._from_stem(x) + self._from_first(first)))
        return [first, self._second(x)]


class _Residual:
    """A residual block of two 3x3 convolutions."""

    def __init__(
        self, scope: Scope, channels: tuple[int, int], stride: int, norm: NormSpec
    ) -> None:
        inputs, outputs = channels
        # A small last scale starts each block near the identity, so a deep network can train.
        last_norm = norm._replace(initial_scale=0.2)
        self._branch = sequential(
            Conv(scope.child("conv1"), channels, 3, stride, norm=norm, activation=tf.nn.relu),
            Conv(scope.child("conv2"), (outputs, outputs), 3, norm=last_norm),
        )
        self._quantiser = Quantiser(scope)
        self._shortcut = sequential()
        if stride > 1 or inputs != outputs:
            self._shortcut = Conv(scope.child("shortcut"), channels, 1, stride, norm=norm)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._quantiser(tf.nn.relu(self._branch(x) + self._shortcut(x)))


def _stack(scope: Scope, widths: list[int], norm: NormSpec) -> Layer:
    """Makes one of the two hourglasses, with the convolution that ends it."""
    width = widths[0]
    return sequential(
        _hourglass(scope, widths, norm),
        Conv(scope.child("output"), (width, width), 3, norm=norm, activation=tf.nn.relu),
    )


def _hourglass(scope: Scope, widths: list[int], norm: NormSpec) -> Layer:
    """Makes the sum of two paths: one keeps the map's size, and one halves and doubles it.

    While `widths` lists coarser maps, the second path holds a smaller hourglass.
    """

    def blocks(name: str, chain: list[int], first_stride: int = 1) -> Layer:
        """Makes a block from each width of the chain to the next."""
        layers = []
        for number, channels in enumerate(pairwise(chain)):
            stride = first_stride if number == 0 else 1
            layers.append(_Residual(scope.child(f"{name}{number}"), channels, stride, norm))
        return sequential(*layers)

    outer, inner = widths[:2]
    kept = blocks("kept", [outer] * (_BLOCKS + 1))
    down = blocks("down", [outer] + [inner] * _BLOCKS, first_stride=2)
    if len(widths) > 2:
        middle = _hourglass(scope.child("inner"), widths[1:], norm)
    else:
        middle = blocks("middle", [inner] * (_INNERMOST_BLOCKS + 1))
    up = blocks("up", [inner] * _BLOCKS + [outer])
    halved = sequential(down, middle, up)
    return lambda x: kept(x) + doubled(halved(x), x.shape)
