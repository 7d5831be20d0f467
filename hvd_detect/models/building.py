"""From a model's settings to the model."""

from collections.abc import Callable

from hvd_detect.config.schema import ModelConfig
from hvd_detect.models.detector import Detector
from hvd_detect.models.faster_rcnn import FasterRcnn
from hvd_detect.models.parameters import Scope
from hvd_detect.models.retinanet import RetinaNet

_DETECTORS: dict[str, Callable[[Scope, ModelConfig, int, str], Detector]] = {
    "retinanet": RetinaNet,
    "faster_rcnn": FasterRcnn,
    "mask_rcnn": FasterRcnn,
}


def build_model(
    config: ModelConfig, classes: int, precision: str = "float32", seed: int = 0
) -> Detector:
    """A model with random weights."""
    return _DETECTORS[config.type](Scope(seed), config, classes, precision)
