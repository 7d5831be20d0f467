"""COCO's average precision and recall, by pycocotools."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hvd_detect.data.example import Split
from hvd_detect.data.outlines import to_rle
from hvd_detect.evaluation.predictions import Prediction

Entry = dict[str, Any]

COCO_LIMIT = 100
_SIZES = {"": 0, "_small": 1, "_medium": 2, "_large": 3}
# pycocotools has no flag for "ignore", but ignores what lies outside every range of area.
_IGNORED_AREA = -1.0


def score(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int = COCO_LIMIT,
    boxes: bool = True,
    masks: bool = False,
) -> dict[str, Any]:
    """Scores from 0 to 1, and under "classes" those of each class. Undefined ones are left out."""
    objects = split.examples.objects
    counts = np.bincount(objects.labels[~objects.ignored], minlength=len(split.classes))
    by_class = {name: {"objects": int(n)} for name, n in zip(split.classes, counts, strict=True)}
    scores: dict[str, Any] = {}
    for kind in (["bbox"] if boxes else []) + (["segm"] if masks else []):
        precision, recall = _accumulate(split, predictions, kind, limit)
        scores |= _means(kind, _overall(precision, recall))
        for label, name in enumerate(split.classes):
            of_class = precision[:, :, label, 0, -1]
            by_class[name] |= _means(kind, {"AP": of_class, "AP50": of_class[0]})
    return scores | {"classes": by_class}


def _overall(precision: np.ndarray, recall: np.ndarray) -> dict[str, np.ndarray]:
    """precision: [IoUs, recalls, classes, sizes, limits]; recall lacks the second axis."""
    return {
        **{f"AP{name}": precision[..., size, -1] for name, size in _SIZES.items()},
        "AP50": precision[0, ..., 0, -1],
        "AP75": precision[5, ..., 0, -1],
        "AR1": recall[..., 0, 0],
        "AR10": recall[..., 0, 1],
        **{f"AR{name}": recall[..., size, -1] for name, size in _SIZES.items()},
    }


def _means(kind: str, tables: dict[str, np.ndarray]) -> dict[str, Any]:
    defined = {name: table[table >= 0] for name, table in tables.items()}
    return {f"{kind}/{name}": float(each.mean()) for name, each in defined.items() if each.size}


def _accumulate(
    split: Split, predictions: Sequence[Prediction], kind: str, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth, found = (
            _index(split, _ground_truth(split, kind)),
            _index(split, _found(predictions, kind)),
        )
        scorer = COCOeval(ground_truth, found, kind)
        scorer.params.maxDets = [1, 10, limit]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"], scorer.eval["recall"]


def _index(split: Split, entries: Iterable[Entry]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": index, "height": example.size[0], "width": example.size[1]}
            for index, example in enumerate(split.examples)
        ],
        "categories": [{"id": label} for label in range(len(split.classes))],
        # Our own ids: pycocotools takes 0 for "unmatched", and mixes up repeated ones.
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


def _ground_truth(split: Split, kind: str) -> Iterator[Entry]:
    for index, example in enumerate(split.examples):
        outlines = example.outlines() if kind == "segm" else [None] * len(example.labels)
        for slot, outline in enumerate(outlines):
            entry = _entry(index, example.labels[slot], example.boxes[slot])
            entry["iscrowd"] = int(example.crowd[slot])
            entry["area"] = _IGNORED_AREA if example.difficult[slot] else example.areas[slot]
            if kind == "segm" and outline:
                entry["segmentation"] = to_rle(outline, example.size)
            elif kind == "segm":
                filled = coco_mask.frPyObjects(np.array([entry["bbox"]]), *example.size)[0]
                entry |= {"segmentation": filled, "iscrowd": 1}
            yield entry


def _found(predictions: Sequence[Prediction], kind: str) -> Iterator[Entry]:
    for index, prediction in enumerate(predictions):
        for slot, confidence in enumerate(prediction.scores.tolist()):
            entry = _entry(index, prediction.labels[slot], prediction.boxes[slot])
            entry |= {"score": confidence, "area": entry["bbox"][2] * entry["bbox"][3]}
            if kind == "segm":
                rle = prediction.masks[slot]
                entry |= {"segmentation": rle, "area": float(coco_mask.area(rle))}
            yield entry


def _entry(image: int, label: int, box: np.ndarray) -> Entry:
    x0, y0, x1, y1 = box.tolist()
    return {"image_id": image, "category_id": int(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
