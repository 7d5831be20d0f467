"""D-FINE's neck: attention on the coarsest map, and then fusion downwards and upwards again."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import TOP_LEVEL, norm_spec
from hvd_detect.models.detr.config import DFineConfig
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.attention import TransformerLayer, wavelengths
from hvd_detect.nn.layers import Conv, Layer, gelu, sequential, silu
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope


class HybridEncoder:
    """The hybrid encoder. It gives `count` maps that are as wide as the decoder."""

    def __init__(self, scope: Scope, inputs: Mapping[int, int], config: ModelConfig) -> None:
        dfine: DFineConfig = config.dfine
        width = config.pyramid.channels
        norm = norm_spec(config, 1e-5)._replace(kind=dfine.norm)
        self._levels = range(config.pyramid.min_level, TOP_LEVEL + 1)
        self.count = len(self._levels)
        steps = range(self.count - 1)

        def pointwise(name: str, channels: tuple[int, int] = (width, width)) -> Layer:
            return Conv(scope.child(name), channels, size=1, norm=norm)

        def halving(name: str) -> Layer:
            spatial = Conv(
                scope.child(f"{name}/conv2"), (width, 1), stride=2, norm=norm, depthwise=True
            )
            return sequential(pointwise(f"{name}/conv1"), spatial)

        def fusion(name: str) -> Layer:
            return _Fusion(scope.child(name), width, dfine.fusion_width, dfine.fusion_blocks, norm)

        self._inputs = [
            pointwise(f"input{n}", (inputs[level], width)) for n, level in enumerate(self._levels)
        ]
        widths = width, dfine.neck_mlp_width
        self._transformer = TransformerLayer(scope.child("transformer"), widths, dfine.heads, gelu)
        self._top_down = [(pointwise(f"lateral{n}"), fusion(f"top_down{n}")) for n in steps]
        self._bottom_up = [(halving(f"halving{n}"), fusion(f"bottom_up{n}")) for n in steps]
        self._outputs = [sequential()] * self.count
        if width != dfine.width:
            self._outputs = [
                pointwise(f"output{n}", (width, dfine.width)) for n in range(self.count)
            ]

    def __call__(self, features: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        """The maps, the finest first, each [images, rows, columns, width]."""
        maps = [conv(features[n]) for conv, n in zip(self._inputs, self._levels, strict=True)]
        x = self._attend(maps.pop())
        coarser = []
        for lateral, fusion in self._top_down:
            coarser.append(lateral(x))
            below = maps.pop()
            x = fusion(tf.concat([doubled(coarser[-1], below.shape), below], -1))
        maps = [x]
        for halving, fusion in self._bottom_up:
            above = coarser.pop()
            # An unpadded backbone halves an odd side downwards.
            halved = halving(maps[-1])[:, : above.shape[1], : above.shape[2]]
            maps.append(fusion(tf.concat([halved, above], -1)))
        return [conv(each) for conv, each in zip(self._outputs, maps, strict=True)]

    def _attend(self, x: tf.Tensor) -> tf.Tensor:
        """One transformer layer over a map's cells, with a sine code of their positions."""
        _, rows, columns, width = x.shape
        y_angles, x_angles = np.indices((rows, columns)).reshape(2, -1, 1) / wavelengths(width // 4)
        code = np.hstack([np.sin(y_angles), np.cos(y_angles), np.sin(x_angles), np.cos(x_angles)])
        positions = tf.cast(code.astype(np.float32), x.dtype)
        tokens = self._transformer.attend(reshaped(x, [-1, width]), positions, None)
        return reshaped(self._transformer.feed_forward(tokens), x.shape[1:])


class _Fusion:
    """Merges two maps, by the GELAN block of Wang et al. (2024): [..., 2 * width] -> width."""

    def __init__(self, scope: Scope, width: int, inner: int, blocks: int, norm: NormSpec) -> None:
        conv = partial(Conv, norm=norm, activation=silu)

        def branch(number: int, inputs: int) -> Layer:
            return sequential(
                _CrossStage(scope.child(f"stage{number}"), (inputs, inner), blocks, norm),
                conv(scope.child(f"conv{number + 1}"), (inner, inner), size=3),
            )

        self._mix = conv(scope.child("conv1"), (2 * width, 2 * width), size=1)
        self._first_branch = branch(1, width)
        self._second_branch = branch(2, inner)
        self._merge = conv(scope.child("conv4"), (2 * (width + inner), width), size=1)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        mixed = self._mix(x)
        half = mixed.shape[-1] // 2
        first = self._first_branch(mixed[..., half:])
        second = self._second_branch(first)
        return self._merge(tf.concat([mixed, first, second], -1))


class _CrossStage:
    """A short path beside a long one, whose blocks each sum a 3x3 and a 1x1 convolution."""

    def __init__(
        self, scope: Scope, channels: tuple[int, int], blocks: int, norm: NormSpec
    ) -> None:
        _, width = channels
        self._long = Conv(scope.child("conv1"), channels, size=1, norm=norm, activation=silu)
        self._short = Conv(scope.child("conv2"), channels, size=1, norm=norm, activation=silu)
        self._blocks = []
        for number in range(blocks):
            spatial = Conv(scope.child(f"block{number}/conv1"), (width, width), size=3, norm=norm)
            pointwise = Conv(scope.child(f"block{number}/conv2"), (width, width), size=1, norm=norm)
            self._blocks.append((spatial, pointwise))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = self._long(x)
        for spatial, pointwise in self._blocks:
            y = silu(spatial(y) + pointwise(y))
        return y + self._short(x)
