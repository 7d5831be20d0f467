"""D-FINE's losses. Where the original counts over a rank's batch, these count in each image."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops
from hvd_detect.models.detr.config import DFineConfig
from hvd_detect.models.detr.denoising import Denoising
from hvd_detect.models.detr.edges import EdgeBins
from hvd_detect.models.detr.set_loss import (
    GroundTruth,
    box_terms,
    match_queries,
    sum_over_queries,
)
from hvd_detect.models.losses import binary_loss, count

Terms = dict[str, tf.Tensor]

# The focal cost of a match: its weight, and the share of that for the positive.
_CLASS_COST, _COST_ALPHA = 2.0, 0.25
_NEGATIVE_WEIGHT = 0.75  # in the varifocal loss
_TEMPERATURE = 5.0


class Outputs(NamedTuple):
    """The answers of the chosen cells, of the first head, and of each decoder layer."""

    logits: list[tf.Tensor]  # each [images, queries, classes]
    boxes: list[tf.Tensor]  # each [images, queries, 4]
    edges: list[tf.Tensor]  # of the layers only; each [images, queries, 4, bins]

    def split(self, noisy: int) -> tuple["Outputs", "Outputs"]:
        """Those of the denoising queries, which come first and from no cell, and the others'."""
        decoded = self.logits[1:], self.boxes[1:], self.edges
        denoised = Outputs(*([x[:, :noisy] for x in part] for part in decoded))
        logits, boxes, edges = ([x[:, noisy:] for x in part] for part in decoded)
        return denoised, Outputs(self.logits[:1] + logits, self.boxes[:1] + boxes, edges)


def match_outputs(
    found: Outputs, truth: GroundTruth, config: DFineConfig
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each output's own match, [outputs, images, queries], and their union, [images, queries].

    In the union, a query has the object that it was matched to most often.
    """
    logits = tf.stack(found.logits)
    scores = tf.sigmoid(logits)
    as_positive = _COST_ALPHA * tf.square(1 - scores) * tf.nn.softplus(-logits)
    as_negative = (1 - _COST_ALPHA) * tf.square(scores) * tf.nn.softplus(logits)
    class_costs = _CLASS_COST * (as_positive - as_negative)
    slots = match_queries(class_costs, tf.stack(found.boxes), truth, config)
    votes = tf.reduce_sum(tf.cast((slots[:, None] == slots) & (slots >= 0), tf.int32), 1)
    is_best = (slots >= 0) & (votes == tf.reduce_max(votes, 0))
    unused = truth.labels.shape[1]
    united = tf.reduce_min(tf.where(is_best, slots, unused), 0)
    return slots, tf.where(united < unused, united, -1)


def matched_terms(
    found: Outputs,
    slots: tf.Tensor,
    united: tf.Tensor,
    truth: GroundTruth,
    normalisers: tuple[tf.Tensor, tf.Tensor],
    config: DFineConfig,
) -> Terms:
    """`normalisers` are the mean numbers of an image's objects, and of its matches in the union."""
    counted = (united >= 0) | ~truth.is_in_crowd(found.boxes[-1])
    return _terms(found, (slots, united), counted, truth, normalisers, _balance(united), config)


def denoising_terms(
    found: Outputs,
    noisy: Denoising,
    united: tf.Tensor,
    truth: GroundTruth,
    objects: tf.Tensor,
    config: DFineConfig,
) -> Terms:
    matches, normalisers = (noisy.slots[None], noisy.slots), (objects * noisy.groups,) * 2
    return _terms(found, matches, noisy.group >= 0, truth, normalisers, _balance(united), config)


def _terms(
    found: Outputs,
    matches: tuple[tf.Tensor, tf.Tensor],
    counted: tf.Tensor,
    truth: GroundTruth,
    normalisers: tuple[tf.Tensor, tf.Tensor],
    balance: tf.Tensor,
    config: DFineConfig,
) -> Terms:
    """`matches` and `normalisers` each hold that of the classes, and then that of the boxes."""
    logits, boxes, edges = map(tf.stack, found)
    layers, slots = len(found.edges), matches[1]
    class_loss = sum_over_queries(counted, _varifocal(logits, boxes, *truth.of_queries(matches[0])))

    targets, first = truth.of_queries(slots)[0], tf.stop_gradient(found.boxes[-layers - 1])
    quality, is_matched = _quality(boxes[-layers:], targets), slots >= 0
    shares = EdgeBins(config.bins, config.spread).targets(targets, first)
    edge_losses = -quality * tf.reduce_sum(shares * tf.nn.log_softmax(edges), [3, 4])
    of_boxes = box_terms(boxes, slots, truth, config)
    of_boxes["edges"] = config.edge_weight * sum_over_queries(is_matched, edge_losses)

    # The last layer teaches the others, the more so where a query holds an object.
    confidence = tf.stop_gradient(tf.sigmoid(tf.reduce_max(found.logits[-1], -1)))
    gaps = _divergence(edges) * tf.where(is_matched, quality, confidence)
    near, far = (
        sum_over_queries(chosen, gaps) / tf.maximum(count(chosen), 1)
        for chosen in (is_matched, counted & ~is_matched)
    )
    return {name: each / normalisers[1] for name, each in of_boxes.items()} | {
        "class": config.class_weight * class_loss / normalisers[0],
        "distillation": config.distillation_weight * (balance * near + (1 - balance) * far),
    }


def _varifocal(
    logits: tf.Tensor, boxes: tf.Tensor, targets: tf.Tensor, labels: tf.Tensor
) -> tf.Tensor:
    """Each query's loss. A positive learns its box's IoU, and weighs as much."""
    chosen = tf.one_hot(labels, logits.shape[-1])
    wanted = chosen * _quality(boxes, targets)[..., None]
    focus = _NEGATIVE_WEIGHT * tf.square(tf.sigmoid(tf.stop_gradient(logits)))
    return tf.reduce_sum(binary_loss(logits, wanted) * (wanted + (1 - chosen) * focus), -1)


def _quality(boxes: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(box_ops.iou(box_ops.to_corners(boxes), box_ops.to_corners(targets)))


def _divergence(edges: tf.Tensor) -> tf.Tensor:
    """Of each layer's softened bins from the last layer's, as a mean over the four edges."""
    students = tf.nn.log_softmax(edges / _TEMPERATURE)
    teacher = tf.stop_gradient(students[-1])
    return _TEMPERATURE**2 / 4 * tf.reduce_sum(tf.exp(teacher) * (teacher - students), [3, 4])


def _balance(united: tf.Tensor) -> tf.Tensor:
    """The matched queries' share of the distillation, by the root of their number: [images]."""
    matched, others = tf.sqrt(count(united >= 0)), tf.sqrt(count(united < 0))
    return matched / (matched + others)
