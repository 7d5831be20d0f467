"""The settings under `model`, each with its type, default, range and meaning."""

from dataclasses import dataclass
from typing import Any, Literal

from hvd_detect.config.fields import Auto, extensible, fraction, open_section, setting

# What a model learns from: boxes, masks or keypoints with their boxes, or a class for each image.
Targets = Literal["boxes", "masks", "keypoints", "classes"]
MatchBest = Literal["tied", "first", "off"]
BoxLoss = Literal["l1", "smooth_l1", "l2", "iou", "giou"]
Pooling = Literal["align", "align_v1", "crop", "plain_crop"]
ModelName = Literal[
    "retinanet", "ssd", "gfl", "mask_gfl", "centernet", "keypoint_centernet", "faster_rcnn",
    "mask_rcnn", "rfcn", "detr", "dfine", "classifier",
]  # fmt: skip
NormKind = Literal["auto", "frozen", "group", "ghost", "sync"]
BackboneName = Literal[
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "mobilenet_v1",
    "mobilenet_v2",
    "mobilenet_v3",
    "mobilenet_v3_small",
    "inception_v2",
    "inception_v3",
    "inception_resnet_v2",
    "nasnet_mobile",
    "nasnet_large",
    "vgg16",
    "efficientnet_v2_b0",
    "efficientnet_v2_s",
    "convnext_tiny",
    "hgnet_v2_b0",
    "hgnet_v2_b2",
    "hgnet_v2_b4",
    "hgnet_v2_b5",
    "dinov2_small",
    "resnet50_v2",
    "resnet101_v2",
    "efficientnet_b0",
    "efficientnet_b1",
    "efficientnet_b2",
    "efficientnet_b3",
    "efficientnet_b4",
    "efficientnet_b5",
    "efficientnet_b6",
    "efficientnet_b7",
    "mobiledet_cpu",
    "mobiledet_dsp",
    "mobiledet_edgetpu",
    "mobiledet_gpu",
    "mobilenet_edgetpu",
    "hourglass104",
]


def box_scales(centre: float, size: float) -> Any:
    return setting((centre, size), "factors on the deltas of a box's centre and size", above=0)


@dataclass(frozen=True)
class ResNetConfig:
    layout: Literal["torch", "caffe", "keras"] = setting(
        "torch",
        "caffe, as in TensorFlow's zoo: the stride comes first, and pixels are not scaled; keras: "
        "the same, with blue first and torch's pool",
    )
    activation: Literal["relu", "relu6"] = setting("relu", "after each layer")
    norm_epsilon: float = setting(1e-5, "added to a norm's variance", least=0)
    strided_head: bool = setting(False, "as a box head, the last stage keeps its stride")


@dataclass(frozen=True)
class PyramidConfig:
    enabled: bool = setting(True, "false: one map at stride 16; the last stage is the box head")
    channels: int = setting(256, "width of the pyramid and of the heads' convolutions", least=8)
    min_level: int = setting(3, "the finest map has stride 2^min_level", least=2, most=5)
    max_level: int = setting(7, "the coarsest map has stride 2^max_level", least=5, most=9)
    chained: bool = setting(
        False, "each level merges the smoothed one above, and stride 32 is not smoothed"
    )
    smooth_top: bool = setting(True, "false: stride 32 is not smoothed, as in TensorFlow 1")
    type: Literal["fpn", "bifpn"] = setting("fpn", "bifpn: EfficientDet's, for a one-stage model")
    repeats: int = setting(3, "bifpn: passes down and up", least=1)
    fusion: Literal["weighted", "sum"] = setting("weighted", "bifpn: how a node joins its inputs")


@dataclass(frozen=True)
class AnchorConfig:
    size: float = setting(4.0, "an anchor's side, in strides of its map", above=0)
    scales: tuple[float, ...] = setting((1.0, 1.26, 1.587), "multiples of that side", above=0)
    ratios: tuple[float, ...] = setting((0.5, 1.0, 2.0), "heights over widths", above=0)
    offset: float | Literal["cell"] = setting(
        0.5, "the first centre, in pixels; cell: half a stride, where that divides the canvas"
    )
    rounded: bool = setting(False, "sides and centres are whole pixels, as torchvision has them")


