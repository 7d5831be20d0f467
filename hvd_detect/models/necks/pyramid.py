"""The feature pyramid network."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from hvd_detect.config.model_schema import PyramidConfig
from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.nn.layers import Conv, Layer
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope, by_fan_in

# From a scope, channels in and out, and a stride.
Smoother = Callable[[Scope, tuple[int, int], int], Layer]


def _plain(scope: Scope, channels: tuple[int, int], stride: int) -> Layer:
    return Conv(scope, channels, 3, stride, initial=by_fan_in(1))


class Pyramid:
    """A feature pyramid (Lin et al., 2017) on maps whose channels by level are `inputs`.

    Levels above the backbone's are strided convolutions if `learned_top`, else subsamples.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: Mapping[int, int],
        config: PyramidConfig,
        learned_top: bool = True,
        smooth: Smoother = _plain,
    ) -> None:
        width = config.channels
        levels = range(config.min_level, TOP_LEVEL + 1)
        self._lateral = {
            n: Conv(scope.child(f"lateral{n}"), (inputs[n], width), 1, initial=by_fan_in(1))
            for n in levels
        }
        self._sum = {n: Quantiser(scope.child(f"sum{n}")) for n in levels[:-1]}
        self._chained = config.chained
        self._output = {
            n: smooth(scope.child(f"output{n}"), (width, width), 1)
            for n in (levels if config.smooth_top and not config.chained else levels[:-1])
        }
        self._top = {
            n: smooth(scope.child(f"output{n}"), (width, width), 2) if learned_top else None
            for n in range(TOP_LEVEL + 1, config.max_level + 1)
        }

    def __call__(self, features: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        maps, merged = {}, None
        for level in reversed(self._lateral):
            lateral = self._lateral[level](features[level])
            if merged is not None:
                lateral = self._sum[level](lateral + doubled(merged, lateral.shape))
            maps[level] = self._output[level](lateral) if level in self._output else lateral
            merged = maps[level] if self._chained else lateral
        for level, conv in self._top.items():
            below = maps[level - 1]
            if conv is None:
                maps[level] = below[:, ::2, ::2]
            else:
                maps[level] = conv(below if level == TOP_LEVEL + 1 else tf.nn.relu(below))
        return dict(sorted(maps.items()))


def doubled(x: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Nearest-neighbour upsampling to `shape`, so that a canvas need not be a multiple of 32.

    A padded backbone halves an odd side upwards, and an unpadded one downwards.
    """
    x = tf.nn.depth_to_space(tf.concat([x] * 4, axis=-1), 2)[:, : shape[1], : shape[2]]
    if x.shape[1] < shape[1]:
        x = tf.concat([x, x[:, -1:]], 1)
    if x.shape[2] < shape[2]:
        x = tf.concat([x, x[:, :, -1:]], 2)
    return x
