"""Scores a COCO results file. This needs neither a model nor TensorFlow."""

import shlex
from pathlib import Path
from typing import Any

from hvd_detect import console
from hvd_detect.data.dataset import check_masks
from hvd_detect.data.formats.layouts import scored_source
from hvd_detect.data.problems import stop_at_errors, warn_briefly
from hvd_detect.errors import InputError
from hvd_detect.evaluation.coco_scores import score
from hvd_detect.evaluation.extras import NO_EXTRAS, Extras
from hvd_detect.evaluation.predictions import read_results
from hvd_detect.evaluation.tables import limit_warning


def score_results(
    results: Path, data: str, limit: int, extras: Extras = NO_EXTRAS
) -> dict[str, Any]:
    split = scored_source(data).read()
    stop_at_errors(split.problems, shlex.quote(data))
    if not len(split.examples):
        raise InputError(f"{split.source} lists no images.")
    warn_briefly(split.problems, split.source)
    predictions, has_boxes, has_masks = read_results(results, split)
    if has_masks:
        stop_at_errors(split.problems, shlex.quote(data), masks=True)
        check_masks(split)
    if warning := limit_warning(split, limit, per_class=True):
        console.warn(warning)
    scores = score(split, predictions, limit, has_boxes, has_masks)
    return {"kind": "val"} | extras.produce(split, predictions) | scores
