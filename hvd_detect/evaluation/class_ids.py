"""Finds how a results file numbers its classes, which may not be how the data does.

Ultralytics saves classes from 1, where YOLO's labels count from 0. Other scripts save a class's
place in the list from 0, where a COCO file counts from 1 or has gaps.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.metrics.matching import IOU_THRESHOLDS
from hvd_detect.inference.prediction import Prediction, overlaps
from hvd_detect.system import console

_Numbering = dict[str, int]  # the label of each id

# Another numbering is suspected if it gives so many times as many objects their right class as the
# data's own, and that share of all that were found. It is taken if it is right for most.
_LEAST_ADVANTAGE = 4
_LEAST_AGREEMENT = 0.2


def choose_numbering(
    ids: Sequence[str], predictions: Sequence[Prediction], split: Split, path: Path
) -> _Numbering:
    """Returns the data's own numbering, unless the detections' places show another. That is said.

    The labels of `predictions` are indices into `ids`.
    """
    own = split.label_of_id
    candidates = {
        description: numbering
        for description, numbering in _other_numberings(own).items()
        if all(id in numbering for id in ids) and any(numbering[id] != own.get(id) for id in ids)
    }
    if not candidates:
        return own
    said, truths = _classes_of_found_objects(predictions, split)

    def agreement(numbering: _Numbering) -> int:
        labels = np.array([numbering.get(id, -1) for id in ids])
        return int(np.count_nonzero(labels[said] == truths))

    description = max(candidates, key=lambda each: agreement(candidates[each]))
    chosen = candidates[description]
    needed = max(_LEAST_AGREEMENT * len(truths), _LEAST_ADVANTAGE * agreement(own), 1)
    if agreement(chosen) < needed:
        return own
    example = next(id for id in ids if chosen[id] != own.get(id))
    evidence = (
        f'With {example} as "{split.classes[chosen[example]]}", {agreement(chosen)} of the '
        f"{len(truths)} found objects have their right class, against {agreement(own)} as written."
    )
    # A poor model, which takes one class for another, would give such a file too.
    is_one_known_id = len(ids) == 1 and example in own
    if is_one_known_id or agreement(chosen) <= len(truths) / 2:
        console.warn(
            f"the class ids in {path} may be shifted, as if {description}. {evidence} They are "
            "scored as written: if they are shifted, renumber them."
        )
        return own
    console.warn(
        f"the class ids in {path} are shifted: {description}. {evidence} The shift is undone "
        "for these scores."
    )
    return chosen


def _other_numberings(own: _Numbering) -> dict[str, _Numbering]:
    """Returns the usual other ways to number the data's classes, by their descriptions."""
    if not own or not all(id.isascii() and id.isdigit() for id in own):
        return {}
    by_number = sorted((int(id), label) for id, label in own.items())
    first, _ = by_number[0]
    numberings = {}
    shifts = (1, -1) if first else (1,)
    for shift in shifts:
        description = f"they count from {first + shift}, and the data's from {first}"
        numberings[description] = {str(id + shift): label for id, label in by_number}
    for start in (0, 1):
        description = f"they count from {start} without the gaps that the data's have"
        numberings[description] = {
            str(place): label for place, (_, label) in enumerate(by_number, start)
        }
    return numberings


def _classes_of_found_objects(
    predictions: Sequence[Prediction], split: Split
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the label of each found object's best detection, and its true one: [found] each."""
    said: list[int] = []
    truths: list[int] = []
    for example, found in zip(split.examples, predictions, strict=True):
        if not len(found.scores):
            continue
        is_close = (overlaps(found.boxes, example.boxes) >= IOU_THRESHOLDS[0]) & ~example.ignored
        best = np.where(is_close, found.scores[:, None], -np.inf).argmax(axis=0)
        is_found = is_close.any(axis=0)
        said += found.labels[best[is_found]].tolist()
        truths += example.labels[is_found].tolist()
    return np.array(said, int), np.array(truths, int)