@dataclass(frozen=True)
class OneStageConfig:
    convolutions: int = setting(4, "depth of the towers that a pyramid's levels share", least=0)
    background_iou: float = fraction(0.4, "an anchor below this IoU is a negative")
    object_iou: float = fraction(0.5, "an anchor from this IoU up is a positive")
    match_best: MatchBest = setting("tied", "which of an object's best anchors count at any IoU")
    focal_alpha: float = fraction(0.25, "weight of positives in the focal loss")
    focal_gamma: float = setting(2.0, "exponent of the focal loss", least=1)
    score_by_iou: bool = setting(True, "scores learn their box's IoU (quality focal loss)")
    class_weight: float = setting(1.0, "weight of the classes' loss", least=0)
    box_loss: BoxLoss | str = extensible("giou", "loss of the boxes")
    box_weight: float = setting(1.0, "weight of that loss", least=0)
    box_delta: float = setting(1.0, "where smooth_l1 turns from a square to a line", above=0)
    box_scales: tuple[float, float] = box_scales(1.0, 1.0)


@dataclass(frozen=True)
class RetinaNetConfig(OneStageConfig):
    group_norm: bool = setting(True, "group norm in the towers")
    class_loss: Literal["focal"] | str = extensible("focal", "loss of the classes")


@dataclass(frozen=True)
class SsdConfig(OneStageConfig):
    background_iou: float = fraction(0.5, "an anchor below this IoU is a negative")
    score_by_iou: bool = setting(False, "scores learn their box's IoU")
    box_loss: BoxLoss | str = extensible("smooth_l1", "loss of the boxes")
    box_scales: tuple[float, float] = box_scales(10.0, 5.0)
    form: Literal["classic", "lite", "fpn", "fpnlite", "efficientdet", "pooling"] = setting(
        "classic", "extra layers, a pyramid or pools; see docs/models.md"
    )
    separable_extras: bool | Auto = setting("auto", "of the extra layers; auto: in the lite form")
    norm: NormKind = setting(
        "auto", "outside the backbone; auto is model.norm, or group for frozen"
    )
    kernel_size: int = setting(3, "of the layers that give classes and boxes", least=1, most=7)
    class_loss: Literal["auto", "softmax", "sigmoid", "focal"] | str = extensible(
        "auto", "auto is focal with a pyramid, and softmax without"
    )
    mining: bool | Auto = setting("auto", "hard negative mining; auto: with softmax")
    negatives_per_object: float = setting(3.0, "mining: negatives for each positive", above=0)
    least_negatives: int | Auto = setting(
        "auto", "mining: in any image; auto is as many as for one positive", least=0
    )
    most_mined: int | None = setting(None, "mining: most anchors that count in an image", least=1)
    anchor_sizes: tuple[float, ...] = setting(
        (0.2, 0.95),
        "without a pyramid, in fractions of a side: the first and last, or all",
        above=0,
    )
    anchor_ratios: tuple[float, ...] = setting(
        (1.0, 0.5, 2.0, 0.3333, 3.0), "without a pyramid: heights over widths", above=0
    )
    anchor_between: float | None = setting(
        1.0, "the ratio of one more anchor, sized halfway to the next map's", above=0
    )
    anchor_smallest: float | Auto | None = setting(
        "auto", "the least of the first map's three; auto: half its size; none: it has all", above=0
    )
    anchor_grid: Literal["longer", "fitted", "strides"] = setting(
        "longer", "cells divide the longer side or each, or follow strides; see docs/models.md"
    )

    @property
    def has_pyramid(self) -> bool:
        return self.form in ("fpn", "fpnlite", "efficientdet")

    @property
    def is_separable(self) -> bool:
        return self.form in ("lite", "fpnlite", "efficientdet")

    @property
    def has_softmax(self) -> bool:
        return not self.has_pyramid if self.class_loss == "auto" else self.class_loss == "softmax"

    @property
    def is_mining(self) -> bool:
        return self.has_softmax if self.mining == "auto" else bool(self.mining)


@dataclass(frozen=True)
class GflConfig:
    convolutions: int = setting(2, "depth of the towers that a pyramid's levels share", least=0)
    bins: int = setting(12, "an edge's distances from its cell: 0, 1, 2, ... strides", least=4)
    positives: int = setting(7, "cells that learn each object", least=1)
    score_power: float = setting(
        0.5, "exponent of a cell's score in its alignment", least=0, most=2
    )
    iou_power: float = setting(4.0, "exponent of its box's IoU", above=0, most=8)
    class_loss: Literal["focal"] | str = extensible("focal", "loss of the classes")
    class_weight: float = setting(2.0, "weight of that loss", least=0)
    box_loss: Literal["giou"] | str = extensible("giou", "loss of the boxes")
    box_weight: float = setting(2.0, "weight of that loss", least=0)
    edge_weight: float = setting(0.5, "weight of the distribution focal loss", least=0)


