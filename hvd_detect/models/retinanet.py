"""RetinaNet (Lin et al., 2017)."""

import math
from collections.abc import Mapping

import tensorflow as tf

from hvd_detect.config.schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.anchors import anchors_per_cell, grid_anchors
from hvd_detect.geometry.matching import match
from hvd_detect.models.detections import Detections, select_detections
from hvd_detect.models.detector import Detector, Losses
from hvd_detect.models.layers import Conv, Tower, per_anchor
from hvd_detect.models.losses import box_loss, count, focal_loss, sum_where
from hvd_detect.models.parameters import Scope, normal
from hvd_detect.models.pyramid import Pyramid

_CODER = (1.0, 1.0, 1.0, 1.0)
_FIRST_SCORE = 0.01
# The moving mean of matches per image: what the first step assumes, and its later momentum.
_FIRST_MATCHES = 100.0
_MOMENTUM = 0.9


class RetinaNet(Detector):
    class_layers = ("head/classes/",)

    def __init__(self, scope: Scope, config: ModelConfig, classes: int, precision: str) -> None:
        super().__init__(scope, config, precision)
        self._config, self._classes = config.retinanet, classes
        self._anchors, self._detections = config.anchors, config.detections
        self._pyramid = Pyramid(
            scope.child("pyramid"), self.backbone.channels, config.pyramid, learned_top=True
        )
        head, width = scope.child("head"), config.pyramid.channels
        depth, normed = self._config.convolutions, self._config.group_norm
        # Without small kernels, pretrained features would drown the first score's bias.
        self._class_tower, self._box_tower = (
            Tower(head.child(name), (width, width), depth, normed, small=True)
            for name in ("class_tower", "box_tower")
        )
        per_cell = anchors_per_cell(config.anchors)
        self._class_output = Conv(
            head.child("classes"),
            (width, per_cell * classes),
            initial=normal(0.01),
            initial_bias=-math.log(1 / _FIRST_SCORE - 1),
        )
        self._box_output = Conv(head.child("boxes"), (width, per_cell * 4), initial=normal(0.003))
        self._mean_matches = head.add("mean_matches", (), _FIRST_MATCHES, fixed=True)

    def losses(self, batch: Batch) -> Losses:
        config = self._config
        logits, codes, anchors = self._forward(batch.images)
        thresholds = config.background_iou, config.object_iou
        matches = match(
            anchors, batch.boxes, batch.is_object, batch.is_ignored, thresholds, rescue=True
        )
        boxes = tf.gather(batch.boxes, matches.slot, batch_dims=1)
        labels = tf.gather(batch.labels, matches.slot, batch_dims=1)
        targets = tf.one_hot(tf.where(matches.is_object, labels, -1), self._classes)
        if config.score_by_iou:
            predicted = box_ops.decode(tf.stop_gradient(codes), anchors, _CODER)
            quality = box_ops.iou(predicted, boxes)[..., None]
            class_losses = focal_loss(logits, targets * quality, config.focal_gamma)
        else:
            balance = targets * config.focal_alpha + (1 - targets) * (1 - config.focal_alpha)
            class_losses = balance * focal_loss(logits, targets, config.focal_gamma)
        counted = matches.is_object | matches.is_background
        box_losses = config.box_weight * box_loss(config.box_loss, codes, anchors, boxes, _CODER)
        normaliser = tf.maximum(self._mean_matches, 1.0)
        terms = {
            "class": sum_where(counted, tf.reduce_sum(class_losses, -1)) / normaliser,
            "box": sum_where(matches.is_object, box_losses) / normaliser,
        }
        return Losses(terms, {"matches": count(matches.is_object)})

    def observe(self, statistics: Mapping[str, tf.Tensor]) -> None:
        change = statistics["matches"] - self._mean_matches
        self._mean_matches.assign_add((1 - _MOMENTUM) * change)

    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        logits, codes, anchors = self._forward(images)
        boxes = box_ops.decode(codes, anchors, _CODER)[:, :, None]
        return select_detections(boxes, tf.sigmoid(logits), sizes, self._detections)

    def _forward(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Logits [images, anchors, classes], codes [images, anchors, 4] and [1, anchors, 4]."""
        logits, codes, anchors = [], [], []
        for level, x in self._pyramid(self.backbone(images, self.precision)).items():
            logits.append(per_anchor(self._class_output(self._class_tower(x)), self._classes))
            codes.append(per_anchor(self._box_output(self._box_tower(x)), 4))
            anchors.append(grid_anchors(x.shape[1], x.shape[2], 2**level, self._anchors))
        return tf.concat(logits, 1), tf.concat(codes, 1), tf.concat(anchors, 0)[None]
