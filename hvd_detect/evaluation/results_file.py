"""Scores a COCO results file. This needs neither a model nor TensorFlow."""

import shlex
from pathlib import Path
from typing import Any

from hvd_detect.config.loading import Settings
from hvd_detect.data.dataset import check_masks
from hvd_detect.data.files.text_files import start_of
from hvd_detect.data.formats.layouts import scored_source
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.keypoints import sigmas_of
from hvd_detect.data.problems import stop_at_errors, warn_briefly
from hvd_detect.errors import InputError
from hvd_detect.evaluation.detector_scores import score
from hvd_detect.evaluation.extras import NO_EXTRAS, Extras, Scored
from hvd_detect.evaluation.metrics.coco import COCO_LIMIT
from hvd_detect.evaluation.predictions import read_results
from hvd_detect.evaluation.tables import limit_warning
from hvd_detect.system import console


def score_results(
    results: Path,
    data: str,
    limit: int | None = None,
    extras: Extras = NO_EXTRAS,
    settings: Settings | None = None,
) -> dict[str, Any]:
    """Without a `limit`, it is COCO's; in a file of `predict`'s, every detection counts."""
    settings = settings or {}
    split = scored_source(data, ReadOptions(keypoints=_has_keypoints(results))).read()
    stop_at_errors(split.problems, shlex.quote(data))
    if not len(split.examples):
        raise InputError(f"{split.source} lists no images.")
    warn_briefly(split.problems, split.source)
    predictions, has_boxes, has_masks, has_keypoints, is_ours = read_results(results, split)
    limit = limit or max([COCO_LIMIT, *(len(each.scores) for each in predictions if is_ours)])
    stop_at_errors(split.problems, shlex.quote(data), has_masks, has_keypoints)
    sigmas = (
        sigmas_of(split.skeleton.names, settings.get("scoring.sigmas")) if has_keypoints else ()
    )
    if has_masks:
        check_masks(split)
    if warning := limit_warning(split, limit, per_class=True):
        console.warn(warning)
    scores = {"kind": "val"} | score(split, predictions, limit, has_boxes, has_masks, sigmas)
    return extras.produce(Scored(split, predictions, scores))


def _has_keypoints(results: Path) -> bool:
    """A pipe can be read only once, so one is not looked into."""
    return results.is_file() and '"keypoints"' in start_of(results)