@dataclass(frozen=True)
class CenterNetConfig:
    neck: Literal["fpn", "deconvolution"] = setting(
        "fpn", "how the maps come to stride 4; an hourglass needs neither"
    )
    neck_widths: tuple[int, int, int] = setting((256, 128, 64), "at strides 16, 8 and 4", least=8)
    separable_neck: bool = setting(False, "its 3x3 convolutions are separable")
    norm: NormKind = setting("auto", "the neck's; auto is model.norm, or group for frozen")
    head_width: int = setting(256, "of each head's hidden layer", least=8)
    separable_heads: bool = setting(False, "those layers are separable")
    peak_iou: float = setting(0.7, "larger: a centre's peak is narrower", above=0, most=0.99)
    focal_gamma: float = setting(2.0, "exponent of the focal loss", least=1)
    penalty_power: float = setting(4.0, "larger: cells near a peak are punished less", least=1)
    class_weight: float = setting(1.0, "weight of the centres' loss", least=0)
    size_weight: float = setting(0.1, "weight of the sizes' L1, in cells", least=0)
    offset_weight: float = setting(1.0, "weight of the offsets' L1", least=0)
    giou_weight: float = setting(0.0, "weight of the boxes' GIoU, on each peak's cells", least=0)
    keypoint_weights: tuple[float, float, float] = setting(
        (1.0, 1.0, 0.1), "of the keypoints' heatmaps, their offsets and their regression", least=0
    )
    keypoint_spreads: tuple[float, ...] | None = setting(
        None, "for each keypoint, a factor on the width of its peak", above=0
    )
    offset_radius: int = setting(
        1, "cells around a keypoint that learn its offset", least=0, most=8
    )
    offset_per_keypoint: bool = setting(True, "false: all keypoints share one map of offsets")


@dataclass(frozen=True)
class KeypointConfig:
    names: tuple[str, ...] | None = setting(None, "in their order; none: the data's")
    mirrored: tuple[int, ...] | None = setting(
        None, "what each becomes in a flip, from 0; none: the data's, or by left and right", least=0
    )
    edges: tuple[int, ...] | None = setting(
        None, "pairs that pictures join, from 0; none: the data's", least=0
    )
    labels: tuple[int, ...] | None = setting(
        None, "the classes that have keypoints, from 0; training sets it from the data", least=0
    )


@dataclass(frozen=True)
class SetPredictionConfig:
    width: int = setting(256, "of a query", least=8)
    heads: int = setting(8, "of each attention", least=1)
    mlp_width: int = setting(2048, "of the MLP in each layer", least=1)
    decoder_layers: int = setting(6, "depth of the decoder", least=1)
    queries: int = setting(100, "most objects that an image can be found to have", least=1)
    class_weight: float = setting(1.0, "weight of the classes' loss", least=0)
    box_weight: float = setting(5.0, "weight of the boxes' L1, in the loss and the match", least=0)
    giou_weight: float = setting(2.0, "weight of their GIoU, likewise", least=0)


@dataclass(frozen=True)
class DetrConfig(SetPredictionConfig):
    encoder_layers: int = setting(6, "depth of the encoder", least=0)
    dropout: float = setting(0.1, "fraction of each layer's branch dropped", least=0, most=0.95)
    background_weight: float = fraction(0.1, "of an unmatched query in the classes' loss")


