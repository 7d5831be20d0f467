"""Translates the sections that several families of models have in their pipeline configs."""

import math
import re

from hvd_detect.config.loading import Settings
from hvd_detect.models.backbones.specs import BACKBONES
from hvd_detect.od_api.field_verdicts import Section
from hvd_detect.od_api.pipeline_file import lacking_model

# Our backbone for each feature extractor, whose name is without its family, _fpn and _keras.
_BACKBONE_OF_EXTRACTOR = {
    "resnet50": "resnet50",
    "resnet50_v1": "resnet50",
    "resnet101": "resnet101",
    "resnet101_v1": "resnet101",
    "resnet152": "resnet152",
    "resnet152_v1": "resnet152",
    "mobilenet_v1": "mobilenet_v1",
    "mobilenet_v1_ppn": "mobilenet_v1",
    "mobilenet_v2": "mobilenet_v2",
    "mobilenet_v3_large": "mobilenet_v3",
    "mobilenet_v3_small": "mobilenet_v3_small",
    "mobilenet_edgetpu": "mobilenet_edgetpu",
    "mobiledet_cpu": "mobiledet_cpu",
    "mobiledet_dsp": "mobiledet_dsp",
    "mobiledet_edgetpu": "mobiledet_edgetpu",
    "mobiledet_gpu": "mobiledet_gpu",
    "inception_v2": "inception_v2",
    "inception_v3": "inception_v3",
    "inception_resnet_v2": "inception_resnet_v2",
    "nas": "nasnet_large",
    **{f"efficientnet-b{size}_bifpn": f"efficientnet_b{size}" for size in range(8)},
}
_BOX_LOSSES = {
    "weighted_smooth_l1": "smooth_l1",
    "weighted_l2": "l2",
    "weighted_iou": "iou",
    "l1_localization_loss": "l1",
    "weighted_giou": "giou",
}
# A detection whose score is all but zero is of no use, so a threshold of 0 is raised to this.
_LEAST_SCORE = 1e-8


def is_tf2(extractor: Section) -> bool:
    """Whether an SSD's or a Faster R-CNN's feature extractor is one of TensorFlow 2."""
    return extractor.type.endswith("_keras")


def translate_backbone(extractor: Section, family: str, nearest: str) -> Settings:
    """Translates the feature extractor of a `family`, ssd or faster_rcnn, into our backbone.

    For an extractor that we lack, the error recommends `nearest`.
    """
    name = re.sub(rf"^{family}_|(_fpn)?(_keras)?$", "", extractor.type)
    if name not in _BACKBONE_OF_EXTRACTOR or not extractor.type.startswith(family):
        raise lacking_model(extractor.source, f'the feature extractor "{extractor.type}"', nearest)
    backbone = _BACKBONE_OF_EXTRACTOR[name]
    spec = BACKBONES[backbone]
    settings: Settings = {"model.backbone": backbone}
    if spec.differs_in_zoo:
        settings["model.zoo_backbone"] = True
    if spec.reads_resnet_settings:
        settings |= _resnet(extractor)
    return settings


def _resnet(extractor: Section) -> Settings:
    settings: Settings = {"model.resnet.layout": "caffe"}
    # The config's hyperparameters reach the backbone only if it asks for that.
    if extractor.override_base_feature_extractor_hyperparams:
        hyperparams = extractor.conv_hyperparams
        is_relu6 = hyperparams.activation == "RELU_6"
        settings["model.resnet.activation"] = "relu6" if is_relu6 else "relu"
        settings["model.resnet.norm_epsilon"] = batch_norm_of(hyperparams).epsilon
    return settings


def batch_norm_of(hyperparams: Section) -> Section:
    """Returns the options of the layers' batch norm, whether it is synchronised or not."""
    if hyperparams.chosen == "sync_batch_norm":
        return hyperparams.sync_batch_norm
    return hyperparams.batch_norm


def l2_weight(hyperparams: Section) -> float:
    """Returns the weight of the layers' L2 regulariser, or 0 if they have no regulariser."""
    regulariser = hyperparams.regularizer
    if not regulariser.chosen:
        return 0.0
    return regulariser.require_choice("l2_regularizer").weight


