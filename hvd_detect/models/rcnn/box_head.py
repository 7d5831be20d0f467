"""The second stage: classifies proposals and refines their boxes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.data.batch import Batch
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.matching import Matches, match
from hvd_detect.geometry.roi_align import pool_regions
from hvd_detect.geometry.sampling import (
    class_sizes,
    favour_rare,
    random_fraction,
    random_priority,
    subsample_labels,
)
from hvd_detect.models.losses import binary_loss, box_loss, count, custom_loss, sum_where
from hvd_detect.models.rcnn.config import BoxHeadConfig
from hvd_detect.models.rcnn.rpn import Proposals
from hvd_detect.nn.layers import Dense, Layer
from hvd_detect.nn.scope import Scope, by_fan_in, normal

_CODER = (10.0, 5.0)
_REGION_DRAW = 2
_JITTER_DRAWS = (3, 4, 5, 6)


class Regions(NamedTuple):
    """The proposals that a step trains on, positives first. Each is [images, regions, ...]."""

    boxes: tf.Tensor
    slots: tf.Tensor
    labels: tf.Tensor
    is_positive: tf.Tensor
    is_used: tf.Tensor


def dense_body(scope: Scope, channels: int, config: BoxHeadConfig) -> Layer:
    inputs = channels * config.pool_size**2
    first = Dense(scope.child("dense1"), (inputs, config.width), by_fan_in(1))
    second = Dense(scope.child("dense2"), (config.width, config.width), by_fan_in(1))
    return lambda pooled: tf.nn.relu(second(tf.nn.relu(first(tf.reshape(pooled, [-1, inputs])))))


# From maps by level and boxes, [images, regions, 4], to logits and deltas: [all regions, values].
RegionScorer = Callable[[Mapping[int, tf.Tensor], tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def pooling_scorer(
    scope: Scope, body: Layer, width: int, classes: int, config: BoxHeadConfig
) -> RegionScorer:
    """Its `body` turns pooled regions into vectors of `width`."""
    logits = Dense(scope.child("classes"), (width, classes + 1), normal(0.01))
    outputs = 4 * (classes if config.per_class else 1)
    deltas = Dense(scope.child("boxes"), (width, outputs), normal(0.001))

    def score(maps: Mapping[int, tf.Tensor], boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = body(pooled_regions(maps, boxes, config))
        return logits(x), deltas(x)

    return score


def pooled_regions(
    maps: Mapping[int, tf.Tensor], boxes: tf.Tensor, config: BoxHeadConfig
) -> tf.Tensor:
    """[all regions, side, side, channels]"""
    pooled = pool_regions(maps, boxes, config.pool_size, config.stride_16_size, config.pooling)
    return tf.reshape(pooled, [-1, *pooled.shape[2:]])


class BoxHead:
    """The second stage. The background is its last class."""

    def __init__(self, scorer: RegionScorer, classes: int, config: BoxHeadConfig) -> None:
        self._scorer, self._classes, self._config = scorer, classes, config

    def sample_regions(self, proposals: Proposals, batch: Batch) -> Regions:
        """The regions to train on. The ground truth is among the candidates, so that the head
        learns before the RPN has.
        """
        config = self._config
        slot_ids = tf.broadcast_to(-1 - tf.range(batch.labels.shape[1]), batch.labels.shape)
        boxes = tf.concat([proposals.boxes, _jittered(batch, slot_ids, config.jitter)], 1)
        is_real = tf.concat([proposals.is_real, batch.is_object], 1)
        ids = tf.concat([proposals.anchor, slot_ids], 1)
        thresholds = config.object_iou, config.object_iou
        found = match(boxes, batch.boxes, batch.is_object, batch.is_ignored, thresholds, "off")
        found = Matches(found.slot, found.is_positive & is_real, found.is_negative & is_real)
        priority = random_priority(batch.seeds, ids, _REGION_DRAW)
        labels = tf.gather(batch.labels, found.slot, batch_dims=1)
        if config.balance_classes:
            peers = class_sizes(labels, found.is_positive, self._classes)
            priority = tf.where(found.is_positive, favour_rare(priority, peers), priority)
        chosen = subsample_labels(found, priority, config.samples, config.object_share)
        boxes, slots, labels = (
            tf.gather(x, chosen.index, batch_dims=1) for x in (boxes, found.slot, labels)
        )
        return Regions(boxes, slots, labels, chosen.is_positive, chosen.is_used)

    def losses(
        self, maps: Mapping[int, tf.Tensor], regions: Regions, batch: Batch
    ) -> dict[str, tf.Tensor]:
        config = self._config
        logits, deltas = self._forward(maps, regions.boxes)
        labels = tf.where(regions.is_positive, regions.labels, self._classes)
        chosen = tf.one_hot(labels, self._classes + 1)
        deltas = tf.reduce_sum(deltas * chosen[..., :-1, None], 2)
        targets = tf.gather(batch.boxes, regions.slots, batch_dims=1)
        if config.score_by_iou:
            refined = box_ops.decode(tf.stop_gradient(deltas), regions.boxes, _CODER)
            quality = box_ops.iou(refined, targets)[..., None]
            chosen = quality * chosen + (1 - quality) * tf.one_hot(self._classes, self._classes + 1)
        if config.class_loss == "softmax":
            class_losses = -tf.reduce_sum(chosen * tf.nn.log_softmax(logits), -1)
        elif config.class_loss == "sigmoid":
            class_losses = tf.reduce_sum(binary_loss(logits, chosen), -1)
        else:
            class_losses = custom_loss(config.class_loss, "class_loss", logits, chosen)
        box_losses = box_loss(config.box_loss, deltas, regions.boxes, targets, _CODER)
        used = tf.maximum(count(regions.is_used), 1)
        return {
            "class": config.class_weight * sum_where(regions.is_used, class_losses) / used,
            "box": config.box_weight * sum_where(regions.is_positive, box_losses) / used,
        }

    def predict(
        self, maps: Mapping[int, tf.Tensor], proposals: Proposals
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Boxes [images, proposals, classes or 1, 4], and scores [images, proposals, classes]."""
        logits, deltas = self._forward(maps, proposals.boxes)
        scores = (tf.nn.softmax if self._config.class_loss == "softmax" else tf.sigmoid)(logits)
        scores = tf.where(proposals.is_real[..., None], scores[..., :-1], 0.0)
        return box_ops.decode(deltas, proposals.boxes[:, :, None], _CODER), scores

    def _forward(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits, deltas = self._scorer(maps, boxes)
        logits = tf.reshape(logits, [-1, boxes.shape[1], self._classes + 1])
        deltas = tf.reshape(deltas, [-1, boxes.shape[1], deltas.shape[1] // 4, 4])
        return tf.cast(logits, tf.float32), tf.cast(deltas, tf.float32)


def regions_of_ground_truth(batch: Batch, classes: int, samples: int, jitter: float) -> Regions:
    """Up to `samples` objects of each image, its rare classes first: a stand-in for proposals."""
    slot_ids = tf.broadcast_to(-1 - tf.range(batch.labels.shape[1]), batch.labels.shape)
    peers = class_sizes(batch.labels, batch.is_object, classes)
    priority = favour_rare(random_priority(batch.seeds, slot_ids, _REGION_DRAW), peers)
    count = min(samples, slot_ids.shape[1])
    slots = tf.math.top_k(tf.where(batch.is_object, priority, -1), count).indices
    boxes, labels, is_object = (
        tf.gather(each, slots, batch_dims=1)
        for each in (_jittered(batch, slot_ids, jitter), batch.labels, batch.is_object)
    )
    return Regions(boxes, slots, labels, is_object, is_object)


def _jittered(batch: Batch, ids: tf.Tensor, most: float) -> tf.Tensor:
    """The ground truth with its edges moved, since an exact box teaches nothing about refining."""
    if not most:
        return batch.boxes
    draws = tf.stack([random_fraction(batch.seeds, ids, draw) for draw in _JITTER_DRAWS], -1)
    sides = tf.tile(batch.boxes[..., 2:] - batch.boxes[..., :2], [1, 1, 2])
    return box_ops.clip(batch.boxes + (2 * draws - 1) * most * sides, batch.sizes)
