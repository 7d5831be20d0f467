"""The scores of a model's predictions, whatever its kind."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.data.keypoints import sigmas_of
from hvd_detect.data.tiles import tile_windows
from hvd_detect.evaluation import detector_scores, elsewhere
from hvd_detect.evaluation.metrics import coco as coco_scores
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.tables import limit_warning
from hvd_detect.runs.checkpoints import State
from hvd_detect.system import console


def score_model(
    state: State, split: Split, predictions: Sequence[Prediction], in_background: bool = False
) -> dict[str, Any]:
    """The metrics follow from the model's targets."""
    if state.targets == "classes":
        return accuracy(split, predictions)
    limit = scoring_limit(state.config, split)
    score = elsewhere.score if in_background else detector_scores.score
    sigmas = (
        sigmas_of(split.skeleton.names, state.config.scoring.sigmas)
        if state.targets == "keypoints"
        else []
    )
    return score(split, predictions, limit, masks=state.targets == "masks", sigmas=sigmas)


def warn_of_limits(config: Config, split: Split, most_detections: int) -> None:
    """Says so if the model's limit, or else the scorer's, leaves objects that cannot be found."""
    of_scorer = partial(limit_warning, split, scoring_limit(config, split), per_class=True)
    most_detections *= _most_tiles(config, split)
    if warning := limit_warning(split, most_detections) or of_scorer():
        console.warn(warning)


def scoring_limit(config: Config, split: Split) -> int:
    """The most detections of one class that count in an image."""
    of_model = config.model.detections.limit * _most_tiles(config, split)
    return config.scoring.limit or max(of_model, coco_scores.COCO_LIMIT)


def _most_tiles(config: Config, split: Split) -> int:
    sizes = np.unique(split.examples.sizes, axis=0).tolist()
    return max((len(tile_windows(size, config.data)) for size in sizes), default=1)


def accuracy(split: Split, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Top-1 and top-5, over the images whose class the model has."""
    objects = split.examples.objects
    pairs = list(zip(objects.image.tolist(), objects.labels.tolist(), strict=True))
    hits = {
        f"top{k}": np.array([label in predictions[image].labels[:k] for image, label in pairs])
        for k in (1, 5)
    }

    def means(chosen: np.ndarray) -> dict[str, float]:
        return {key: float(each[chosen].mean()) for key, each in hits.items() if chosen.any()}

    by_class = {
        name: {"objects": int((in_class := objects.labels == label).sum()), **means(in_class)}
        for label, name in enumerate(split.classes)
    }
    return means(objects.labels >= 0) | {"classes": by_class}
