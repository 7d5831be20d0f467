"""D-FINE's neck: attention on the coarsest map, and then fusion downwards and upwards again."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import TOP_LEVEL, norm_spec
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.attention import TransformerLayer, wavelengths
from hvd_detect.nn.layers import Conv, Layer, gelu, sequential, silu
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope


class HybridEncoder:
    """Gives `count` maps as wide as the decoder, the finest first."""

    def __init__(self, scope: Scope, inputs: Mapping[int, int], config: ModelConfig) -> None:
        dfine, width = config.dfine, config.pyramid.channels
        norm = norm_spec(config, 1e-5)._replace(kind=dfine.norm)
        self._levels = range(config.pyramid.min_level, TOP_LEVEL + 1)
        self.count, steps = len(self._levels), range(len(self._levels) - 1)

        def pointwise(name: str, channels: tuple[int, int] = (width, width)) -> Layer:
            return Conv(scope.child(name), channels, 1, 1, norm)

        def halving(name: str) -> Layer:
            spatial = Conv(scope.child(f"{name}/conv2"), (width, 1), 3, 2, norm, depthwise=True)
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
        self._outputs = [
            sequential() if width == dfine.width else pointwise(f"output{n}", (width, dfine.width))
            for n in range(self.count)
        ]

    def __call__(self, features: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        maps = [conv(features[n]) for conv, n in zip(self._inputs, self._levels, strict=True)]
        x, coarser = self._attend(maps.pop()), []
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
        _, rows, columns, width = x.shape
        y_angles, x_angles = np.indices((rows, columns)).reshape(2, -1, 1) / wavelengths(width // 4)
        code = np.hstack([np.sin(y_angles), np.cos(y_angles), np.sin(x_angles), np.cos(x_angles)])
        positions = tf.cast(code.astype(np.float32), x.dtype)
        tokens = self._transformer.attend(reshaped(x, [-1, width]), positions, None)
        return reshaped(self._transformer.feed_forward(tokens), x.shape[1:])


class _Fusion:
    """Merges two maps, by the GELAN block of Wang et al. (2024): [..., 2 * width] -> width."""

    def __init__(self, scope: Scope, width: int, inner: int, blocks: int, norm: NormSpec) -> None:
        self._mix = Conv(scope.child("conv1"), (2 * width, 2 * width), 1, 1, norm, silu)
        self._branches = [
            sequential(
                _CrossStage(scope.child(f"stage{n}"), (inputs, inner), blocks, norm),
                Conv(scope.child(f"conv{n + 1}"), (inner, inner), 3, 1, norm, silu),
            )
            for n, inputs in ((1, width), (2, inner))
        ]
        self._merge = Conv(scope.child("conv4"), (2 * (width + inner), width), 1, 1, norm, silu)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        mixed = self._mix(x)
        first = self._branches[0](mixed[..., mixed.shape[-1] // 2 :])
        return self._merge(tf.concat([mixed, first, self._branches[1](first)], -1))


class _CrossStage:
    """A short path beside a long one, whose blocks each sum a 3x3 and a 1x1 convolution."""

    def __init__(
        self, scope: Scope, channels: tuple[int, int], blocks: int, norm: NormSpec
    ) -> None:
        self._long, self._short = (
            Conv(scope.child(name), channels, 1, 1, norm, silu) for name in ("conv1", "conv2")
        )
        self._blocks = [
            [
                Conv(scope.child(f"block{n}/{name}"), (channels[1], channels[1]), size, 1, norm)
                for name, size in (("conv1", 3), ("conv2", 1))
            ]
            for n in range(blocks)
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = self._long(x)
        for wide, narrow in self._blocks:
            y = silu(wide(y) + narrow(y))
        return y + self._short(x)
