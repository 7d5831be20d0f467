"""Chooses a report's pictures: the worst images, and detections that may lack only a label."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hvd_detect.data.example import Example, Split
from hvd_detect.data.images import load_picture
from hvd_detect.data.problems import DataError
from hvd_detect.evaluation.diagnosis import Diagnosis, Kind, diagnose
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.system.private_paths import without_folders

# How many of the worst images are shown: of all, and for each kind of error and each class.
_OF_ALL, _OF_EACH, _MOST_IMAGES = 16, 4, 120
_MOST_BOXES, _MOST_SUSPECTS = 300, 24
_SIDE, _CROP_SIDE = 640, 240
# Below this, a model does not believe in a detection itself, whatever its best threshold is.
CONFIDENT = 0.3


class Box(NamedTuple):
    corners: list[float]
    label: int
    kind: str  # a `Kind`'s key, or "ignored"
    score: float | None = None
    # An error belongs to the detection's class, and to the object's.
    labels: tuple[int, ...] = ()


class Picture(NamedTuple):
    name: str
    size: tuple[int, int]
    jpeg: str  # in Base64; empty if the image cannot be read
    truth: list[Box]
    detections: list[Box]
    errors: Counter[str]


class Gallery(NamedTuple):
    worst: list[Picture]
    faulty_images: int
    suspects: list[Picture]  # each is a crop around one detection
    all_suspects: int


def choose_pictures(split: Split, predictions: Sequence[Prediction], threshold: float) -> Gallery:
    shown = [
        each.where(np.arange(1) if split.whole_images else each.scores >= threshold)
        for each in predictions
    ]
    diagnosis = diagnose(split, shown, limit=2**31)
    found, errors = diagnosis.found, _errors(split, diagnosis)
    is_suspect = (diagnosis.kinds == Kind.BACKGROUND) & ~diagnosis.is_excused
    suspects = np.flatnonzero(is_suspect & (found.scores >= CONFIDENT))
    suspects = suspects[np.argsort(-found.scores[suspects], kind="stable")]
    return Gallery(
        [_picture(split, shown[index], diagnosis, index) for index in _worst(errors)],
        len(np.unique(errors[0])),
        [
            _crop(split.examples[found.image[x]], shown[found.image[x]], found.slots[x])
            for x in suspects[:_MOST_SUSPECTS]
        ],
        len(suspects),
    )


def _errors(split: Split, diagnosis: Diagnosis) -> np.ndarray:
    """[3, errors]: each one's image, kind and class."""
    found, objects, missed = diagnosis.found, split.examples.objects, diagnosis.is_missed
    labels, aims = found.labels.copy(), diagnosis.aims
    labels[aims >= 0] = objects.labels[aims[aims >= 0]]
    is_wrong = (diagnosis.kinds != Kind.CORRECT) & ~diagnosis.is_excused
    of_objects = [objects.image, np.full(len(missed), Kind.MISSED), objects.labels]
    return np.hstack(
        [
            np.stack([found.image, diagnosis.kinds, labels])[:, is_wrong],
            np.stack(of_objects)[:, missed],
        ]
    )


def _worst(errors: np.ndarray) -> list[int]:
    """The images with most errors, and enough others that each filter has something to show."""
    images, kinds, labels = errors

    def most(chosen: np.ndarray | slice, count: int) -> list[int]:
        return [image for image, _ in Counter(images[chosen].tolist()).most_common(count)]

    of_classes = [most(labels == x, _OF_EACH) for x, _ in Counter(labels.tolist()).most_common()]
    chosen = most(slice(None), _OF_ALL)
    chosen += [image for kind in Kind for image in most(kinds == kind, _OF_EACH)]
    chosen += [each[place] for place in range(_OF_EACH) for each in of_classes if each[place:]]
    counts = np.bincount(images)
    return sorted(list(dict.fromkeys(chosen))[:_MOST_IMAGES], key=lambda image: -counts[image])


def _picture(split: Split, shown: Prediction, diagnosis: Diagnosis, index: int) -> Picture:
    example, objects, found = split.examples[index], split.examples.objects, diagnosis.found
    own = np.flatnonzero(objects.image == index).tolist()
    kind_of = {
        row: Kind.MISSED.key if diagnosis.is_missed[row] else Kind.CORRECT.key for row in own
    }
    kind_of |= {row: "ignored" for row, x in zip(own, example.ignored, strict=True) if x}
    detections = []
    for row in np.flatnonzero(found.image == index):
        kind = "ignored" if diagnosis.is_excused[row] else Kind(diagnosis.kinds[row]).key
        aim, labels = int(diagnosis.aims[row]), [int(found.labels[row])]
        if aim >= 0:
            labels.append(int(objects.labels[aim]))
            kind_of[aim] = kind_of[aim] if diagnosis.is_taken[aim] else kind
        corners = shown.boxes[found.slots[row]].tolist()
        detections.append(Box(corners, labels[0], kind, float(found.scores[row]), tuple(labels)))
    truth = [
        Box(objects.boxes[row].tolist(), label, kind_of[row], labels=(label,))
        for row, label in zip(own, example.labels.tolist(), strict=True)
    ]
    errors = Counter(x.kind for x in [*detections, *(x for x in truth if x.kind == "missed")])
    del errors["correct"], errors["ignored"]
    # The errors are drawn last, on top, and are the last to be left out.
    truth, detections = (
        sorted(each, key=lambda x: (x.kind in errors, x.score or 0))[-_MOST_BOXES:]
        for each in (truth, detections)
    )
    return Picture(_name(example), example.size, _jpeg(example, _SIDE), truth, detections, errors)


def _crop(example: Example, shown: Prediction, slot: int) -> Picture:
    box = shown.boxes[slot]
    side = max(round(2 * float(max(box[2:] - box[:2]))), 48)
    side = min(side, max(example.size))
    corner = ((box[:2] + box[2:] - side) / 2).clip(
        0, np.maximum(np.subtract(example.size, side), 0)[::-1]
    )
    x, y = corner.round().astype(int).tolist()
    corners, score = (box - [x, y, x, y]).tolist(), float(shown.scores[slot])
    detection = Box(corners, int(shown.labels[slot]), Kind.BACKGROUND.key, score)
    jpeg = _jpeg(example, _CROP_SIDE, (x, y, x + side, y + side))
    return Picture(_name(example), (side, side), jpeg, [], [detection], Counter())


def _name(example: Example) -> str:
    return without_folders(example.place[1]) or "/".join(Path(example.name).parts[-2:])


def _jpeg(example: Example, side: int, window: tuple[int, int, int, int] | None = None) -> str:
    try:
        picture = load_picture(example).crop(window)
    except DataError:
        return ""  # a results file is scored without its images
    picture.thumbnail((side, side), Image.Resampling.BILINEAR)
    picture.save(content := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(content.getvalue()).decode()
