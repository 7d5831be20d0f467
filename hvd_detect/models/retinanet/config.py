"""RetinaNet's settings and its spec."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.config.values import extensible, setting
from hvd_detect.errors import InputError
from hvd_detect.models.one_stage.config import OneStageConfig
from hvd_detect.models.spec import ModelSpec, builder, keys_of, unread_by_pyramid


@dataclass(frozen=True)
class RetinaNetConfig(OneStageConfig):
    class_loss: Literal["focal"] | str = extensible("focal", "the classification loss")
    group_norm: bool = setting(True, "whether the towers have group norm")


class RetinaNetSpec(ModelSpec):
    defines: ClassVar = {"retinanet": RetinaNetConfig}

    def has_anchors(self, config: ModelConfig) -> bool:
        return True

    def unread_keys(self, config: ModelConfig) -> set[str]:
        retinanet: RetinaNetConfig = config.retinanet
        return keys_of("retinanet", *retinanet.unread_by_losses()) | unread_by_pyramid(config)

    def validate(self, config: Config) -> None:
        super().validate(config)
        retinanet: RetinaNetConfig = config.model.retinanet
        if not config.model.pyramid.enabled:
            raise InputError("RetinaNet needs model.pyramid.enabled=true.")
        if retinanet.background_iou > retinanet.object_iou:
            raise InputError("model.retinanet.background_iou must not be above its object_iou.")


RETINANET = RetinaNetSpec(
    "RetinaNet", builder("retinanet.model:RetinaNet"), sections=("pyramid", "anchors", "retinanet")
)
