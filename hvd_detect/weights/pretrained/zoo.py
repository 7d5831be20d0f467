"""Imports a folder of the Object Detection API's zoo: a pipeline.config and a checkpoint."""

from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.data.formats.label_map import distinct_label_maps, read_label_map
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.errors import InputError
from hvd_detect.models.model import build_model
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID, PEOPLE
from hvd_detect.weights.pretrained.source import ConvertedModel, PretrainedSource
from hvd_detect.weights.tensorflow.importing import import_zoo

if TYPE_CHECKING:
    from hvd_detect.od_api.zoo_model import Architecture

PIPELINE = "pipeline.config"


def convert_zoo(folder: Path, architecture: "Architecture") -> ConvertedModel:
    """Builds the model that the pipeline config describes, and reads its layers' tensors."""
    classes = _classes(folder, architecture)
    without_arrays = ConvertedModel(architecture.settings, classes, arrays={})
    config = PretrainedSource.of(str(folder), lambda: without_arrays).config
    model = build_model(config.model, len(classes))
    weights = import_zoo(model, str(folder), ids=list(classes))
    return without_arrays._replace(arrays=weights.arrays)


def _classes(folder: Path, architecture: "Architecture") -> dict[int, str]:
    """Returns the classes by id. A checkpoint has no names, but a label map beside it may."""
    label_maps = distinct_label_maps(sorted(map(str, folder.glob("*.pbtxt"))))
    if len(label_maps) > 1:
        raise InputError(
            f"{' and '.join(label_maps)} could each be the label map of the model in {folder}. "
            "Leave only the one that it was trained with."
        )
    if label_maps:
        label_map = read_label_map(label_maps[0])
        return {int(id): label_map.classes[label] for id, label in label_map.label_of_id.items()}
    has_cocos_keypoints = architecture.settings.get("model.keypoints.names") == tuple(COCO_SIGMAS)
    if architecture.classes == 1 and has_cocos_keypoints:
        return PEOPLE
    if architecture.classes == LAST_ID:
        return COCO
    return {id: str(id) for id in range(1, architecture.classes + 1)}
