"""CenterNet's necks, which make one map at stride 4."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.models.centernet.config import CenterNetConfig
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.convolution import padded
from hvd_detect.nn.layers import Conv, Layer, SeparableConv, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope, by_fan_in

_LEVELS = 4, 3, 2


class TopDown:
    """A pyramid's way down, which narrows as it goes."""

    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: CenterNetConfig, norm: NormSpec
    ) -> None:
        widths, kind = config.neck_widths, SeparableConv if config.separable_neck else Conv
        self._lateral = {
            n: Conv(scope.child(f"lateral{n}"), (inputs[n], width), 1, initial=by_fan_in(1))
            for n, width in zip((TOP_LEVEL, *_LEVELS), (widths[0], *widths), strict=True)
        }
        self._output = {
            n: kind(scope.child(f"output{n}"), (a, b), norm=norm, activation=tf.nn.relu)
            for n, a, b in zip(_LEVELS, widths, (*widths[1:], widths[-1]), strict=True)
        }

    def __call__(self, maps: Mapping[int, tf.Tensor]) -> tf.Tensor:
        x = self._lateral[TOP_LEVEL](maps[TOP_LEVEL])
        for level, output in self._output.items():
            x = output(self._lateral[level](maps[level]) + doubled(x, maps[level].shape))
        return x


class Deconvolution:
    """Three transposed convolutions of the last map (Xiao et al., 2018)."""

    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: CenterNetConfig, norm: NormSpec
    ) -> None:
        widths, self._layers = (inputs[TOP_LEVEL], *config.neck_widths), dict[int, Layer]()
        for level, before, width in zip(_LEVELS, widths, widths[1:], strict=False):
            rest: dict[str, Any] = {"norm": norm, "activation": tf.nn.relu}
            self._layers[level] = sequential(
                Conv(scope.child(f"narrow{level}"), (before, width), **rest),
                _spread,
                Conv(scope.child(f"up{level}"), (width, width), padding="valid", **rest),
            )

    def __call__(self, maps: Mapping[int, tf.Tensor]) -> tf.Tensor:
        x = maps[TOP_LEVEL]
        for level, layer in self._layers.items():
            x = layer(x)[:, : maps[level].shape[1], : maps[level].shape[2]]
        return x


def _spread(x: tf.Tensor) -> tf.Tensor:
    """With zeros between its cells, a convolution of this map is a transposed one of the first."""
    spread = tf.nn.depth_to_space(tf.pad(x, [(0, 0)] * 3 + [(0, 3 * x.shape[-1])]), 2)
    return padded(spread, [(2, 0), (2, 0)])
