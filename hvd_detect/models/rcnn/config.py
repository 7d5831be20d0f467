"""The settings and the specs of the two-stage detectors."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from hvd_detect.config.model_schema import BoxLoss, MatchBest, ModelConfig, Pooling
from hvd_detect.config.schema import Config
from hvd_detect.config.values import Auto, extensible, fraction, setting
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of
from hvd_detect.models.spec import (
    NOT_LITERT,
    ModelSpec,
    builder,
    keys_of,
    other_keys,
    unread_by_pyramid,
)


@dataclass(frozen=True)
class RpnConfig:
    background_iou: float = fraction(0.3, "the IoU below which an anchor is a negative")
    object_iou: float = fraction(0.7, "the IoU from which an anchor is a positive")
    samples: int = setting(256, "the anchors per image that are sampled for the loss", least=2)
    object_share: float = fraction(0.5, "the largest fraction of positives among sampled anchors")
    candidates: int = setting(2000, "how many of each map's best anchors enter NMS", least=1)
    nms_iou: float = fraction(0.7, "the IoU above which NMS suppresses a proposal")
    proposals: int = setting(1000, "the proposals per image", least=1)
    border: Literal["keep", "clip", "ignore"] = setting(
        "keep",
        "what happens to anchors that cross the canvas's edge; ignore clips them, and leaves them "
        "out of training",
        od_api=True,
    )
    objectness_weight: float = setting(1.0, "the weight of the objectness loss", least=0)
    box_loss: BoxLoss | str = extensible("l1", "the loss of the proposals' boxes")
    box_weight: float = setting(1.0, "the weight of the proposals' box loss", least=0)
    box_scales: tuple[float, float] = setting(
        (1.0, 1.0),
        "the factors on the deltas of a proposal's centre and size",
        above=0,
        od_api=True,
    )
    match_best: MatchBest = setting(
        "tied", "which of an object's best anchors are positives at any IoU", od_api=True
    )
    activation: Literal["relu", "relu6"] = setting(
        "relu", "the activation after the RPN's convolution", od_api=True
    )
    dilation: int = setting(1, "the dilation of the RPN's convolution", least=1)


@dataclass(frozen=True)
class BoxHeadConfig:
    object_iou: float = fraction(0.5, "the IoU from which a proposal is a positive")
    samples: int = setting(512, "the proposals per image that are sampled for the loss", least=4)
    object_share: float = setting(
        0.25, "the largest fraction of positives among sampled proposals", above=0, most=1
    )
    balance_classes: bool = setting(
        False,
        "whether an image's rare classes are sampled first, and its classes' masks weigh alike",
    )
    pooling: Pooling = setting(
        "align",
        "how regions are pooled: by RoIAlign, ours or torchvision's, or by the Object Detection "
        "API's crop, with or without a max pool",
    )
    pool_size: int = setting(7, "the side of a pooled region", least=1)
    stride_16_size: float = setting(
        224.0, "the side of the boxes that are pooled from the map at stride 16", above=0
    )
    width: int = setting(1024, "the units in each of the box head's two dense layers", least=1)
    jitter: float = setting(
        0.0,
        "the largest fraction by which the edges of ground-truth boxes are moved before they join "
        "the proposals",
        least=0,
        most=0.4,
    )
    per_class: bool = setting(True, "whether each class has its own box regression")
    score_by_iou: bool = setting(False, "whether a score learns its refined box's IoU")
    class_loss: Literal["softmax", "sigmoid"] | str = extensible(
        "softmax", "the classification loss; sigmoid scores each class by itself"
    )
    class_weight: float = setting(1.0, "the weight of the classification loss", least=0)
    box_loss: BoxLoss | str = extensible("l1", "the loss of the refined boxes")
    box_weight: float = setting(1.0, "the weight of the refined boxes' loss", least=0)


@dataclass(frozen=True)
class MaskHeadConfig:
    convolutions: int = setting(4, "the depth of the mask head", least=0)
    pool_size: int = setting(14, "the side of a pooled region; a mask has twice that side", least=1)
    group_norm: bool = setting(False, "whether the mask head has group norm")
    samples: int = setting(128, "the most positives per image that train the mask head", least=1)
    weight: float = setting(1.0, "the weight of the mask loss", least=0)
    zoo_side: int | None = setting(
        None,
        "the side of the masks of the Object Detection API's mask head, which runs on the "
        "backbone's last stage; none takes our head",
        least=2,
        od_api=True,
    )
    zoo_width: int | Auto = setting(
        "auto",
        "the channels of the Object Detection API's mask head; auto follows the number of classes",
        least=1,
        od_api=True,
    )


@dataclass(frozen=True)
class RfcnConfig:
    width: int = setting(
        1024, "the channels of the layer before the position-sensitive maps", least=1
    )
    bins: int = setting(3, "the bins along each side of a region", least=1)
    points: int = setting(6, "the sampling points along each side of a bin", least=2)


class TwoStageSpec(ModelSpec):
    defines: ClassVar = {
        "rpn": RpnConfig,
        "box_head": BoxHeadConfig,
        "mask_head": MaskHeadConfig,
        "rfcn": RfcnConfig,
    }
    zoo_heads = "faster_rcnn"
    # Whether the second stage is R-FCN's, which pools scores instead of features.
    is_position_sensitive = False

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        return "maps" if config.pyramid.enabled else "regions"

    def has_anchors(self, config: ModelConfig) -> bool:
        return True

    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.rpn.proposals)

    def unread_keys(self, config: ModelConfig) -> set[str]:
        if config.pyramid.enabled:
            unread = unread_by_pyramid(config)
        else:
            unread = other_keys(config, "pyramid", "enabled", "channels")
            unread |= keys_of("box_head", "width", "stride_16_size")
        if self.is_position_sensitive:
            unread |= keys_of("box_head", "pooling", "pool_size")
        if self.targets != "masks":
            unread.add("mask_head")
        elif config.mask_head.zoo_side:
            unread |= keys_of("mask_head", "pool_size", "group_norm")
        else:
            unread.add("mask_head.zoo_width")
        return unread

    def validate(self, config: Config) -> None:
        super().validate(config)
        model = config.model
        has_dense_box_head = backbone_of(model).has_dense_box_head
        needs_last_stage = self.is_position_sensitive or model.mask_head.zoo_side
        if has_dense_box_head and not model.pyramid.enabled and model.box_head.pool_size != 7:
            raise InputError("VGG's dense layers, as a box head, need model.box_head.pool_size=7.")
        if model.pyramid.type != "fpn":
            raise InputError("a two-stage model has model.pyramid.type=fpn.")
        if needs_last_stage and model.pyramid.enabled:
            raise InputError(
                "R-FCN, and a mask head with model.mask_head.zoo_side, work on one map. Set "
                "model.pyramid.enabled=false."
            )
        if needs_last_stage and has_dense_box_head:
            raise InputError(
                "VGG has no last stage for R-FCN or for model.mask_head.zoo_side. Use a ResNet."
            )
        if model.quantisation.enabled:
            raise InputError(
                "a two-stage model cannot be quantised: no 8-bit runtime has its RoIAlign. Use ssd "
                "or retinanet."
            )
        if model.rpn.background_iou > model.rpn.object_iou:
            raise InputError("model.rpn.background_iou must not be above its object_iou.")


class RfcnSpec(TwoStageSpec):
    is_position_sensitive = True


_SECTIONS = ("pyramid", "anchors", "rpn", "box_head", "mask_head")

FASTER_RCNN = TwoStageSpec(
    "Faster R-CNN", builder("rcnn.faster_rcnn:FasterRcnn"), exports=NOT_LITERT, sections=_SECTIONS
)
MASK_RCNN = replace(FASTER_RCNN, title="Mask R-CNN", targets="masks")
RFCN = RfcnSpec(
    "R-FCN", builder("rcnn.faster_rcnn:Rfcn"), exports=NOT_LITERT, sections=(*_SECTIONS, "rfcn")
)
