"""What a model has found in one image. This file must load without TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

# The least score of a detection that is shown, where no best threshold has been measured.
USUAL_THRESHOLD = 0.4


class Prediction(NamedTuple):
    """One image's detections, in the original image's pixels."""

    boxes: np.ndarray  # [detections, 4]
    scores: np.ndarray  # [detections]
    labels: np.ndarray  # [detections]
    masks: list[dict[str, Any]]  # one compressed RLE per detection, or none at all
    keypoints: np.ndarray | None = None  # [detections, keypoints, 3]: x, y and a score

    def where(self, chosen: np.ndarray) -> "Prediction":
        """Selects detections, by their indices or by a bool for each."""
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        masks = [self.masks[row] for row in rows] if self.masks else []
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return Prediction(self.boxes[rows], self.scores[rows], self.labels[rows], masks, keypoints)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the IoU of each pair of boxes: [n, 4] and [m, 4] -> [n, m]."""
    is_crowd = [0] * len(second)
    ious = coco_mask.iou(as_xywh(first), as_xywh(second), is_crowd)
    return np.reshape(ious, (len(first), len(second)))


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """Converts boxes, [n, 4], from corners to COCO's x, y, width and height."""
    converted = boxes.astype(float)
    converted[:, 2:] -= converted[:, :2]
    return converted
