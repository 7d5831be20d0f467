"""What is wrong with each detection, in the terms of TIDE (Bolya et al., 2020), on boxes."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.metrics import matching
from hvd_detect.evaluation.metrics.coco import precisions
from hvd_detect.evaluation.metrics.matching import Found
from hvd_detect.evaluation.predictions import Prediction

_OBJECT_IOU, _BACKGROUND_IOU = 0.5, 0.1
# In their last bits, these differ from COCO's.
_RECALLS = np.arange(101) / 100


class Kind(IntEnum):
    CORRECT = 0
    WRONG_CLASS = 1
    POOR_BOX = 2
    CLASS_AND_BOX = 3
    DUPLICATE = 4
    BACKGROUND = 5
    MISSED = 6  # of an object

    @property
    def key(self) -> str:
        return self.name.lower()


ERRORS = tuple(Kind)[1:]


class Diagnosis(NamedTuple):
    found: Found
    kinds: np.ndarray  # [detections]
    is_excused: np.ndarray  # [detections]: it lies on a crowd or a difficult object
    aims: np.ndarray  # [detections]: the object that a wrong class or a poor box is of, or -1
    is_taken: np.ndarray  # [objects]: by a correct detection
    is_missed: np.ndarray  # [objects]: not taken, and the aim of none

    @property
    def is_best_attempt(self) -> np.ndarray:
        """[detections]: the best of those that aim at one object, which is not taken."""
        rows = np.flatnonzero(self.aims >= 0)
        rows = rows[~self.is_taken[self.aims[rows]]]
        rows = rows[np.argsort(-self.found.scores[rows], kind="stable")]
        is_best = np.zeros(len(self.aims), bool)
        is_best[rows[np.unique(self.aims[rows], return_index=True)[1]]] = True
        return is_best


def diagnose(split: Split, predictions: Sequence[Prediction], limit: int) -> Diagnosis:
    objects, found = split.examples.objects, matching.rank(predictions, limit, masks=False)
    pairs = matching.overlapping(split, predictions, found, objects.crowd, masks=False)
    outcomes, is_taken = (
        x[:, 0] for x in matching.match(found, pairs, objects.crowd, objects.ignored)
    )
    (same, other), nearest = _nearest_objects(split, predictions, found)
    causes = {
        Kind.CORRECT: outcomes == 1,
        Kind.POOR_BOX: (same >= _BACKGROUND_IOU) & (same <= _OBJECT_IOU),
        Kind.WRONG_CLASS: other >= _OBJECT_IOU,
        Kind.DUPLICATE: same > _OBJECT_IOU,
        Kind.BACKGROUND: other <= _BACKGROUND_IOU,
    }
    kinds = np.select(list(causes.values()), list(causes), Kind.CLASS_AND_BOX)
    aims = np.select([kinds == Kind.POOR_BOX, kinds == Kind.WRONG_CLASS], list(nearest), -1)
    is_missed = ~is_taken & ~objects.ignored
    is_missed[aims[aims >= 0]] = False
    return Diagnosis(found, kinds, outcomes < 0, aims, is_taken, is_missed)


def lost_ap(split: Split, diagnosis: Diagnosis) -> dict[str, float]:
    """For each kind of error, what AP50 would gain if that kind alone were mended."""
    found, kinds, is_excused, aims, _, is_missed = diagnosis
    objects, is_best_attempt = split.examples.objects, diagnosis.is_best_attempt
    order = np.argsort(-found.scores, kind="stable")

    def ap_without(kind: Kind | None) -> float:
        is_of_kind = kinds == kind
        is_mended, labels = is_of_kind & is_best_attempt, found.labels.copy()
        labels[is_mended] = objects.labels[aims[is_mended]]
        rows = order[(is_mended | ~(is_of_kind | is_excused))[order]]
        is_counted = ~objects.ignored & ~(is_missed & (kind is Kind.MISSED))
        counts = np.bincount(objects.labels[is_counted], minlength=len(split.classes))
        return _mean_ap(labels[rows], (is_mended | (kinds == Kind.CORRECT))[rows], counts)

    before = ap_without(None)
    return {kind.key: max(ap_without(kind) - before, 0.0) for kind in ERRORS}


def _mean_ap(labels: np.ndarray, is_hit: np.ndarray, counts: np.ndarray) -> float:
    """Of detections by falling score. As in TIDE, a class with only false alarms counts as 0."""
    order = np.argsort(labels, kind="stable")
    by_class = np.split(is_hit[order], np.searchsorted(labels[order], np.arange(1, len(counts))))
    scores = [
        precisions(hits[None], ~hits[None], max(count, 1), _RECALLS).mean()
        for hits, count in zip(by_class, counts, strict=True)
        if count or len(hits)
    ]
    return float(np.mean(scores)) if scores else 1.0


def _nearest_objects(
    split: Split, predictions: Sequence[Prediction], found: Found
) -> tuple[np.ndarray, np.ndarray]:
    """IoUs and objects, each [2, detections]: within a detection's class, and outside it."""
    ious, nearest = np.zeros((2, len(found.image))), np.zeros((2, len(found.image)), int)
    objects, images = split.examples.objects, np.arange(len(predictions) + 1)
    counted = np.flatnonzero(~objects.ignored)
    rows, starts = (np.searchsorted(x, images) for x in (found.image, objects.image[counted]))
    for image in np.flatnonzero(np.diff(starts)).tolist():
        own = counted[starts[image] : starts[image + 1]]
        for part in matching.in_parts(np.arange(rows[image], rows[image + 1]), len(own)):
            every = matching.overlaps(
                predictions[image].boxes[found.slots[part]], objects.boxes[own]
            )
            is_same = found.labels[part, None] == objects.labels[own]
            both = every * np.stack([is_same, ~is_same])
            ious[:, part], nearest[:, part] = both.max(axis=2), own[both.argmax(axis=2)]
    return ious, nearest
