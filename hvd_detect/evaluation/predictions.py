"""What was found in an image, and COCO's results format."""

import math
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import (
    ENTRY_FAULTS,
    corners,
    entry_error,
    identifier,
    read_json,
)
from hvd_detect.data.outlines import read_outline, to_rle
from hvd_detect.errors import InputError
from hvd_detect.evaluation.named_results import with_ids


class Prediction(NamedTuple):
    """One image's detections, in the original image's pixels."""

    boxes: np.ndarray  # [detections, 4]
    scores: np.ndarray  # [detections]
    labels: np.ndarray  # [detections]
    masks: list[dict[str, Any]]  # one compressed RLE per detection, or none at all
    keypoints: np.ndarray | None = None  # [detections, keypoints, 3]: x, y and a score

    def where(self, chosen: np.ndarray) -> "Prediction":
        """chosen: indices, or a bool for each detection."""
        rows = np.arange(len(self.scores))[chosen]
        masks = [self.masks[row] for row in rows] if self.masks else []
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return Prediction(self.boxes[rows], self.scores[rows], self.labels[rows], masks, keypoints)


class Results(NamedTuple):
    predictions: list[Prediction]  # one per example of the split
    has_boxes: bool
    has_masks: bool
    has_keypoints: bool
    is_from_predict: bool = False


def read_results(path: Path, split: Split) -> Results:
    rows = _Rows(path, split)
    entries = read_json(path, rows.take)
    if not isinstance(entries, list) or any(not isinstance(x, dict | _Taken) for x in entries):
        raise InputError(
            f"{path} is not a COCO results file: that is a list of "
            '{"image_id", "category_id", "score", and "bbox" or "segmentation"}.'
        )
    if entries and all(isinstance(x, dict) and "file_name" in x for x in entries):
        for index, entry in with_ids(entries, path, split):
            rows.take(entry, index)
        return rows.finish()._replace(is_from_predict=True)
    # What was not taken lacks an image_id.
    for index, entry in enumerate(entries):
        if isinstance(entry, dict):
            raise entry_error(path, "result", index, KeyError("image_id"))
    return rows.finish()


class _Taken:
    """Stands for a result that is stored."""


class _Rows:
    """Packs results as the parser goes, since millions would take gigabytes as dictionaries."""

    def __init__(self, path: Path, split: Split) -> None:
        self._path, self._split, self._taken = path, split, _Taken()
        self._index_of_id = {id: index for index, id in enumerate(split.examples.ids)}
        self._wholes, self._reals = array("q"), array("d")
        self._masks: list[dict[str, Any] | None] = []
        self._keypoints: list[np.ndarray] = []
        self._has_boxes = False
        self._fault: InputError | None = None

    def take(self, entry: dict[str, Any], index: int | None = None) -> object:
        if "image_id" not in entry:
            return entry
        try:
            self._add(entry)
        except ENTRY_FAULTS as error:
            # A file of another kind is told so, which shows only at its end.
            index = len(self._masks) if index is None else index
            self._fault = self._fault or entry_error(self._path, "result", index, error)
        return self._taken

    def _add(self, entry: dict[str, Any]) -> None:
        image_id, category = identifier(entry["image_id"]), identifier(entry["category_id"])
        if (image := self._index_of_id.get(image_id)) is None:
            raise ValueError(f"image {image_id} is not in {self._split.source}")
        if (label := self._split.label_of_id.get(category)) is None:
            raise ValueError(f"category {category} is not in {self._split.source}")
        if not math.isfinite(score := float(entry["score"])):
            raise ValueError(f"the score is {score}")
        rle = None
        if segmentation := entry.get("segmentation"):
            height, width = self._split.examples.sizes[image].tolist()
            if (outline := read_outline(segmentation, (height, width))) is None:
                raise ValueError("the segmentation is empty")
            rle = to_rle(outline, (height, width))
        points = self._read_keypoints(entry)
        if is_boxed := entry.get("bbox") or not (rle or len(points)):
            box = corners(entry["bbox"])
        elif rle:
            box = corners(coco_mask.toBbox(rle).tolist())
        else:
            box = corners([*points[:, :2].min(axis=0), *np.ptp(points[:, :2], axis=0)])
        self._keypoints += [points] if len(points) else []
        self._has_boxes |= bool(is_boxed)
        self._wholes.extend((image, label))
        self._reals.extend((*box, score))
        self._masks.append(rle)

    def _read_keypoints(self, entry: dict[str, Any]) -> np.ndarray:
        """They count only where the data has some."""
        count = len(self._split.skeleton.names)
        if not (count and entry.get("keypoints")):
            return np.zeros((0, 3))
        values = np.array(list(map(float, entry["keypoints"])))
        if len(values) != 3 * count or not np.isfinite(values).all():
            raise ValueError(f"keypoints must be x, y and a score for each of the data's {count}")
        return values.reshape(count, 3)

    def finish(self) -> Results:
        if self._fault:
            raise self._fault
        if (has_masks := any(self._masks)) and None in self._masks:
            raise entry_error(
                self._path, "result", self._masks.index(None), KeyError("segmentation")
            )
        if 0 < len(self._keypoints) < len(self._masks):
            raise InputError(f"{self._path}: only some results have keypoints. Give them to all.")
        keypoints = np.array(self._keypoints) if self._keypoints else None
        wholes, reals = np.reshape(self._wholes, (-1, 2)), np.reshape(self._reals, (-1, 5))
        order = np.argsort(wholes[:, 0], kind="stable")
        ends = np.searchsorted(wholes[order, 0], np.arange(1, len(self._split.examples)))
        predictions = [
            Prediction(
                reals[rows, :4],
                reals[rows, 4],
                wholes[rows, 1],
                [self._masks[row] or {} for row in rows] if has_masks else [],
                None if keypoints is None else keypoints[rows],
            )
            for rows in np.split(order, ends)
        ]
        has_boxes = self._has_boxes or not (has_masks or self._keypoints)
        return Results(predictions, has_boxes, has_masks, bool(self._keypoints))
