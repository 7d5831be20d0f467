"""The region proposal network."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import AnchorConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.anchors import anchors_per_cell, grid_anchors
from hvd_detect.geometry.matching import match
from hvd_detect.geometry.nms import non_max_suppression
from hvd_detect.geometry.sampling import random_priority, subsample_labels
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.losses import binary_loss, box_loss, sum_where
from hvd_detect.models.rcnn.config import RpnConfig
from hvd_detect.nn.context import current_context
from hvd_detect.nn.layers import ACTIVATIONS, Conv, per_anchor
from hvd_detect.nn.scope import Scope, normal

_ANCHOR_DRAW = 1
_NO_SCORE = -1e9
_LEAST_AREA = 1e-3


class RpnOutput(NamedTuple):
    logits: tf.Tensor  # [images, anchors]
    deltas: tf.Tensor  # [images, anchors, 4]
    anchors: tf.Tensor  # [anchors, 4]
    per_level: list[int]  # how many anchors each level has
    is_used: tf.Tensor | None  # [anchors], where some are not


class Proposals(NamedTuple):
    boxes: tf.Tensor  # [images, proposals, 4]
    is_real: tf.Tensor  # [images, proposals]
    anchor: tf.Tensor  # [images, proposals]; unlike a place in the list, rounding cannot swap it


class Rpn:
    def __init__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        config: RpnConfig,
        anchors: AnchorConfig,
        clip_first: bool,
    ) -> None:
        self._config, self._anchors, self._clip_first = config, anchors, clip_first
        width, per_cell, small = channels[1], anchors_per_cell(self._anchors), normal(0.01)
        self._conv = Conv(scope.child("conv"), channels, initial=small, dilation=config.dilation)
        self._objectness = Conv(scope.child("objectness"), (width, per_cell), 1, initial=small)
        self._boxes = Conv(scope.child("boxes"), (width, per_cell * 4), 1, initial=small)

    def __call__(self, maps: Mapping[int, tf.Tensor], canvas: Sequence[int]) -> RpnOutput:
        logits, deltas, anchors = [], [], []
        for level, features in maps.items():
            x = ACTIVATIONS[self._config.activation](self._conv(features))
            logits.append(per_anchor(self._objectness(x), 1)[..., 0])
            deltas.append(per_anchor(self._boxes(x), 4))
            anchors.append(grid_anchors(x.shape[1:3], canvas, 2**level, self._anchors))
        per_level = [each.shape[1] for each in logits]
        whole, border, is_used = tf.concat(anchors, 0), self._config.border, None
        boxes = whole if border == "keep" else box_ops.clip(whole, tf.constant(list(canvas)))
        if border == "ignore" and current_context().is_training:
            is_used = tf.reduce_all(boxes == whole, 1)
        return RpnOutput(tf.concat(logits, 1), tf.concat(deltas, 1), boxes, per_level, is_used)

    def losses(self, output: RpnOutput, batch: Batch) -> dict[str, tf.Tensor]:
        config = self._config
        thresholds = config.background_iou, config.object_iou
        anchors, is_used = output.anchors, output.is_used
        # An empty box overlaps nothing, so it is no object's best anchor.
        anchors = anchors if is_used is None else tf.where(is_used[:, None], anchors, 0.0)
        ground_truth = batch.boxes, batch.is_object, batch.is_ignored
        matches = match(anchors[None], *ground_truth, thresholds, config.match_best)
        if is_used is not None:
            matches = matches._replace(is_negative=matches.is_negative & is_used)
        priority = random_priority(batch.seeds, tf.range(sum(output.per_level))[None], _ANCHOR_DRAW)
        chosen = subsample_labels(matches, priority, config.samples, config.object_share)
        logits, deltas, slots = (
            tf.gather(each, chosen.index, batch_dims=1)
            for each in (output.logits, output.deltas, matches.slot)
        )
        objectness = binary_loss(logits, tf.cast(chosen.is_positive, tf.float32))
        targets = tf.gather(batch.boxes, slots, batch_dims=1)
        references = tf.gather(output.anchors, chosen.index)
        boxes = box_loss(config.box_loss, deltas, references, targets, config.box_scales)
        objectness, boxes = config.objectness_weight * objectness, config.box_weight * boxes
        return {
            "rpn_objectness": sum_where(chosen.is_used, objectness) / config.samples,
            "rpn_box": sum_where(chosen.is_positive, boxes) / config.samples,
        }

    def propose(self, output: RpnOutput, sizes: tf.Tensor) -> Proposals:
        """The best anchors of each level, refined, thinned within their level, and merged."""
        config = self._config
        levels = len(output.per_level)
        count = min(config.candidates, max(output.per_level))
        logits = tf.stop_gradient(output.logits)
        logits = logits if output.is_used is None else tf.where(output.is_used, logits, _NO_SCORE)
        scores, anchor = _best_of_each_level(logits, output.per_level, count)
        deltas = tf.gather(tf.stop_gradient(output.deltas), anchor, batch_dims=1)
        unclipped = box_ops.decode(deltas, tf.gather(output.anchors, anchor), config.box_scales)
        boxes = box_ops.clip(unclipped, sizes)
        compared = boxes if self._clip_first else unclipped
        valid = (scores > _NO_SCORE) & (box_ops.area(compared) > _LEAST_AREA)
        scores = tf.where(box_ops.area(boxes) > _LEAST_AREA, scores, _NO_SCORE)

        # Each level of each image is a row of one batch.
        kept, is_real = non_max_suppression(
            tf.reshape(compared, [-1, count, 4]),
            tf.reshape(valid, [-1, count]),
            None,
            config.nms_iou,
            min(count, config.proposals),
        )
        kept = tf.reshape(kept, [-1, levels, kept.shape[1]]) + tf.range(levels)[:, None] * count
        kept = reshaped(kept, [-1])
        is_real = tf.reshape(is_real, [-1, kept.shape[1]])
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
