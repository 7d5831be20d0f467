"""What every detector offers to training and to evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.models.backbones.resnet import ResNet
from hvd_detect.models.detections import Detections
from hvd_detect.models.parameters import Scope


class Losses(NamedTuple):
    """Every tensor is [images], and no image's value depends on another image."""

    terms: dict[str, tf.Tensor]
    # Their means over the global batch come back to `observe`.
    statistics: dict[str, tf.Tensor]


class Detector(ABC):
    # The layers whose shapes follow the list of classes, as prefixes of variable names.
    class_layers: tuple[str, ...]

    def __init__(self, scope: Scope, config: ModelConfig, precision: str) -> None:
        assert config.norm != "auto" and config.frozen_stages != "auto", "resolve these first"
        self.variables = scope.variables
        self.precision = precision
        self.backbone = ResNet(
            scope.child("backbone"),
            config.backbone,
            config.backbone_width,
            config.norm,
            config.frozen_stages,
        )

    @abstractmethod
    def losses(self, batch: Batch) -> Losses:
        """Has static shapes, and compiles under XLA."""

    @abstractmethod
    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        """images: [images, height, width, 3], uint8; sizes: [images, 2], before padding."""

    def observe(self, statistics: Mapping[str, tf.Tensor]) -> None:  # noqa: B027
        """Called once per step, after the all-reduce."""
