"""The BiFPN of EfficientDet (Tan et al., 2020): a pyramid that is passed down and up repeatedly."""

from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.model_schema import PyramidConfig
from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.models.necks.pyramid import Pyramid, doubled
from hvd_detect.nn.layers import Conv, Layer, SeparableConv, sequential, silu
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope, by_fan_in

_EPSILON = 1e-4


class BiFpn:
    def __init__(
        self, scope: Scope, inputs: Mapping[int, int], config: PyramidConfig, norm: NormSpec
    ) -> None:
        self._levels, width = range(config.min_level, config.max_level + 1), config.channels

        def entry(place: Scope, level: int, is_first: bool = True) -> Layer:
            """Each node that reads one of the backbone's maps has its own way in."""
            if not is_first or level > TOP_LEVEL:
                return sequential()
            return Conv(
                place.child("entry"), (inputs[level], width), 1, 1, norm, initial=by_fan_in(1)
            )

        top = self._levels[-1]
        self._top = entry(scope.child("top"), TOP_LEVEL)
        self._passes = []
        for number in range(config.repeats):
            down, up = {}, {}
            for level in reversed(self._levels[:-1]):
                place = scope.child(f"pass{number}/down{level}")
                down[level] = entry(place, level, not number), _Node(place, 2, config, norm)
            for level in self._levels[1:]:
                place, count = scope.child(f"pass{number}/up{level}"), 2 if level == top else 3
                up[level] = entry(place, level, not number), _Node(place, count, config, norm)
            self._passes.append((down, up))

    def __call__(self, features: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        maps, above = dict(features), self._top(features[TOP_LEVEL])
        for level in range(TOP_LEVEL + 1, self._levels.stop):
            maps[level] = above = _halved(above)
        for down, up in self._passes:
            middle = {}
            for level, (entry, node) in down.items():
                middle[level] = above = node(entry(maps[level]), doubled(above, maps[level].shape))
            maps[self._levels[0]] = above
            for level, (entry, node) in up.items():
                own = [middle[level]] if level in middle else []
                maps[level] = above = node(entry(maps[level]), *own, _halved(above))
        return {level: maps[level] for level in self._levels}


class _Node:
    def __init__(self, scope: Scope, inputs: int, config: PyramidConfig, norm: NormSpec) -> None:
        self._weights = None
        if config.fusion == "weighted":
            self._weights = scope.child("fusion").add("weights", (inputs,), 1.0)
        self._conv = SeparableConv(scope, (config.channels,) * 2, norm=norm)
        self._quantiser = Quantiser(scope.child("fusion"))

    def __call__(self, *maps: tf.Tensor) -> tf.Tensor:
        if self._weights is not None:
            weights = tf.nn.relu(self._weights)
            shares = tf.unstack(
                tf.cast(weights / (tf.reduce_sum(weights) + _EPSILON), maps[0].dtype)
            )
            maps = tuple(x * share for x, share in zip(maps, shares, strict=True))
        return self._conv(self._quantiser(silu(sum(maps[1:], maps[0]))))


def _halved(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(x, 3, 2, "SAME")


def one_stage_pyramid(
    scope: Scope, inputs: Mapping[int, int], config: PyramidConfig
) -> Pyramid | BiFpn:
    """The neck that `model.pyramid.type` names, for a model without batch norms of its own."""
    if config.type == "bifpn":
        return BiFpn(scope, inputs, config, NormSpec("group"))
    return Pyramid(scope, inputs, config)
