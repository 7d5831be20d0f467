"""The classifier's settings and its spec."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.config.values import extensible, fraction, setting
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.spec import ModelSpec, builder, keys_of


@dataclass(frozen=True)
class ClassifierConfig:
    dropout: float = setting(
        0.2, "the fraction of the features that is dropped in training", least=0, most=0.95
    )
    label_smoothing: float = fraction(
        0.0, "the fraction of each target that is spread over all classes"
    )
    class_loss: Literal["softmax"] | str = extensible("softmax", "the classification loss")


class ClassifierSpec(ModelSpec):
    defines: ClassVar = {"classifier": ClassifierConfig}
    zoo_heads = "slim"

    def unread_keys(self, config: ModelConfig) -> set[str]:
        return keys_of("detections", "nms_iou", "across_classes", "vote", "clip_first")

    def validate(self, config: Config) -> None:
        super().validate(config)
        least_side = backbone_of(config.model).least_classifier_side
        if least_side is None:
            return
        data = config.data
        shorter_side = min(data.size, data.short_side or data.size)
        if not data.stretch or shorter_side < least_side:
            raise InputError(
                f"as a classifier, {config.model.backbone} needs data.stretch=true and sides of "
                f"{least_side} px or more."
            )


CLASSIFIER = ClassifierSpec(
    "Classifier",
    builder("classifier.model:Classifier"),
    targets="classes",
    sections=("classifier",),
)
