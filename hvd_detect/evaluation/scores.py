"""The scores of a model's predictions, whatever its kind. This file loads without TensorFlow.

Run as a program, it is the subprocess in which a training has its predictions scored.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.data.keypoints import sigmas_of
from hvd_detect.data.tiles import tile_windows
from hvd_detect.errors import RunError
from hvd_detect.evaluation.advice import USUAL_FACTS, RunFacts, advice
from hvd_detect.evaluation.diagnosis import Diagnosis, diagnose, lost_ap
from hvd_detect.evaluation.metrics.accuracy import accuracy_rescorer, accuracy_scores
from hvd_detect.evaluation.metrics.coco import COCO_LIMIT, coco_rescorer, coco_scores
from hvd_detect.evaluation.metrics.intervals import Rescorer
from hvd_detect.evaluation.metrics.matching import only_labelled
from hvd_detect.evaluation.tables import limit_warning
from hvd_detect.evaluation.thresholds import at_threshold, best_thresholds
from hvd_detect.inference.prediction import Prediction
from hvd_detect.models.registry import SPECS
from hvd_detect.runs.checkpoints import State
from hvd_detect.runs.folder import noise
from hvd_detect.system import console
from hvd_detect.system.child_processes import die_with_parent, sparing_children

# These are given only for the whole split, and not again without its twins.
_ANALYSES = "classes", "errors", "advice", "best_threshold", "best_f1"

_Scores = dict[str, Any]


def score_model(
    state: State,
    split: Split,
    predictions: Sequence[Prediction],
    in_background: bool = False,
    threshold: float | None = None,
) -> _Scores:
    """Scores predictions by the metrics that suit what the model has learnt.

    Precision, recall and F1 are those at `threshold`, or else at the best one on this split.
    """
    if state.targets == "classes":
        return classifier_scores(split, predictions)
    score = _detector_scores_in_subprocess if in_background else detector_scores
    return score(
        split=split,
        predictions=predictions,
        limit=scoring_limit(state.config, split),
        masks=state.targets == "masks",
        sigmas=_sigmas(state, split),
        threshold=threshold,
        facts=_facts(state.config),
    )


def model_rescorer(state: State, split: Split, predictions: Sequence[Prediction]) -> Rescorer:
    """Returns a function that gives the model's headline scores on resamples of the split."""
    if state.targets == "classes":
        return accuracy_rescorer(split, predictions)
    return coco_rescorer(
        split=split,
        predictions=only_labelled(split, predictions),
        limit=scoring_limit(state.config, split),
        masks=state.targets == "masks",
        sigmas=_sigmas(state, split),
    )


def classifier_scores(split: Split, predictions: Sequence[Prediction]) -> _Scores:
    """Returns the top-1 and top-5 accuracy."""
    scores = accuracy_scores(split, predictions)
    return _with_twins_apart(scores, split, predictions, accuracy_scores)


def detector_scores(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int,
    boxes: bool = True,
    masks: bool = False,
    sigmas: Sequence[float] = (),
    threshold: float | None = None,
    facts: RunFacts = USUAL_FACTS,
) -> _Scores:
    """Returns COCO's scores, those at a threshold, and the AP that each kind of error costs."""
    predictions = only_labelled(split, predictions)
    coco = partial(coco_scores, limit=limit, boxes=boxes, masks=masks, sigmas=sigmas)
    scores = coco(split, predictions)
    if (boxes or masks) and not split.examples.objects.ignored.all():
        diagnosis = diagnose(split, predictions, limit)
        _add_operating_points(scores, split, diagnosis, threshold)
        errors = lost_ap(split, diagnosis)
        of_ap50 = noise(scores, "bbox/AP50" if boxes else "segm/AP50")
        scores |= {"errors": errors, "advice": advice(errors, of_ap50, split, diagnosis, facts)}

    def score_part(part: Split, found: Sequence[Prediction]) -> _Scores:
        of_part = coco(part, found)
        if "threshold" in scores:
            overall, _ = at_threshold(part, diagnose(part, found, limit), scores["threshold"])
            of_part |= overall
        return of_part

    return _with_twins_apart(scores, split, predictions, score_part)


