"""Reads the model that a zoo's pipeline config describes, without the job that trained it."""

from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline

# The keys that start so describe the model and its input, except for those of a training.
_MODEL_KEYS = ("model.", "data.size", "data.short_side", "data.stretch", "data.resize.")
_TRAINING_KEYS = ("model.init_from", "model.norm", "model.frozen_stages", "model.quantisation.")


class Architecture(NamedTuple):
    """A model, as its pipeline config describes it."""

    settings: Settings  # the model's settings, and the size of its images
    classes: int  # the pipeline's num_classes


def read_architecture(path: Path) -> Architecture:
    pipeline = read_pipeline(path)
    overrides = {"model.init_from": str(path.parent), "model.norm": "frozen"}
    job = translate_pipeline(pipeline, str(path), overrides)
    settings = {
        key: value
        for key, value in job.settings.items()
        if key.startswith(_MODEL_KEYS) and not key.startswith(_TRAINING_KEYS)
    }
    # TensorFlow 1's archives were packed for serving, with a threshold of 0.3. That would cut the
    # precision-recall curve short, here and in each run that starts from the model.
    settings["model.detections.min_score"] = 0.0
    if settings.get("model.keypoints.names") == tuple(COCO_SIGMAS):
        settings["model.keypoints.labels"] = (0,)  # COCO's first class is its people
    model = getattr(pipeline.model, pipeline.model.WhichOneof("choice"))
    return Architecture(settings, model.num_classes)
