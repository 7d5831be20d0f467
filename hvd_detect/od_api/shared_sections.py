"""What the configs of SSD and Faster R-CNN have in common."""

import math
import re

from hvd_detect.config.loading import Settings
from hvd_detect.od_api.field_verdicts import Fields
from hvd_detect.od_api.pipeline_file import lacking_model

_BACKBONES = {"mobilenet_v3_large": "mobilenet_v3", "nas": "nasnet_large"}
_BACKBONES |= {f"resnet{n}{v}": f"resnet{n}" for n in (50, 101, 152) for v in ("", "_v1")}
_BACKBONES |= {
    name: name
    for name in (
        *("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small"),
        *("inception_v2", "inception_v3", "inception_resnet_v2", "mobilenet_edgetpu"),
        *(f"mobiledet_{chip}" for chip in ("cpu", "dsp", "edgetpu", "gpu")),
    )
}
_BACKBONES |= {f"efficientnet-b{n}_bifpn": f"efficientnet_b{n}" for n in range(8)}
_BACKBONES["mobilenet_v1_ppn"] = "mobilenet_v1"
_BOX_LOSSES = {"weighted_smooth_l1": "smooth_l1", "weighted_l2": "l2", "weighted_iou": "iou"}
_BOX_LOSSES |= {"l1_localization_loss": "l1", "weighted_giou": "giou"}
# Its boxes are clipped after NMS, and a score that is all but zero is of no use to anyone.
_LEAST_SCORE = 1e-8


def backbone(extractor: Fields, family: str, nearest: str) -> str:
    kind = extractor.type
    name = re.sub(rf"^{family}_|(_fpn)?(_keras)?$", "", kind)
    if name not in _BACKBONES or not kind.startswith(family):
        raise lacking_model(extractor.source, f'the feature extractor "{kind}"', nearest)
    return _BACKBONES[name]


def as_in_the_zoo(backbone: str) -> Settings:
    differs = backbone.startswith(("inception_v2", "inception_resnet", "nasnet", "efficientnet"))
    return {"model.zoo_backbone": True} if differs else {}


def resnet(extractor: Fields) -> Settings:
    """The config's layer settings reach the backbone only where it asks for that."""
    if not extractor.override_base_feature_extractor_hyperparams:
        return {"model.resnet.layout": "caffe"}
    layers = extractor.conv_hyperparams
    return {
        "model.resnet.layout": "caffe",
        "model.resnet.activation": "relu6" if layers.activation == "RELU_6" else "relu",
        "model.resnet.norm_epsilon": batch_norm(layers).epsilon,
    }


def batch_norm(layers: Fields) -> Fields:
    return layers.sync_batch_norm if layers.chosen == "sync_batch_norm" else layers.batch_norm


def l2_weight(layers: Fields, in_force: float | None = None) -> float:
    """These layers' L2 weight. One holds for all, so another than `in_force` is reported."""
    regularizer = layers.regularizer
    weight = regularizer.one_of("l2_regularizer")[1].weight if regularizer.chosen else 0.0
    if in_force not in (None, weight):
        layers.approximate("regularizer", f"all kernels have one weight, {in_force:g}")
    return weight


def resizer(section: Fields) -> Settings:
    kind, fields = section.one_of("fixed_shape_resizer", "keep_aspect_ratio_resizer")
    fields.approximate_unless("resize_method", "BILINEAR", "images are resized bilinearly")
    fields.require(convert_to_grayscale=False)
    settings: Settings = {"data.resize.method": "corner", "data.resize.padding": 0}
    if kind == "fixed_shape_resizer":
        return settings | {
            "data.size": fields.width,
            "data.short_side": fields.height,
            "data.stretch": True,
        }
    if colour := fields.per_channel_pad_value:
        settings["data.resize.padding"] = round(sum(colour) / len(colour))
        if len(set(colour)) > 1:
            fields.approximate("per_channel_pad_value", "the padding is the grey of their mean")
    return settings | {
        "data.size": fields.max_dimension,
        "data.short_side": min(fields.min_dimension, fields.max_dimension),
        "data.resize.square": fields.pad_to_max_dimension,
    }


def ratios(fields: Fields) -> tuple[float, ...]:
    """Heights over widths, from a pipeline's widths over heights."""
    if not fields.aspect_ratios or min(fields.aspect_ratios) <= 0:
        fields.refuse("aspect_ratios", "anchors need ratios above 0, such as [1.0, 2.0, 0.5].")
    return tuple(1 / ratio for ratio in fields.aspect_ratios)


def pyramid_anchors(generator: Fields, pyramid: Fields) -> Settings:
    fields = generator.one_of("multiscale_anchor_generator")[1]
    for name in ("min_level", "max_level"):
        if getattr(fields, name) != getattr(pyramid, name):
            fields.refuse(
                name, f"{pyramid.path(name)} is {getattr(pyramid, name)}. Make them agree."
            )
    if not 1 <= (count := fields.scales_per_octave) <= 16:
        fields.refuse("scales_per_octave", "it must be from 1 to 16.")
    return {
        "model.pyramid.min_level": fields.min_level,
        "model.pyramid.max_level": fields.max_level,
        "model.pyramid.chained": True,
        "model.anchors.size": fields.anchor_scale,
        "model.anchors.scales": tuple(math.pow(2, n / count) for n in range(count)),
        "model.anchors.ratios": ratios(fields),
        "model.anchors.offset": "cell",
    }


def box_loss(section: Fields) -> tuple[str, float]:
    """The box loss's kind, and smooth L1's delta."""
    kind, fields = section.one_of(*_BOX_LOSSES)
    return _BOX_LOSSES[kind], fields.delta if kind == "weighted_smooth_l1" else 1.0


def detections(section: Fields, has_softmax: bool) -> Settings:
    converter = "SOFTMAX" if has_softmax else "SIGMOID"
    section.approximate_unless("score_converter", converter, f"{converter}, as the loss has it")
    fields = section.batch_non_max_suppression
    if fields.max_detections_per_class < fields.max_total_detections:
        fields.approximate("max_detections_per_class", "only the total is limited")
    return {
        "model.detections.limit": fields.max_total_detections,
        "model.detections.min_score": max(fields.score_threshold, _LEAST_SCORE),
        "model.detections.nms_iou": fields.iou_threshold,
        "model.detections.clip_first": False,
    }


def note_dropout(predictor: Fields) -> None:
    if predictor.use_dropout and predictor.dropout_keep_probability < 1:
        predictor.approximate("dropout_keep_probability", "heads have no dropout")
        predictor.approximate_unless("use_dropout", False, "heads have no dropout")
    else:
        predictor.ignore("dropout_keep_probability", "dropout is off")