def report_other_l2_weight(hyperparams: Section, weight_in_force: float) -> None:
    """Reports these layers' L2 weight if it differs from the one that all our layers share."""
    if l2_weight(hyperparams) != weight_in_force:
        hyperparams.approximate("regularizer", f"all kernels have one weight, {weight_in_force:g}")


def report_dropout(predictor: Section) -> None:
    if predictor.use_dropout and predictor.dropout_keep_probability < 1:
        predictor.approximate("dropout_keep_probability", "heads have no dropout")
        predictor.approximate_unless("use_dropout", False, "heads have no dropout")
    else:
        predictor.ignore("dropout_keep_probability", "dropout is off")


def translate_resizer(image_resizer: Section) -> Settings:
    kind, options = image_resizer.one_of("fixed_shape_resizer", "keep_aspect_ratio_resizer")
    options.approximate_unless("resize_method", "BILINEAR", "images are resized bilinearly")
    options.require(convert_to_grayscale=False)
    settings: Settings = {"data.resize.method": "corner", "data.resize.padding": 0}
    if kind == "fixed_shape_resizer":
        return settings | {
            "data.size": options.width,
            "data.short_side": options.height,
            "data.stretch": True,
        }
    if colour := options.per_channel_pad_value:
        settings["data.resize.padding"] = round(sum(colour) / len(colour))
        if len(set(colour)) > 1:
            options.approximate("per_channel_pad_value", "the padding is the grey of their mean")
    return settings | {
        "data.size": options.max_dimension,
        "data.short_side": min(options.min_dimension, options.max_dimension),
        "data.resize.square": options.pad_to_max_dimension,
    }


def anchor_ratios(anchors: Section) -> tuple[float, ...]:
    """Returns the anchors' heights over widths. A pipeline gives widths over heights."""
    if not anchors.aspect_ratios or min(anchors.aspect_ratios) <= 0:
        anchors.refuse("aspect_ratios", "anchors need ratios above 0, such as [1.0, 2.0, 0.5].")
    return tuple(1 / ratio for ratio in anchors.aspect_ratios)


def translate_pyramid_anchors(generator: Section, pyramid: Section) -> Settings:
    """Translates the anchors of a model with a feature pyramid, and the pyramid's levels."""
    anchors = generator.require_choice("multiscale_anchor_generator")
    for name in ("min_level", "max_level"):
        level = getattr(pyramid, name)
        if getattr(anchors, name) != level:
            anchors.refuse(name, f"{pyramid.path(name)} is {level}. Make them agree.")
    per_octave = anchors.scales_per_octave
    if not 1 <= per_octave <= 16:
        anchors.refuse("scales_per_octave", "it must be from 1 to 16.")
    scales = tuple(math.pow(2, number / per_octave) for number in range(per_octave))
    return {
        "model.pyramid.min_level": anchors.min_level,
        "model.pyramid.max_level": anchors.max_level,
        "model.pyramid.chained": True,
        "model.anchors.size": anchors.anchor_scale,
        "model.anchors.scales": scales,
        "model.anchors.ratios": anchor_ratios(anchors),
        "model.anchors.offset": "cell",
    }


def box_loss(localization_loss: Section) -> tuple[str, float]:
    """Returns our name for the box loss, and the delta of smooth L1."""
    kind, options = localization_loss.one_of(*_BOX_LOSSES)
    delta = options.delta if kind == "weighted_smooth_l1" else 1.0
    return _BOX_LOSSES[kind], delta


def translate_post_processing(section: Section, has_softmax: bool) -> Settings:
    converter = "SOFTMAX" if has_softmax else "SIGMOID"
    section.approximate_unless("score_converter", converter, f"{converter}, as the loss has it")
    nms = section.batch_non_max_suppression
    if nms.max_detections_per_class < nms.max_total_detections:
        nms.approximate("max_detections_per_class", "only the total is limited")
    return {
        "model.detections.limit": nms.max_total_detections,
        "model.detections.min_score": max(nms.score_threshold, _LEAST_SCORE),
        "model.detections.nms_iou": nms.iou_threshold,
        # The Object Detection API clips its boxes after NMS.
        "model.detections.clip_first": False,
    }
