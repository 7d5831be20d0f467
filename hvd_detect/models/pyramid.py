"""The feature pyramid network."""

from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.schema import PyramidConfig
from hvd_detect.models.layers import Conv
from hvd_detect.models.parameters import Scope, by_fan_in

_TOP = 5  # the backbone's last level


class Pyramid:
    """Levels above the backbone's are strided convolutions if `learned_top`, else subsamples."""

    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: PyramidConfig, learned_top: bool
    ) -> None:
        def conv(name: str, channels: int, size: int, stride: int = 1) -> Conv:
            widths = channels, config.channels
            return Conv(scope.child(name), widths, size, stride, initial=by_fan_in(1))

        levels = range(config.min_level, _TOP + 1)
        self._lateral = {n: conv(f"lateral{n}", inputs[n], 1) for n in levels}
        self._output = {n: conv(f"output{n}", config.channels, 3) for n in levels}
        self._top = {
            n: conv(f"output{n}", config.channels, 3, 2) if learned_top else None
            for n in range(_TOP + 1, config.max_level + 1)
        }

    def __call__(self, features: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        maps, merged = {}, None
        for level in reversed(self._lateral):
            lateral = self._lateral[level](features[level])
            merged = lateral if merged is None else lateral + _doubled(merged, lateral.shape)
            maps[level] = self._output[level](merged)
        for level, conv in self._top.items():
            below = maps[level - 1]
            if conv is None:
                maps[level] = below[:, ::2, ::2]
            else:
                maps[level] = conv(below if level == _TOP + 1 else tf.nn.relu(below))
        return dict(sorted(maps.items()))


def _doubled(x: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Nearest-neighbour upsampling. The cut lets a canvas be any size, not a multiple of 32."""
    return tf.nn.depth_to_space(tf.concat([x] * 4, axis=-1), 2)[:, : shape[1], : shape[2]]