def skipped_images(given: Split, scored: Split) -> _Scores:
    """Counts and names the images of a split that could not be read, and so were not scored."""
    scored_ids = set(scored.examples.ids)
    rows = [row for row, id in enumerate(given.examples.ids) if id not in scored_ids]
    names = [given.examples[row].name for row in rows]
    return {"skipped_images": len(names), "skipped_files": names}


def warn_of_limits(config: Config, split: Split, most_detections: int) -> None:
    """Warns if the model's limit for a tile, or else the scorer's, leaves objects unfound."""
    warning = limit_warning(split, most_detections * _most_tiles(config, split))
    if not warning:
        warning = limit_warning(split, scoring_limit(config, split), per_class=True)
    if warning:
        console.warn(warning)


def scoring_limit(config: Config, split: Split) -> int:
    """Returns how many detections of one class count in an image."""
    of_model = config.model.detections.limit * _most_tiles(config, split)
    return config.scoring.limit or max(of_model, COCO_LIMIT)


def _add_operating_points(
    scores: _Scores, split: Split, diagnosis: Diagnosis, threshold: float | None
) -> None:
    """Adds precision, recall and F1, at that threshold or else at the best ones."""
    overall, by_class = best_thresholds(split, diagnosis)
    if threshold is not None:
        if overall:
            scores |= {"best_threshold": overall["threshold"], "best_f1": overall["f1"]}
        overall, by_class = at_threshold(split, diagnosis, threshold)
    scores |= overall
    for name, point in zip(split.classes, by_class, strict=True):
        scores["classes"][name] |= point


def _with_twins_apart(
    scores: _Scores,
    split: Split,
    predictions: Sequence[Prediction],
    score_part: Callable[[Split, Sequence[Prediction]], _Scores],
) -> _Scores:
    """Counts the images and those with a twin in training, and adds the scores of the others."""
    scores = scores | {"scored_images": len(split.examples)}
    has_twin = split.has_twin_in_training
    if has_twin is None:
        return scores
    others = np.flatnonzero(~has_twin).tolist()
    of_others: _Scores = {}
    if not has_twin.any():
        of_others = scores
    elif others:
        of_others = score_part(split.where(~has_twin), [predictions[image] for image in others])
    without_twins = {key: value for key, value in of_others.items() if key not in _ANALYSES}
    without_twins["scored_images"] = len(others)
    return scores | {"twins": int(has_twin.sum()), "without_twins": without_twins}


def _sigmas(state: State, split: Split) -> Sequence[float]:
    if state.targets != "keypoints":
        return ()
    return sigmas_of(split.skeleton.names, state.config.scoring.sigmas)


def _facts(config: Config) -> RunFacts:
    # A user's own spec is not looked up, since an export is scored without its module.
    spec = SPECS.get(config.model.type)
    return RunFacts(
        size=config.data.size,
        tile=config.data.tile or None,
        has_nms=not spec or "detections.nms_iou" not in spec.unread_keys(config.model),
        repeats_rare_classes=config.data.repeat_below > 0,
    )


def _most_tiles(config: Config, split: Split) -> int:
    sizes = np.unique(split.examples.sizes, axis=0).tolist()
    return max((len(tile_windows(size, config.data)) for size in sizes), default=1)


def _detector_scores_in_subprocess(**arguments: Any) -> dict[str, Any]:
    """Calls `detector_scores` in a subprocess, since a thread would keep the GIL from training.

    `multiprocessing` is not used: to fork is unsafe under MPI and CUDA, and to spawn would run a
    user's script a second time.
    """
    with sparing_children():
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            input=pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL),
            capture_output=True,
            start_new_session=True,
        )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or "Is the host out of memory?"
        raise RunError(
            f"scoring ended with status {done.returncode}. {cause}\nRun the same command to "
            "resume, or add train.eval_every=0 to go on without scores."
        )
    return pickle.loads(done.stdout)


def _serve_as_subprocess() -> None:
    # The subprocess must not outlive a training that is killed.
    die_with_parent()
    arguments = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(detector_scores(**arguments)))


if __name__ == "__main__":
    _serve_as_subprocess()
