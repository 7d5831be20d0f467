"""From scored boxes to a model's answer."""

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import DetectionConfig
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.nms import non_max_suppression
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.context import current_context

_CANDIDATES_PER_DETECTION = 50


class Detections(NamedTuple):
    """A model's answer, best first. Unused slots have a score of zero."""

    boxes: tf.Tensor  # [images, limit, 4], in the pixels of the model's input
    scores: tf.Tensor  # [images, limit]
    labels: tf.Tensor  # [images, limit]
    masks: tf.Tensor | None = None  # [images, limit, side, side], probabilities within each box
    keypoints: tf.Tensor | None = None  # [images, limit, keypoints, 3]: x, y and a score

    def row(self, index: int) -> "Detections":
        """The detections of one image, as arrays."""
        return Detections(*(None if field is None else field.numpy()[index] for field in self))


def select_detections(
    boxes: tf.Tensor, scores: tf.Tensor, sizes: tf.Tensor, config: DetectionConfig
) -> Detections:
    """The best boxes that survive NMS within their class, clipped to their image.

    boxes: [images, regions, classes or 1, 4]; scores: [images, regions, classes].
    """
    _, regions, classes = scores.shape
    if (context := current_context()).portable:
        context.candidates = boxes, scores
    count = min(regions * classes, _CANDIDATES_PER_DETECTION * config.limit)
    scores, index = tf.math.top_k(reshaped(scores, [-1]), count)
    labels = index % classes
    box_index = index // classes if boxes.shape[2] == 1 else index
    boxes = tf.gather(reshaped(boxes, [-1, 4]), box_index, batch_dims=1)
    unclipped, boxes = boxes, box_ops.clip(boxes, sizes)
    valid = (scores >= config.min_score) & (scores > 0) & (box_ops.area(boxes) > 0)
    compared = boxes if config.clip_first else unclipped
    return _suppressed(Detections(boxes, scores, labels), compared, valid, config)


def best_detections(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    sizes: tf.Tensor,
    config: DetectionConfig,
    keypoints: tf.Tensor | None = None,
) -> Detections:
    """The same, for a model that needs no NMS within a class. boxes: [images, queries, 4].

    The `keypoints` of each query, if it has any, go along with its box.
    """
    _, queries, classes = scores.shape
    if (context := current_context()).portable:
        context.candidates = boxes, scores
    boxes = box_ops.clip(boxes, sizes)
    scores *= tf.cast(
        (scores >= config.min_score) & (box_ops.area(boxes) > 0)[..., None], tf.float32
    )
    count = min(config.limit, queries * classes)
    scores, index = tf.math.top_k(reshaped(scores, [-1]), count)
    boxes, keypoints = _taken((boxes, keypoints), index // classes)
    found = Detections(boxes, scores, index % classes, None, keypoints)
    return _suppressed(found, found.boxes, scores > 0, config) if config.across_classes else found


def _suppressed(
    found: Detections, compared: tf.Tensor, valid: tf.Tensor, config: DetectionConfig
) -> Detections:
    groups = None if config.across_classes else found.labels
    kept, is_real = non_max_suppression(compared, valid, groups, config.nms_iou, config.limit)
    found = Detections(*_taken(found, kept))
    return found._replace(scores=tf.where(is_real, found.scores, 0.0))


def _taken(fields: Iterable[tf.Tensor | None], index: tf.Tensor) -> list[tf.Tensor | None]:
    return [None if each is None else tf.gather(each, index, batch_dims=1) for each in fields]
