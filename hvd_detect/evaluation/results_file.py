"""Scores a COCO results file. This needs neither a model nor TensorFlow."""

from pathlib import Path
from typing import Any

from hvd_detect import console
from hvd_detect.data.dataset import check_masks, read_for_scoring, report_mended
from hvd_detect.errors import InputError
from hvd_detect.evaluation.coco_scores import score
from hvd_detect.evaluation.predictions import read_results
from hvd_detect.evaluation.tables import limit_warning


def score_results(results: Path, data: str, limit: int) -> dict[str, Any]:
    split = read_for_scoring(data)
    if not split.examples:
        raise InputError(f"{split.source} lists no images.")
    report_mended(split)
    predictions, has_boxes, has_masks = read_results(results, split)
    if has_masks:
        check_masks(split)
    if warning := limit_warning(split, limit, per_class=True):
        console.warn(warning)
    return {"kind": "val", **score(split, predictions, limit, has_boxes, has_masks)}
