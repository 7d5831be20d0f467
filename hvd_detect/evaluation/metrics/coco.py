"""COCO's average precision and recall. The numbers are those of pycocotools."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.metrics import keypoints as keypoint_scores
from hvd_detect.evaluation.metrics import matching
from hvd_detect.evaluation.metrics.matching import IOU_THRESHOLDS, Found, Pairs
from hvd_detect.evaluation.predictions import Prediction

COCO_LIMIT = 100
# The least and the most area, in square pixels.
_SIZES = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}
_RECALLS = np.linspace(0, 1, 101)


def score(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int = COCO_LIMIT,
    boxes: bool = True,
    masks: bool = False,
    sigmas: Sequence[float] = (),
) -> dict[str, Any]:
    """Scores from 0 to 1, and under "classes" those of each class. Undefined ones are left out.

    Keypoints are scored if they have `sigmas`.
    """
    objects = split.examples.objects
    counts = np.bincount(objects.labels[~objects.ignored], minlength=len(split.classes))
    by_class = {name: {"objects": int(n)} for name, n in zip(split.classes, counts, strict=True)}
    scores: dict[str, Any] = {}
    for kind in compress(("bbox", "segm", "keypoints"), (boxes, masks, sigmas)):
        is_crowd = matching.crowds(split, kind == "segm")
        is_ignored = is_crowd | objects.difficult
        if kind == "keypoints":
            found = keypoint_scores.rank(predictions)
            pairs = keypoint_scores.similar(split, predictions, found, sigmas)
            is_ignored |= ~objects.keypoints[..., 2].any(axis=1)
        else:
            found = matching.rank(predictions, limit, kind == "segm")
            pairs = matching.overlapping(split, predictions, found, is_crowd, kind == "segm")
        precision, recall = _accumulate(split, found, pairs, is_crowd, is_ignored)
        scores |= _means(kind, _overall(precision, recall))
        for label, name in enumerate(split.classes):
            of_class = precision[:, :, label, 0]
            by_class[name] |= _means(kind, {"AP": of_class, "AP50": of_class[0]})
    return scores | {"classes": by_class}


def _overall(precision: np.ndarray, recall: np.ndarray) -> dict[str, np.ndarray]:
    return {
        **{f"AP{name}": precision[..., size] for size, name in enumerate(_SIZES)},
        "AP50": precision[0, ..., 0],
        "AP75": precision[5, ..., 0],
        "AR1": recall[..., 0, 0],
        "AR10": recall[..., 0, 1],
        **{f"AR{name}": recall[..., size, -1] for size, name in enumerate(_SIZES)},
    }


def _means(kind: str, tables: dict[str, np.ndarray]) -> dict[str, Any]:
    defined = {name: table[table >= 0] for name, table in tables.items()}
    return {f"{kind}/{name}": float(each.mean()) for name, each in defined.items() if each.size}


def _accumulate(
    split: Split, found: Found, pairs: Pairs, is_crowd: np.ndarray, is_excused: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Precision: [IoUs, recalls, classes, sizes]. Recall: [IoUs, classes, sizes, limits].

    Both are -1 where there is no object.
    """
    objects, classes, limits = split.examples.objects, len(split.classes), (1, 10, np.inf)
    order = np.lexsort((-found.scores, found.labels))
    starts = np.searchsorted(found.labels[order], np.arange(classes + 1))
    precision = np.full((len(IOU_THRESHOLDS), len(_RECALLS), classes, len(_SIZES)), -1.0)
    recall = np.full((len(IOU_THRESHOLDS), classes, len(_SIZES), len(limits)), -1.0)
    for size, (least, most) in enumerate(_SIZES.values()):
        is_ignored = is_excused | (objects.areas < least) | (objects.areas > most)
        outcomes = matching.match(found, pairs, is_crowd, is_ignored).of_detections
        is_of_size = (found.areas >= least) & (found.areas <= most)
        counts = np.bincount(objects.labels[~is_ignored], minlength=classes)
        for label in np.flatnonzero(counts):
            rows = order[starts[label] : starts[label + 1]]
            hits, misses = (
                (outcomes[rows] == 1).T,
                ((outcomes[rows] == 0) & is_of_size[rows, None]).T,
            )
            precision[:, :, label, size] = precisions(hits, misses, counts[label])
            for place, most_counted in enumerate(limits):
                counted = hits[:, found.ranks[rows] < most_counted]
                recall[:, label, size, place] = counted.sum(axis=1) / counts[label]
    return precision, recall


def precisions(
    hits: np.ndarray, misses: np.ndarray, objects: int, recalls: np.ndarray = _RECALLS
) -> np.ndarray:
    """hits, misses: [IoUs, detections], best first. The best precision from each recall on."""
    result = np.zeros((len(hits), len(recalls)))
    for row, (is_hit, misses_so_far) in enumerate(zip(hits, misses.cumsum(axis=1), strict=True)):
        # Precision peaks at a hit, so only those places count.
        false = misses_so_far[is_hit]
        true = np.arange(1.0, len(false) + 1)
        best = np.maximum.accumulate((true / (false + true + np.spacing(1)))[::-1])[::-1]
        result[row] = np.append(best, 0)[np.searchsorted(true / objects, recalls)]
    return result
