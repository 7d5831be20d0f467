"""R-FCN's second stage (Dai et al., 2016): each part of a region reads maps of its own."""

from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.roi_align import pool_by_position
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone
from hvd_detect.models.rcnn.config import RfcnConfig
from hvd_detect.nn.layers import Conv
from hvd_detect.nn.scope import Scope, normal


class PositionSensitiveScorer:
    """R-FCN's `RegionScorer`. The backbone's last stage runs once, on the whole map."""

    def __init__(self, scope: Scope, backbone: Backbone, classes: int, config: ModelConfig) -> None:
        self._backbone = backbone
        self._config: RfcnConfig = config.rfcn
        width = self._config.width
        bins = self._config.bins**2
        self._narrow = Conv(
            scope.child("narrow"),
            (backbone.channels[TOP_LEVEL], width),
            size=1,
            activation=tf.nn.relu,
            initial=normal(0.01),
        )
        logits = bins * (classes + 1)
        deltas = bins * 4 * (classes if config.box_head.per_class else 1)
        self._logits = Conv(scope.child("classes"), (width, logits), size=1, initial=normal(0.01))
        self._deltas = Conv(scope.child("boxes"), (width, deltas), size=1, initial=normal(0.001))

    def __call__(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits and deltas, each [all regions, values], for boxes of [images, regions, 4]."""
        (level,) = maps
        features = maps[level]
        x = self._narrow(self._backbone.last_stage_map(features))
        # The last stage of some backbones halves its map.
        last_stride = round(features.shape[1] / x.shape[1])
        boxes_in_cells = boxes / 2**level / last_stride

        def pooled(scores: tf.Tensor) -> tf.Tensor:
            return pool_by_position(scores, boxes_in_cells, self._config.bins, self._config.points)

        return pooled(self._logits(x)), pooled(self._deltas(x))
