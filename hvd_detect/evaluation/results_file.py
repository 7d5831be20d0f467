"""Scores a COCO results file. This needs neither a model nor TensorFlow."""

import shlex
from pathlib import Path
from typing import Any

from hvd_detect import console
from hvd_detect.data.dataset import check_masks
from hvd_detect.data.formats.layouts import scored_source
from hvd_detect.data.problems import stop_at_errors, warn_briefly
from hvd_detect.errors import InputError
from hvd_detect.evaluation.coco_scores import COCO_LIMIT
from hvd_detect.evaluation.detector_scores import score
from hvd_detect.evaluation.extras import NO_EXTRAS, Extras, Scored
from hvd_detect.evaluation.predictions import read_results
from hvd_detect.evaluation.tables import limit_warning


def score_results(
    results: Path, data: str, limit: int | None = None, extras: Extras = NO_EXTRAS
) -> dict[str, Any]:
    """Without a `limit`, it is COCO's; in a file of `predict`'s, every detection counts."""
    split = scored_source(data).read()
    stop_at_errors(split.problems, shlex.quote(data))
    if not len(split.examples):
        raise InputError(f"{split.source} lists no images.")
    warn_briefly(split.problems, split.source)
    predictions, has_boxes, has_masks, is_ours = read_results(results, split)
    limit = limit or max([COCO_LIMIT, *(len(each.scores) for each in predictions if is_ours)])
    if has_masks:
        stop_at_errors(split.problems, shlex.quote(data), masks=True)
        check_masks(split)
    if warning := limit_warning(split, limit, per_class=True):
        console.warn(warning)
    scores = {"kind": "val"} | score(split, predictions, limit, has_boxes, has_masks)
    return extras.produce(Scored(split, predictions, scores))
