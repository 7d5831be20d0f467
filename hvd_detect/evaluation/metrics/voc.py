"""Pascal VOC's average precision at an IoU of 0.5, and the curves behind it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.metrics.matching import overlaps
from hvd_detect.evaluation.predictions import Prediction

LEAST_IOU = 0.5


class Curve(NamedTuple):
    """A point for each detection, by falling score. Precision is the best from that recall on."""

    recall: np.ndarray
    precision: np.ndarray

    @property
    def area(self) -> float:
        """VOC's AP from 2010 on."""
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    @property
    def eleven_points(self) -> float:
        """VOC 2007's AP."""
        reached = np.searchsorted(self.recall, np.arange(11) / 10)
        return float(np.append(self.precision, 0)[reached].mean())


def voc_scores(split: Split, predictions: Sequence[Prediction]) -> dict[str, float]:
    found = list(curves(split, predictions).values())
    means = {"voc/mAP": [x.area for x in found], "voc/mAP07": [x.eleven_points for x in found]}
    return {key: float(np.mean(values)) for key, values in means.items() if values}


def curves(split: Split, predictions: Sequence[Prediction]) -> dict[str, Curve]:
    """The curve of each class with objects. Hits on difficult objects and crowds are left out."""
    outcomes: list[list[tuple[float, bool]]] = [[] for _ in split.classes]
    for example, found in zip(split.examples, predictions, strict=True):
        ious = overlaps(found.boxes, example.boxes) * (found.labels[:, None] == example.labels)
        taken = set()
        for slot in np.argsort(-found.scores, kind="stable"):
            nearest = ious[slot].argmax() if ious[slot].max(initial=0) >= LEAST_IOU else None
            if nearest is None or not example.ignored[nearest]:
                is_new = nearest is not None and nearest not in taken
                outcomes[found.labels[slot]].append((found.scores[slot], is_new))
                taken.add(nearest)
    objects, result = split.examples.objects, {}
    for label, name in enumerate(split.classes):
        if count := ((objects.labels == label) & ~objects.ignored).sum():
            hits = np.cumsum([hit for _, hit in sorted(outcomes[label], key=lambda x: -x[0])])
            precision = hits / np.arange(1, len(hits) + 1)
            result[name] = Curve(hits / count, np.maximum.accumulate(precision[::-1])[::-1])
    return result
