"""CenterNet's settings and its specs."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from hvd_detect.config.model_schema import ModelConfig, NormKind
from hvd_detect.config.values import setting
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of
from hvd_detect.models.spec import ModelSpec, builder, keys_of, resolve_norm, unread_without_nms


@dataclass(frozen=True)
class CenterNetConfig:
    neck: Literal["fpn", "deconvolution"] = setting(
        "fpn", "the neck that brings the backbone's maps to stride 4; an hourglass needs none"
    )
    neck_widths: tuple[int, int, int] = setting(
        (256, 128, 64), "the neck's channels at strides 16, 8 and 4", least=8
    )
    separable_neck: bool = setting(False, "whether the fpn neck's 3x3 convolutions are separable")
    norm: NormKind = setting(
        "auto", "the neck's norm; auto is model.norm, or group if that is frozen"
    )
    head_width: int = setting(256, "the channels of each head's hidden layer", least=8)
    separable_heads: bool = setting(False, "whether the heads' hidden layers are separable")
    peak_iou: float = setting(
        0.7,
        "the IoU that sets the radius of a centre's peak; larger is narrower",
        above=0,
        most=0.99,
    )
    focal_gamma: float = setting(2.0, "the exponent of the focal loss", least=1)
    penalty_power: float = setting(
        4.0,
        "the exponent that lowers the loss of cells near a peak; larger lowers it more",
        least=1,
    )
    class_weight: float = setting(1.0, "the weight of the centre heatmaps' loss", least=0)
    size_weight: float = setting(0.1, "the weight of the sizes' L1 loss, in cells", least=0)
    offset_weight: float = setting(1.0, "the weight of the offsets' L1 loss", least=0)
    giou_weight: float = setting(
        0.0, "the weight of the boxes' GIoU loss, on the cells of each peak", least=0
    )
    keypoint_weights: tuple[float, float, float] = setting(
        (1.0, 1.0, 0.1),
        "the weights of the losses of the keypoints' heatmaps, offsets and regression",
        least=0,
    )
    keypoint_spreads: tuple[float, ...] | None = setting(
        None, "a factor for each keypoint on the width of its peak", above=0
    )
    offset_radius: int = setting(
        1, "the radius, in cells, within which a keypoint's offset is learnt", least=0, most=8
    )
    offset_per_keypoint: bool = setting(
        True, "whether each keypoint has its own map of offsets, or all share one", od_api=True
    )


class CenterNetSpec(ModelSpec):
    defines: ClassVar = {"centernet": CenterNetConfig}
    zoo_heads = "centernet"

    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"centernet.norm": config.centernet.norm}

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        return "centres"

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        adam = {"optimizer.type": "adamw", "optimizer.learning_rate": 2e-4}
        return super().fine_tuning(config) | adam

    def unread_keys(self, config: ModelConfig) -> set[str]:
        unread = unread_without_nms(config)
        if backbone_of(config).has_one_map:
            unread |= keys_of("centernet", "neck", "neck_widths", "separable_neck")
        if config.centernet.neck == "deconvolution":
            unread.add("centernet.separable_neck")
        if self.targets != "keypoints":
            unread |= keys_of("centernet", "keypoint_weights", "keypoint_spreads")
            unread |= keys_of("centernet", "offset_radius", "offset_per_keypoint")
            unread.add("keypoints")
        return unread

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return resolve_norm("centernet", config, source)


CENTERNET = CenterNetSpec(
    "CenterNet", builder("centernet.model:CenterNet"), sections=("centernet", "keypoints")
)
KEYPOINT_CENTERNET = replace(CENTERNET, title="CenterNet with keypoints", targets="keypoints")
