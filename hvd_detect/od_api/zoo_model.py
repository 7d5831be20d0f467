"""The model that a zoo's pipeline config describes, without the job that trained it."""

from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline

_KEPT = ("model.", "data.size", "data.short_side", "data.stretch", "data.resize.")
# These belong to a training.
_DROPPED = ("model.init_from", "model.norm", "model.frozen_stages", "model.quantisation.")


class Architecture(NamedTuple):
    """A model, as its pipeline config describes it."""

    settings: Settings  # the model's settings, and the size of its images
    classes: int  # the pipeline's num_classes


def read_architecture(path: Path) -> Architecture:
    pipeline = read_pipeline(path)
    given = {"model.init_from": str(path.parent), "model.norm": "frozen"}
    settings = translate_pipeline(pipeline, str(path), given).settings
    kept = {k: v for k, v in settings.items() if k.startswith(_KEPT) and not k.startswith(_DROPPED)}
    # TensorFlow 1's archives were packed for serving, with a threshold of 0.3. That would cut the
    # precision-recall curve short, here and in each run that starts from the model.
    kept["model.detections.min_score"] = 0.0
    model = getattr(pipeline.model, pipeline.model.WhichOneof("choice"))
    if kept.get("model.keypoints.names") == tuple(COCO_SIGMAS):
        kept["model.keypoints.labels"] = (0,)  # COCO's first class is its people
    return Architecture(kept, model.num_classes)
