"""Matches detections to ground truth as COCO does, for all images and classes at once.

Only pairs that overlap enough are ever held, so the work does not grow with the number of classes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Example, Split
from hvd_detect.data.files.record_files import Record
from hvd_detect.data.outlines import to_rle
from hvd_detect.evaluation.predictions import Prediction

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MOST_PAIRS_AT_ONCE = 2**22


class Found(NamedTuple):
    """The detections that count, by image, then class, then falling score."""

    image: np.ndarray
    slots: np.ndarray  # in its image's `Prediction`
    labels: np.ndarray
    scores: np.ndarray
    ranks: np.ndarray  # among those of its image and class, from 0
    areas: np.ndarray


class Pairs(NamedTuple):
    """Each detection and object of one image and class whose IoU reaches the lowest threshold."""

    found: np.ndarray  # a row of `Found`
    objects: np.ndarray  # a row of the split's `Objects`
    ious: np.ndarray


class Outcomes(NamedTuple):
    of_detections: np.ndarray  # [detections, thresholds]: 1 for an object, -1 for an ignored one
    is_taken: np.ndarray  # [objects, thresholds]


def rank(predictions: Sequence[Prediction], limit: int, masks: bool) -> Found:
    counts = np.array([len(each.scores) for each in predictions], int)
    image = np.repeat(np.arange(len(counts)), counts)
    slots = _numbered_within(image)
    labels = np.concatenate([np.zeros(0, int), *(each.labels for each in predictions)]).astype(int)
    scores = np.concatenate([np.zeros(0), *(each.scores for each in predictions)])
    areas = np.concatenate([np.zeros(0), *(_areas(each, masks) for each in predictions)])
    order = np.lexsort((-scores, labels, image))
    ranks = _numbered_within(image[order] * (labels.max(initial=0) + 1) + labels[order])
    kept = order[ranks < limit]
    return Found(
        image[kept], slots[kept], labels[kept], scores[kept], ranks[ranks < limit], areas[kept]
    )


def crowds(split: Split, masks: bool) -> np.ndarray:
    """Among masks, an object that has only a box is a crowd that fills it."""
    objects = split.examples.objects
    if not masks:
        return objects.crowd
    lacking = ~objects.outline_keys.any(axis=1)
    if any(isinstance(image, Record) for image in split.examples.images):
        # A record's mask may turn out to be empty.
        lacking = np.array([not x for each in split.examples for x in each.outlines()], bool)
    return objects.crowd | lacking


def overlapping(
    split: Split, predictions: Sequence[Prediction], found: Found, is_crowd: np.ndarray, masks: bool
) -> Pairs:
    parts = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    objects, images = split.examples.objects, np.arange(len(predictions) + 1)
    rows, starts = np.searchsorted(found.image, images), np.searchsorted(objects.image, images)
    is_present = np.zeros(len(split.classes), bool)
    for image, prediction in enumerate(predictions):
        own = np.arange(starts[image], starts[image + 1])
        near = np.arange(rows[image], rows[image + 1])
        is_present[objects.labels[own]] = True
        near = near[is_present[found.labels[near]]]
        is_present[objects.labels[own]] = False
        if not (len(own) and len(near)):
            continue
        truths = _masks(split.examples[image]) if masks else _sized(objects.boxes[own])
        for chosen in in_parts(near, len(own)):
            slots = found.slots[chosen]
            shapes = (
                [prediction.masks[x] for x in slots] if masks else _sized(prediction.boxes[slots])
            )
            ious = coco_mask.iou(shapes, truths, is_crowd[own])
            is_same_class = found.labels[chosen][:, None] == objects.labels[own]
            first, second = np.nonzero(is_same_class & (ious >= IOU_THRESHOLDS[0]))
            parts.append(Pairs(chosen[first], own[second], ious[first, second]))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def match(found: Found, pairs: Pairs, is_crowd: np.ndarray, is_ignored: np.ndarray) -> Outcomes:
    """By falling score, each detection takes the free object that it overlaps most.

    It takes an ignored one only if there is no other. A crowd stays free.
    """
    outcomes = np.zeros((len(found.scores), len(IOU_THRESHOLDS)), np.int8)
    is_taken = np.zeros((len(is_crowd), len(IOU_THRESHOLDS)), bool)
    # Detections of one rank never compete. Of a detection's pairs, the last that is free wins.
    ranks = found.ranks[pairs.found]
    order = np.lexsort((pairs.objects, pairs.ious, ~is_ignored[pairs.objects], pairs.found, ranks))
    for rows in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1) if len(order) else ():
        detections, objects = pairs.found[rows], pairs.objects[rows]
        is_free = (pairs.ious[rows, None] >= IOU_THRESHOLDS) & ~is_taken[objects]
        starts = np.flatnonzero(np.diff(detections, prepend=-1))
        last = np.maximum.reduceat(np.where(is_free, np.arange(len(rows))[:, None], -1), starts)
        group, threshold = np.nonzero(last >= 0)
        taken = objects[last[group, threshold]]
        is_taken[taken, threshold] = ~is_crowd[taken]
        outcomes[detections[starts[group]], threshold] = np.where(is_ignored[taken], -1, 1)
    return Outcomes(outcomes, is_taken)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoUs: [n, 4] and [m, 4] -> [n, m]"""
    ious = coco_mask.iou(_sized(first), _sized(second), [0] * len(second))
    return np.reshape(ious, (len(first), len(second)))


def in_parts(rows: np.ndarray, objects: int) -> Iterator[np.ndarray]:
    """So few detections at a time that their pairs with those objects fit in memory."""
    size = _MOST_PAIRS_AT_ONCE // objects + 1
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _numbered_within(groups: np.ndarray) -> np.ndarray:
    """groups: sorted. Each element's place in its group."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _sized(boxes: np.ndarray) -> np.ndarray:
    """As x, y, width and height."""
    sized = boxes.astype(float)
    sized[:, 2:] -= sized[:, :2]
    return sized


def _areas(prediction: Prediction, masks: bool) -> np.ndarray:
    if masks:
        return np.array([coco_mask.area(each) for each in prediction.masks], float)
    return _sized(prediction.boxes)[:, 2:].prod(axis=1)


def _masks(example: Example) -> list[dict[str, Any]]:
    return [
        to_rle(outline, example.size)
        if outline
        else coco_mask.frPyObjects(box[None], *example.size)[0]
        for outline, box in zip(example.outlines(), _sized(example.boxes), strict=True)
    ]