@dataclass(frozen=True)
class DFineConfig(SetPredictionConfig):
    mlp_width: int = setting(1024, "of the MLP in each decoder layer", least=1)
    decoder_layers: int = setting(3, "depth of the decoder", least=1)
    queries: int = setting(300, "most cells that become queries", least=1)
    neck_mlp_width: int = setting(1024, "of the MLP in the neck's transformer layer", least=1)
    fusion_width: int = setting(64, "of the branches that merge two maps", least=2)
    fusion_blocks: int = setting(1, "depth of each of those", least=0)
    norm: NormKind = setting("auto", "the neck's; auto is model.norm, or group for frozen")
    points: tuple[int, ...] | None = setting(
        None, "that a head samples on each map; none: 3, 6 and 3, or 12 shared evenly", least=1
    )
    bins: int = setting(33, "of each edge; an odd number", least=5)
    spread: float = setting(4.0, "larger: more of the bins lie near the first box's edge", above=0)
    denoising: int = setting(100, "pairs of queries that start from disturbed boxes", least=1)
    edge_weight: float = setting(0.15, "weight of the bins' loss", least=0)
    distillation_weight: float = setting(1.5, "weight of learning the last layer's bins", least=0)

    def points_on(self, maps: int) -> tuple[int, ...]:
        return self.points or ((3, 6, 3) if maps == 3 else (12 // maps,) * maps)


@dataclass(frozen=True)
class ClassifierConfig:
    dropout: float = setting(0.2, "fraction of features dropped in training", least=0, most=0.95)
    label_smoothing: float = fraction(
        0.0, "fraction of each target that is spread over all classes"
    )
    class_loss: Literal["softmax"] | str = extensible("softmax", "loss of the classes")


@dataclass(frozen=True)
class QuantisationConfig:
    enabled: bool = setting(False, "round weights and activations to 8 bits")
    delay: int = setting(100, "steps in float first, which find the ranges", least=1, most=2**24)
    momentum: float = fraction(0.99, "of the activations' ranges")


@dataclass(frozen=True)
class RpnConfig:
    background_iou: float = fraction(0.3, "an anchor below this IoU is a negative")
    object_iou: float = fraction(0.7, "an anchor from this IoU up is a positive")
    samples: int = setting(256, "anchors per image in the loss", least=2)
    object_share: float = fraction(0.5, "largest fraction of positives among those")
    candidates: int = setting(2000, "best anchors per map that enter NMS", least=1)
    nms_iou: float = fraction(0.7, "proposals that overlap more are suppressed")
    proposals: int = setting(1000, "proposals per image", least=1)
    border: Literal["keep", "clip", "ignore"] = setting(
        "keep", "anchors that cross the canvas's edge; ignore: clipped, and left out of training"
    )
    objectness_weight: float = setting(1.0, "weight of the scores' loss", least=0)
    box_loss: BoxLoss | str = extensible("l1", "loss of the proposals' boxes")
    box_weight: float = setting(1.0, "weight of that loss", least=0)
    box_scales: tuple[float, float] = box_scales(1.0, 1.0)
    match_best: MatchBest = setting("tied", "which of an object's best anchors count at any IoU")
    activation: Literal["relu", "relu6"] = setting("relu", "after its convolution")
    dilation: int = setting(1, "of that convolution", least=1)


@dataclass(frozen=True)
class BoxHeadConfig:
    object_iou: float = fraction(0.5, "a proposal from this IoU up is a positive")
    samples: int = setting(512, "proposals per image in the loss", least=4)
    object_share: float = setting(
        0.25, "largest fraction of positives among those", above=0, most=1
    )
    balance_classes: bool = setting(
        False, "an image's rare classes are sampled first, and its classes' masks weigh alike"
    )
    pooling: Pooling = setting(
        "align",
        "RoIAlign, ours or torchvision's; or the Object Detection API's crop, pooled or plain",
    )
    pool_size: int = setting(7, "side of a pooled region", least=1)
    stride_16_size: float = setting(224.0, "side of the boxes that pool at stride 16", above=0)
    width: int = setting(1024, "units in each of the two dense layers", least=1)
    jitter: float = setting(
        0.0,
        "ground-truth boxes join the proposals with edges moved by up to this fraction",
        least=0,
        most=0.4,
    )
    per_class: bool = setting(True, "each class refines boxes in its own way")
    score_by_iou: bool = setting(False, "scores learn their refined box's IoU")
    class_loss: Literal["softmax", "sigmoid"] | str = extensible(
        "softmax", "loss of the classes; sigmoid scores each by itself"
    )
    class_weight: float = setting(1.0, "weight of that loss", least=0)
    box_loss: BoxLoss | str = extensible("l1", "loss of the refined boxes")
    box_weight: float = setting(1.0, "weight of that loss", least=0)


@dataclass(frozen=True)
class MaskHeadConfig:
    convolutions: int = setting(4, "depth of the head", least=0)
    pool_size: int = setting(14, "side of a pooled region; masks have twice that", least=1)
    group_norm: bool = setting(False, "group norm in the head")
    samples: int = setting(128, "most of the box head's positives that train this one", least=1)
    weight: float = setting(1.0, "weight of its loss", least=0)
    zoo_side: int | None = setting(
        None, "the Object Detection API's head, on the last stage, for masks of this side", least=2
    )
    zoo_width: int | Auto = setting("auto", "of that head; auto follows the classes", least=1)


@dataclass(frozen=True)
class RfcnConfig:
    width: int = setting(1024, "of the layer before the position-sensitive maps", least=1)
    bins: int = setting(3, "parts of a region along each side", least=1)
    points: int = setting(6, "samples of each part along each side", least=2)


@dataclass(frozen=True)
class DetectionConfig:
    limit: int = setting(100, "most detections per image", least=1)
    min_score: float = fraction(0.05, "lower scores are dropped")
    nms_iou: float = fraction(0.5, "boxes of one class that overlap more are suppressed")
    across_classes: bool = setting(False, "so are boxes of different classes")
    clip_first: bool = setting(True, "boxes and proposals are clipped to the image before NMS")


@dataclass(frozen=True)
class ModelConfig:
    type: ModelName | str = extensible("retinanet", "the model")
    backbone: BackboneName | str = extensible("resnet50", "the feature extractor")
    backbone_padding: Literal["auto", "exact", "same"] = setting(
        "auto", "your own backbone: same pads its unpadded layers; auto is exact in a new run"
    )
    zoo_backbone: bool = setting(
        False, "tapped and padded as the Object Detection API has it; see docs/backbones.md"
    )
    atrous: bool = setting(False, "two stages on one map: dilation keeps that map at stride 8")
    backbone_width: int = setting(64, "scales a ResNet or an hourglass; 64 is whole", least=8)
    depth_multiplier: float = setting(1.0, "scales a mobile net or Inception v2", least=0.1, most=4)
    weights: str = setting(
        "auto", "of the backbone: a hub name, pretrained:NAME, imagenet, a path or none"
    )
    pixel_mean: tuple[float, float, float] | None = setting(
        None, "subtracted from each channel of 0 to 255; none: as is usual for the backbone"
    )
    pixel_deviation: tuple[float, float, float] | None = setting(
        None, "what each channel is divided by after model.pixel_mean is subtracted", above=0
    )
    norm: NormKind = setting("auto", "the backbone's; auto is frozen with weights, group without")
    ghost_size: int = setting(4, "ghost norm: images in a group", least=2)
    norm_momentum: float = fraction(0.9, "ghost and sync norm: of the moving statistics")
    frozen_stages: int | Auto = setting(
        "auto", "stages not trained, the stem first; auto is 2 with weights", least=0, most=5
    )
    trainable: tuple[str, ...] | None = setting(
        None, "train only layers whose names start so, such as [head, backbone/stage4]"
    )
    init_from: str | None = setting(
        None, "to fine-tune: pretrained:NAME, a run, or another library's checkpoint"
    )
    init_averaged: bool = setting(False, "from TensorFlow's checkpoint, take the averaged weights")
    init_except: tuple[str, ...] | None = setting(
        None, "layers whose names start so are not taken from there"
    )
    resnet: ResNetConfig = ResNetConfig()
    pyramid: PyramidConfig = PyramidConfig()
    anchors: AnchorConfig = AnchorConfig()
    retinanet: RetinaNetConfig = RetinaNetConfig()
    ssd: SsdConfig = SsdConfig()
    gfl: GflConfig = GflConfig()
    centernet: CenterNetConfig = CenterNetConfig()
    keypoints: KeypointConfig = KeypointConfig()
    detr: DetrConfig = DetrConfig()
    dfine: DFineConfig = DFineConfig()
    rpn: RpnConfig = RpnConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig = MaskHeadConfig()
    rfcn: RfcnConfig = RfcnConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    quantisation: QuantisationConfig = QuantisationConfig()
    detections: DetectionConfig = DetectionConfig()
    options: dict[str, str | list[str]] = open_section("the settings of your own model")

    @property
    def has_own_backbone(self) -> bool:
        return ":" in self.backbone

    @property
    def has_resnet(self) -> bool:
        """Whether it is of the first version, which we build ourselves."""
        return self.backbone.removeprefix("resnet").isdecimal()

    @property
    def has_dinov2(self) -> bool:
        return self.backbone == "dinov2_small"
