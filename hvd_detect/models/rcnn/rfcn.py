"""R-FCN's second stage (Dai et al., 2016): each part of a region reads maps of its own."""

from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.roi_align import pool_by_position
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone
from hvd_detect.nn.layers import Conv
from hvd_detect.nn.scope import Scope, normal


class PositionSensitiveScorer:
    """A `RegionScorer`. The last stage runs once, on the whole map."""

    def __init__(self, scope: Scope, backbone: Backbone, classes: int, config: ModelConfig) -> None:
        self._backbone, self._config = backbone, config.rfcn
        width, bins = config.rfcn.width, config.rfcn.bins**2
        channels = backbone.channels[TOP_LEVEL], width
        self._narrow = Conv(
            scope.child("narrow"), channels, 1, 1, None, tf.nn.relu, initial=normal(0.01)
        )
        deltas = 4 * (classes if config.box_head.per_class else 1)
        self._outputs = (
            Conv(scope.child("classes"), (width, bins * (classes + 1)), 1, initial=normal(0.01)),
            Conv(scope.child("boxes"), (width, bins * deltas), 1, initial=normal(0.001)),
        )

    def __call__(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        ((level, features),) = maps.items()
        x, config = self._narrow(self._backbone.last_stage_map(features)), self._config
        # The last stage of some backbones halves its map.
        cells = boxes / 2**level / round(features.shape[1] / x.shape[1])
        logits, deltas = (
            pool_by_position(output(x), cells, config.bins, config.points)
            for output in self._outputs
        )
        return logits, deltas
