"""The scores of a model's predictions, whatever its kind."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hvd_detect import console
from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.evaluation import coco_scores, elsewhere
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.tables import limit_warning
from hvd_detect.stored.checkpoints import State


def score_model(
    state: State, split: Split, predictions: Sequence[Prediction], in_background: bool = False
) -> dict[str, Any]:
    """The metrics follow from the model's targets."""
    if state.targets == "classes":
        return accuracy(split, predictions)
    limit = scoring_limit(state.config)
    score = elsewhere.score if in_background else coco_scores.score
    return score(split, predictions, limit, masks=state.targets == "masks")


def warn_of_limits(config: Config, split: Split, most_detections: int) -> None:
    """Says so if the model's limit, or else the scorer's, leaves objects that cannot be found."""
    of_scorer = partial(limit_warning, split, scoring_limit(config), per_class=True)
    if warning := limit_warning(split, most_detections) or of_scorer():
        console.warn(warning)


def scoring_limit(config: Config) -> int:
    """The most detections of one class that count in an image."""
    return config.scoring.limit or max(config.model.detections.limit, coco_scores.COCO_LIMIT)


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
