"""The scores of a model's predictions, whatever its kind. This file loads without TensorFlow.

Run as a program, it is the subprocess in which a training has its predictions scored.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.data.keypoints import sigmas_of
from hvd_detect.data.tiles import tile_windows
from hvd_detect.errors import RunError
from hvd_detect.evaluation.advice import advice
from hvd_detect.evaluation.diagnosis import diagnose, lost_ap
from hvd_detect.evaluation.metrics.coco import COCO_LIMIT, coco_scores
from hvd_detect.evaluation.tables import limit_warning
from hvd_detect.evaluation.thresholds import best_thresholds
from hvd_detect.inference.prediction import Prediction
from hvd_detect.runs.checkpoints import State
from hvd_detect.system import console

_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


def score_model(
    state: State, split: Split, predictions: Sequence[Prediction], in_background: bool = False
) -> dict[str, Any]:
    """Scores predictions by the metrics that suit what the model has learnt."""
    if state.targets == "classes":
        return classifier_scores(split, predictions)
    sigmas: Sequence[float] = ()
    if state.targets == "keypoints":
        sigmas = sigmas_of(split.skeleton.names, state.config.scoring.sigmas)
    score = _detector_scores_in_subprocess if in_background else detector_scores
    return score(
        split=split,
        predictions=predictions,
        limit=scoring_limit(state.config, split),
        masks=state.targets == "masks",
        sigmas=sigmas,
    )


def classifier_scores(split: Split, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Returns the top-1 and top-5 accuracy, over the images whose class the model has."""
    objects = split.examples.objects
    truths = list(zip(objects.image.tolist(), objects.labels.tolist(), strict=True))

    def is_among_best(count: int) -> np.ndarray:
        return np.array([label in predictions[image].labels[:count] for image, label in truths])

    is_top1 = is_among_best(1)
    is_top5 = is_among_best(5)

    def accuracies(chosen: np.ndarray) -> dict[str, float]:
        if not chosen.any():
            return {}
        return {"top1": float(is_top1[chosen].mean()), "top5": float(is_top5[chosen].mean())}

    by_class = {}
    for label, name in enumerate(split.classes):
        in_class = objects.labels == label
        by_class[name] = {"objects": int(in_class.sum()), **accuracies(in_class)}
    return accuracies(objects.labels >= 0) | {"classes": by_class}


def detector_scores(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int,
    boxes: bool = True,
    masks: bool = False,
    sigmas: Sequence[float] = (),
) -> dict[str, Any]:
    """Returns COCO's scores, the best thresholds, and the AP that each kind of error costs."""
    scores = coco_scores(split, predictions, limit, boxes=boxes, masks=masks, sigmas=sigmas)
    if split.examples.objects.ignored.all() or not (boxes or masks):
        return scores
    diagnosis = diagnose(split, predictions, limit)
    overall, by_class = best_thresholds(split, diagnosis)
    for name, threshold in zip(split.classes, by_class, strict=True):
        scores["classes"][name] |= threshold
    errors = lost_ap(split, diagnosis)
    return scores | overall | {"errors": errors, "advice": advice(errors)}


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


def _most_tiles(config: Config, split: Split) -> int:
    sizes = np.unique(split.examples.sizes, axis=0).tolist()
    return max((len(tile_windows(size, config.data)) for size in sizes), default=1)


def _detector_scores_in_subprocess(**arguments: Any) -> dict[str, Any]:
    """Calls `detector_scores` in a subprocess, since a thread would keep the GIL from training.

    `multiprocessing` is not used: to fork is unsafe under MPI and CUDA, and to spawn would run a
    user's script a second time.
    """
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        input=pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL),
        capture_output=True,
        # In a session of its own, the subprocess is spared a Ctrl-C that has the job save.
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
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    arguments = pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(detector_scores(**arguments)))


if __name__ == "__main__":
    _serve_as_subprocess()
