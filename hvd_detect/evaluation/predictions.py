"""What was found in an image, and COCO's results format."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.formats.json_files import corners, identifier, read_json, reading
from hvd_detect.data.outlines import read_outline, to_rle
from hvd_detect.errors import InputError


class Prediction(NamedTuple):
    """One image's detections, in the original image's pixels."""

    boxes: np.ndarray  # [detections, 4]
    scores: np.ndarray  # [detections]
    labels: np.ndarray  # [detections]
    masks: list[dict[str, Any]]  # one compressed RLE per detection, or none at all


class Results(NamedTuple):
    predictions: list[Prediction]  # one per example of the split
    has_boxes: bool
    has_masks: bool


def read_results(path: Path, split: Split) -> Results:
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{path} is not a COCO results file: that is a list of "
            '{"image_id", "category_id", "score", and "bbox" or "segmentation"}.'
        )
    has_masks = any(entry.get("segmentation") for entry in entries)
    has_boxes = not has_masks or any(entry.get("bbox") for entry in entries)
    sizes = {example.id: example.size for example in split.examples}
    rows: dict[str, list[tuple[Any, ...]]] = {image_id: [] for image_id in sizes}
    for index, entry in enumerate(entries):
        with reading(path, "result", index):
            image_id, category = identifier(entry["image_id"]), identifier(entry["category_id"])
            if image_id not in sizes:
                raise ValueError(f"image {image_id} is not in {split.source}")
            if category not in split.label_of_id:
                raise ValueError(f"category {category} is not in {split.source}")
            if not math.isfinite(score := float(entry["score"])):
                raise ValueError(f"the score is {score}")
            rle = None
            if has_masks:
                outline = read_outline(entry["segmentation"], sizes[image_id])
                if outline is None:
                    raise ValueError("the segmentation is empty")
                rle = to_rle(outline, sizes[image_id])
            box = corners(entry["bbox"] if has_boxes else coco_mask.toBbox(rle).tolist())
            rows[image_id].append((box, score, split.label_of_id[category], rle))
    predictions = [
        Prediction(
            np.array([row[0] for row in found]).reshape(-1, 4),
            np.array([row[1] for row in found]),
            np.array([row[2] for row in found], int),
            [row[3] for row in found if has_masks],
        )
        for found in (rows[example.id] for example in split.examples)
    ]
    return Results(predictions, has_boxes, has_masks)
