"""All that is said of a detector's predictions. This needs no TensorFlow."""

from collections.abc import Sequence
from typing import Any

from hvd_detect.data.example import Split
from hvd_detect.evaluation.advice import advice
from hvd_detect.evaluation.diagnosis import diagnose, lost_ap
from hvd_detect.evaluation.metrics import coco as coco_scores
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.thresholds import best_thresholds


def score(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int,
    boxes: bool = True,
    masks: bool = False,
    sigmas: Sequence[float] = (),
) -> dict[str, Any]:
    """COCO's scores, the best thresholds, and the AP that each kind of error costs."""
    scores = coco_scores.score(split, predictions, limit, boxes, masks, sigmas)
    if split.examples.objects.ignored.all() or not (boxes or masks):
        return scores
    diagnosis = diagnose(split, predictions, limit)
    overall, *by_class = best_thresholds(split, diagnosis)
    for name, threshold in zip(split.classes, by_class, strict=True):
        scores["classes"][name] |= threshold
    errors = lost_ap(split, diagnosis)
    return scores | overall | {"errors": errors, "advice": advice(errors)}
