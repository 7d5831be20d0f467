"""CenterNet's necks, which make one map at stride 4."""

from collections.abc import Mapping
from functools import partial

import tensorflow as tf

from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.models.centernet.config import CenterNetConfig
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.convolution import padded
from hvd_detect.nn.layers import Conv, Layer, SeparableConv, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.scope import Scope, by_fan_in

# The levels that a neck makes, in their order.
_LEVELS = 4, 3, 2


class TopDown:
    """A pyramid's way down, which narrows as it goes."""

    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: CenterNetConfig, norm: NormSpec
    ) -> None:
        widths = dict(zip(_LEVELS, config.neck_widths, strict=True))
        # The top map is added to that of level 4, so it is as wide.
        widths = {TOP_LEVEL: widths[4]} | widths
        self._lateral = {}
        for level, width in widths.items():
            lateral_scope = scope.child(f"lateral{level}")
            channels = inputs[level], width
            self._lateral[level] = Conv(lateral_scope, channels, size=1, initial=by_fan_in(1))
        conv = SeparableConv if config.separable_neck else Conv
        self._output = {}
        for level in _LEVELS:
            # Each output is added to the next finer level, if there is one.
            channels = widths[level], widths.get(level - 1, widths[level])
            output_scope = scope.child(f"output{level}")
            self._output[level] = conv(output_scope, channels, norm=norm, activation=tf.nn.relu)

    def __call__(self, maps: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """The map at stride 4: [images, rows, columns, channels]."""
        x = self._lateral[TOP_LEVEL](maps[TOP_LEVEL])
        for level, output in self._output.items():
            x = output(self._lateral[level](maps[level]) + doubled(x, maps[level].shape))
        return x


class Deconvolution:
    """Three transposed convolutions of the last map (Xiao et al., 2018)."""

    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: CenterNetConfig, norm: NormSpec
    ) -> None:
        conv = partial(Conv, norm=norm, activation=tf.nn.relu)
        channels = inputs[TOP_LEVEL]
        self._layers: dict[int, Layer] = {}
        for level, width in zip(_LEVELS, config.neck_widths, strict=True):
            self._layers[level] = sequential(
                conv(scope.child(f"narrow{level}"), (channels, width)),
                _spread,
                conv(scope.child(f"up{level}"), (width, width), padding="valid"),
            )
            channels = width

    def __call__(self, maps: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """The map at stride 4: [images, rows, columns, channels]."""
        x = maps[TOP_LEVEL]
        for level, layer in self._layers.items():
            _, rows, columns, _ = maps[level].shape
            x = layer(x)[:, :rows, :columns]
        return x


def _spread(x: tf.Tensor) -> tf.Tensor:
    """Puts zeros between a map's cells, so that the next convolution is a transposed one."""
    with_zeros = tf.pad(x, [(0, 0), (0, 0), (0, 0), (0, 3 * x.shape[-1])])
    spread = tf.nn.depth_to_space(with_zeros, 2)
    return padded(spread, [(2, 0), (2, 0)])
