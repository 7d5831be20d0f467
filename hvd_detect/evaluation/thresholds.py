"""The threshold at which precision and recall balance best, at an IoU of 0.5."""

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.diagnosis import Diagnosis, Kind

# Where no threshold has been measured.
USUAL_THRESHOLD = 0.4


def best_thresholds(split: Split, diagnosis: Diagnosis) -> list[dict[str, float]]:
    """For all classes together, and then for each: `threshold`, `precision`, `recall` and `f1`.

    The entry of a class that has no correct detection is empty.
    """
    found, objects = diagnosis.found, split.examples.objects
    counts = np.bincount(objects.labels[~objects.ignored], minlength=len(split.classes))
    rows = np.flatnonzero(~diagnosis.is_excused)
    rows = rows[np.argsort(-found.scores[rows], kind="stable")]
    is_hit = diagnosis.kinds == Kind.CORRECT
    overall = _best(found.scores[rows], is_hit[rows], counts.sum())
    if not overall:
        # Every F1 is zero, so the threshold is the one that best shows the near misses.
        near = _best(found.scores[rows], diagnosis.is_best_attempt[rows], counts.sum())
        overall = near and near | {"precision": 0.0, "recall": 0.0, "f1": 0.0}
    rows = rows[np.argsort(found.labels[rows], kind="stable")]
    by_class = np.split(rows, np.searchsorted(found.labels[rows], np.arange(1, len(counts))))
    return [
        overall,
        *(_best(found.scores[x], is_hit[x], n) for x, n in zip(by_class, counts, strict=True)),
    ]


def _best(scores: np.ndarray, is_hit: np.ndarray, objects: int) -> dict[str, float]:
    """scores: falling."""
    if not is_hit.any():
        return {}
    hits, following = is_hit.cumsum(), np.append(scores[1:], scores[-1] - 0.02)
    # No threshold parts two equal scores.
    f1 = 2 * hits / (np.arange(1, len(hits) + 1) + objects) * (following < scores)
    last = int(f1.argmax())
    return {
        "threshold": _shortest_between(float(following[last]), float(scores[last])),
        "precision": float(hits[last] / (last + 1)),
        "recall": float(hits[last] / objects),
        "f1": float(f1[last]),
    }


def _shortest_between(below: float, least: float) -> float:
    """A number near their middle with few digits, so that the one that is printed can be typed."""
    middle = (max(below, 0.0) + least) / 2
    candidates = (round(middle, digits) for digits in range(2, 9))
    return next((each for each in candidates if below < each <= least), least)
