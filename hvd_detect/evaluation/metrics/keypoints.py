"""COCO's keypoint AP, in which the object keypoint similarity (OKS) stands for the IoU."""

from collections.abc import Sequence

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.metrics import matching
from hvd_detect.evaluation.metrics.matching import IOU_THRESHOLDS, Found, Pairs
from hvd_detect.evaluation.predictions import Prediction

LIMIT = 20  # detections of a class in an image


def rank(predictions: Sequence[Prediction]) -> Found:
    """A detection's size is that of the box around its keypoints."""
    around = []
    for each in predictions:
        assert each.keypoints is not None
        places = each.keypoints[..., :2]
        around.append(each._replace(boxes=np.hstack([places.min(axis=1), places.max(axis=1)])))
    return matching.rank(around, LIMIT, masks=False)


def similar(
    split: Split, predictions: Sequence[Prediction], found: Found, sigmas: Sequence[float]
) -> Pairs:
    parts = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    objects, images = split.examples.objects, np.arange(len(predictions) + 1)
    rows, starts = np.searchsorted(found.image, images), np.searchsorted(objects.image, images)
    for image in np.flatnonzero(np.diff(starts)).tolist():
        own, keypoints = np.arange(starts[image], starts[image + 1]), predictions[image].keypoints
        assert keypoints is not None
        truth, boxes = objects.keypoints[own].astype(float), objects.boxes[own].reshape(-1, 2, 1, 2)
        is_marked, sides = truth[..., 2] > 0, boxes[:, 1] - boxes[:, 0]
        is_known = np.reshape(is_marked.any(axis=1), (-1, 1, 1))
        # An object without keypoints excuses those that lie around it.
        low = np.where(is_known, truth[..., :2], boxes[:, 0] - sides)
        high = np.where(is_known, truth[..., :2], boxes[:, 1] + sides)
        counted = is_marked | ~is_known[..., 0]
        variances = 2 * (objects.areas[own, None] + np.spacing(1)) * (2 * np.array(sigmas)) ** 2
        for part in matching.in_parts(np.arange(rows[image], rows[image + 1]), counted.size):
            places = keypoints[found.slots[part], None, :, :2]
            squares = np.square(np.maximum(np.maximum(low - places, places - high), 0)).sum(axis=3)
            oks = (np.exp(-squares / variances) * counted).sum(axis=2) / counted.sum(axis=1)
            is_same_class = found.labels[part, None] == objects.labels[own]
            first, second = np.nonzero(is_same_class & (oks >= IOU_THRESHOLDS[0]))
            parts.append(Pairs(part[first], own[second], oks[first, second]))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))
