"""From scored boxes to a model's answer."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.model_schema import DetectionConfig
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.nms import non_max_suppression
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.context import current_context

_CANDIDATES_PER_DETECTION = 50
# Each voter is compared with each detection, so their number bounds the memory.
_VOTERS_PER_DETECTION = 10
_LEAST_VOTE = 1e-6  # keeps a box without votes from dividing by zero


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
    _offer_to_export(boxes, scores)
    count = min(regions * classes, _CANDIDATES_PER_DETECTION * config.limit)
    scores, index = tf.math.top_k(reshaped(scores, [-1]), count)
    labels = index % classes
    box_index = index // classes if boxes.shape[2] == 1 else index
    unclipped = tf.gather(reshaped(boxes, [-1, 4]), box_index, batch_dims=1)
    boxes = box_ops.clip(unclipped, sizes)
    valid = (scores >= config.min_score) & (scores > 0) & (box_ops.area(boxes) > 0)
    compared = boxes if config.clip_first else unclipped
    candidates = Detections(boxes, scores, labels)
    kept = _suppressed(candidates, compared, valid, config)
    if config.vote:
        return kept._replace(boxes=_voted_boxes(kept, candidates, valid, config))
    return kept


def best_detections(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    sizes: tf.Tensor,
    config: DetectionConfig,
    keypoints: tf.Tensor | None = None,
) -> Detections:
    """The best boxes, clipped to their image, for a model that needs no NMS within a class.

    boxes: [images, queries, 4]; scores: [images, queries, classes]. If there are `keypoints`,
    [images, queries, keypoints, 2], those of each query go along with its box.
    """
    _, queries, classes = scores.shape
    _offer_to_export(boxes, scores)
    boxes = box_ops.clip(boxes, sizes)
    is_valid = (scores >= config.min_score) & (box_ops.area(boxes) > 0)[..., None]
    scores *= tf.cast(is_valid, tf.float32)
    count = min(config.limit, queries * classes)
    scores, index = tf.math.top_k(reshaped(scores, [-1]), count)
    query = index // classes
    found = Detections(
        boxes=_gathered(boxes, query),
        scores=scores,
        labels=index % classes,
        keypoints=_gathered(keypoints, query),
    )
    if config.across_classes:
        return _suppressed(found, found.boxes, scores > 0, config)
    return found


def _offer_to_export(boxes: tf.Tensor, scores: tf.Tensor) -> None:
    """Records the candidates, since an export may end before NMS."""
    context = current_context()
    if context.portable:
        context.candidates = boxes, scores


def _suppressed(
    found: Detections, compared: tf.Tensor, valid: tf.Tensor, config: DetectionConfig
) -> Detections:
    """What NMS keeps of the `valid` detections, by the overlaps of the `compared` boxes."""
    groups = None if config.across_classes else found.labels
    kept, is_real = non_max_suppression(compared, valid, groups, config.nms_iou, config.limit)
    found = Detections(*(_gathered(field, kept) for field in found))
    return found._replace(scores=tf.where(is_real, found.scores, 0.0))


def _voted_boxes(
    kept: Detections, candidates: Detections, valid: tf.Tensor, config: DetectionConfig
) -> tf.Tensor:
    """Box voting (Gidaris and Komodakis, 2015), which averages out the errors of single boxes.

    Each kept box, [images, limit, 4], becomes a weighted mean of the best `valid` candidates of its
    class. A candidate's weight is its score times its IoU in excess of `nms_iou`. The weight has
    no jump at that threshold, so an export's rounding cannot move a box by much.
    """
    voters = _VOTERS_PER_DETECTION * config.limit
    boxes = candidates.boxes[:, :voters]
    scores = tf.where(valid, candidates.scores, 0.0)[:, None, :voters]
    is_same_class = tf.equal(kept.labels[:, :, None], candidates.labels[:, None, :voters])
    excess = tf.nn.relu(box_ops.pairwise_iou(kept.boxes, boxes) - config.nms_iou)
    weights = excess * scores * tf.cast(is_same_class, tf.float32)  # [images, limit, voters]
    weights /= tf.maximum(tf.reduce_sum(weights, 2, keepdims=True), _LEAST_VOTE)
    # The mean is of offsets, so that a box for which nothing votes stays as it is.
    offsets = boxes[:, None] - kept.boxes[:, :, None]
    return kept.boxes + tf.reduce_sum(weights[..., None] * offsets, 2)


def _gathered(field: tf.Tensor | None, index: tf.Tensor) -> tf.Tensor | None:
    return None if field is None else tf.gather(field, index, batch_dims=1)
