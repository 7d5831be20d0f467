"""Imports a folder of the Object Detection API's zoo: a pipeline.config and a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.formats.label_map import distinct_label_maps, read_label_map
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.errors import InputError
from hvd_detect.models.model import build_model
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID, PEOPLE
from hvd_detect.weights.pretrained.published import ConvertedModel, PretrainedSource
from hvd_detect.weights.tensorflow.importing import import_zoo

PIPELINE = "pipeline.config"


class Architecture(NamedTuple):
    settings: Settings  # of the model, and the size of its images
    classes: int


# Pipeline configs are for `legacy` to read, and the commands hand its reader down.
PipelineReader = Callable[[Path], Architecture]


def convert_zoo(folder: Path, architecture: Architecture) -> ConvertedModel:
    classes = _classes(folder, architecture)
    described = ConvertedModel(architecture.settings, classes, {})
    model = build_model(
        PretrainedSource.of(str(folder), lambda: described).config.model, len(classes)
    )
    return described._replace(arrays=import_zoo(model, str(folder), list(classes)).arrays)


def _classes(folder: Path, architecture: Architecture) -> dict[int, str]:
    """A checkpoint has no names. A label map beside it gives them."""
    label_maps = distinct_label_maps(sorted(map(str, folder.glob("*.pbtxt"))))
    if len(label_maps) > 1:
        raise InputError(
            f"{' and '.join(label_maps)} could each be the label map of the model in {folder}. "
            "Leave only the one that it was trained with."
        )
    if label_maps:
        label_map = read_label_map(label_maps[0])
        return {int(id): label_map.classes[label] for id, label in label_map.label_of_id.items()}
    count, keypoints = architecture.classes, architecture.settings.get("model.keypoints.names")
    if count == 1 and keypoints == tuple(COCO_SIGMAS):
        return PEOPLE
    return COCO if count == LAST_ID else {id: str(id) for id in range(1, count + 1)}
