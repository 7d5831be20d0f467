"""The region proposal network."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import AnchorConfig, RpnConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.anchors import anchors_per_cell, grid_anchors
from hvd_detect.geometry.matching import match
from hvd_detect.geometry.nms import non_max_suppression
from hvd_detect.geometry.sampling import random_priority, sample
from hvd_detect.models.layers import Conv, per_anchor
from hvd_detect.models.losses import binary_loss, box_loss, sum_where
from hvd_detect.models.parameters import Scope, normal

_CODER = (1.0, 1.0, 1.0, 1.0)
_ANCHOR_DRAW = 1
_NO_SCORE = -1e9


class RpnOutput(NamedTuple):
    logits: tf.Tensor  # [images, anchors]
    codes: tf.Tensor  # [images, anchors, 4]
    anchors: tf.Tensor  # [anchors, 4]
    per_level: list[int]  # how many anchors each level has


class Proposals(NamedTuple):
    boxes: tf.Tensor  # [images, proposals, 4]
    is_real: tf.Tensor  # [images, proposals]
    anchor: tf.Tensor  # [images, proposals]; unlike a place in the list, rounding cannot swap it


class Rpn:
    def __init__(
        self, scope: Scope, channels: tuple[int, int], config: RpnConfig, anchors: AnchorConfig
    ) -> None:
        self._config, self._anchors = config, anchors
        width, per_cell, small = channels[1], anchors_per_cell(anchors), normal(0.01)
        self._conv = Conv(scope.child("conv"), channels, initial=small)
        self._objectness = Conv(scope.child("objectness"), (width, per_cell), 1, initial=small)
        self._boxes = Conv(scope.child("boxes"), (width, per_cell * 4), 1, initial=small)

    def __call__(self, maps: Mapping[int, tf.Tensor]) -> RpnOutput:
        logits, codes, anchors = [], [], []
        for level, features in maps.items():
            x = tf.nn.relu(self._conv(features))
            logits.append(per_anchor(self._objectness(x), 1)[..., 0])
            codes.append(per_anchor(self._boxes(x), 4))
            anchors.append(grid_anchors(x.shape[1], x.shape[2], 2**level, self._anchors))
        per_level = [each.shape[1] for each in logits]
        return RpnOutput(
            tf.concat(logits, 1), tf.concat(codes, 1), tf.concat(anchors, 0), per_level
        )

    def losses(self, output: RpnOutput, batch: Batch) -> dict[str, tf.Tensor]:
        config = self._config
        thresholds = config.background_iou, config.object_iou
        matches = match(
            output.anchors[None], batch.boxes, batch.is_object, batch.is_ignored, thresholds, True
        )
        priority = random_priority(batch.seeds, tf.range(sum(output.per_level))[None], _ANCHOR_DRAW)
        chosen = sample(matches, priority, config.samples, config.object_share)
        logits, codes, slots = (
            tf.gather(each, chosen.index, batch_dims=1)
            for each in (output.logits, output.codes, matches.slot)
        )
        objectness = binary_loss(logits, tf.cast(chosen.is_object, tf.float32))
        targets = tf.gather(batch.boxes, slots, batch_dims=1)
        boxes = box_loss("l1", codes, tf.gather(output.anchors, chosen.index), targets, _CODER)
        return {
            "rpn_objectness": sum_where(chosen.is_used, objectness) / config.samples,
            "rpn_box": sum_where(chosen.is_object, boxes) / config.samples,
        }

    def propose(self, output: RpnOutput, sizes: tf.Tensor) -> Proposals:
        """The best anchors of each level, refined, thinned within their level, and merged."""
        config = self._config
        images, levels = output.logits.shape[0], len(output.per_level)
        count = min(config.candidates, max(output.per_level))
        scores, anchor = _best_of_each_level(
            tf.stop_gradient(output.logits), output.per_level, count
        )
        codes = tf.gather(tf.stop_gradient(output.codes), anchor, batch_dims=1)
        boxes = box_ops.clip(
            box_ops.decode(codes, tf.gather(output.anchors, anchor), _CODER), sizes
        )
        valid = (scores > _NO_SCORE) & (box_ops.area(boxes) > 1e-3)

        # Each level of each image is a row of one batch.
        kept, is_real = non_max_suppression(
            tf.reshape(boxes, [-1, count, 4]),
            tf.reshape(valid, [-1, count]),
            None,
            config.nms_iou,
            min(count, config.proposals),
        )
        kept = tf.reshape(kept, [images, levels, -1]) + tf.range(levels)[:, None] * count
        kept, is_real = tf.reshape(kept, [images, -1]), tf.reshape(is_real, [images, -1])
        scores = tf.where(is_real, tf.gather(scores, kept, batch_dims=1), _NO_SCORE)
        scores, order = tf.math.top_k(scores, min(config.proposals, kept.shape[1]))
        best = tf.gather(kept, order, batch_dims=1)
        boxes, anchor = (tf.gather(each, best, batch_dims=1) for each in (boxes, anchor))
        return Proposals(boxes, scores > _NO_SCORE, anchor)


def _best_of_each_level(
    logits: tf.Tensor, per_level: list[int], count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Scores and anchor numbers, [images, levels * count]. Small levels are padded."""
    scores, anchors, start = [], [], 0
    for size in per_level:
        best, index = tf.math.top_k(logits[:, start : start + size], min(count, size))
        padding = [[0, 0], [0, max(count - size, 0)]]
        scores.append(tf.pad(best, padding, constant_values=_NO_SCORE))
        anchors.append(tf.pad(index + start, padding))
        start += size
    return tf.concat(scores, 1), tf.concat(anchors, 1)
