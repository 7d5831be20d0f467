"""Translates the `faster_rcnn` section of a pipeline config. Mask R-CNN and R-FCN have it too."""

import math

from hvd_detect.config.loading import Settings
from hvd_detect.models.backbones.specs import BACKBONES
from hvd_detect.od_api import shared_sections as shared
from hvd_detect.od_api.field_verdicts import Section

_USUAL_STRIDE = 16
_DILATED_STRIDE = 8
# How many anchors enter the proposals' NMS. The Object Detection API lets all enter, but NMS ends
# once it has enough proposals.
_CANDIDATES = 24_000
_PYRAMID_CANDIDATES = 2000


def translate_faster_rcnn(rcnn: Section) -> Settings:
    extractor = rcnn.feature_extractor
    if rcnn.number_of_stages not in (2, 3):
        fix = "a proposal network is not trained alone here. Set it to 2."
        rcnn.refuse("number_of_stages", fix)
    if rcnn.has("hard_example_miner"):
        rcnn.refuse("hard_example_miner", "the second stage samples at random here. Remove it.")
    has_pyramid = "_fpn" in extractor.type
    settings: Settings = {"model.type": "faster_rcnn", **_backbone(extractor, has_pyramid)}
    if has_pyramid:
        extractor.approximate("type conv_hyperparams", "our own pyramid, without norms")
        generator = rcnn.first_stage_anchor_generator
        settings |= shared.translate_pyramid_anchors(generator, extractor.fpn)
        settings["model.pyramid.channels"] = extractor.fpn.additional_layer_depth
    else:
        stride = extractor.first_stage_features_stride
        settings |= _grid_anchors(rcnn.first_stage_anchor_generator, stride)
        settings["model.pyramid.channels"] = rcnn.first_stage_box_predictor_depth

    kind, predictor = rcnn.second_stage_box_predictor.one_of(
        "mask_rcnn_box_predictor", "rfcn_box_predictor"
    )
    is_rfcn = kind == "rfcn_box_predictor"
    rpn_hyperparams = rcnn.first_stage_box_predictor_conv_hyperparams
    head_hyperparams = predictor.conv_hyperparams if is_rfcn else predictor.fc_hyperparams
    weight_decay = shared.l2_weight(rpn_hyperparams)
    shared.report_other_l2_weight(head_hyperparams, weight_decay)
    if weight_decay:
        rpn_hyperparams.approximate("regularizer", "it reaches the backbone too")
    settings |= {
        "model.pyramid.enabled": has_pyramid,
        "model.norm": "ghost" if extractor.batch_norm_trainable else "frozen",
        "model.norm_momentum": 0.997,
        "optimizer.weight_decay": weight_decay,
    }

    settings |= _first_stage(rcnn, has_pyramid)
    settings |= _second_stage(rcnn)
    if is_rfcn:
        settings |= _rfcn_head(predictor)
    else:
        settings |= _box_head(rcnn, predictor)
        if predictor.predict_instance_masks:
            shared.report_other_l2_weight(predictor.conv_hyperparams, weight_decay)
            settings |= _mask_head(rcnn, predictor, has_pyramid)
    has_softmax = settings["model.box_head.class_loss"] == "softmax"
    settings |= shared.translate_post_processing(rcnn.second_stage_post_processing, has_softmax)
    return settings | shared.translate_resizer(rcnn.image_resizer)


def _backbone(extractor: Section, has_pyramid: bool) -> Settings:
    nearest = "--config faster_rcnn_resnet101"
    settings = shared.translate_backbone(extractor, "faster_rcnn", nearest)
    spec = BACKBONES[settings["model.backbone"]]
    if spec.reads_resnet_settings:
        settings["model.resnet.strided_head"] = shared.is_tf2(extractor)
    stride = extractor.first_stage_features_stride
    is_dilated = stride == _DILATED_STRIDE and spec.can_dilate and not has_pyramid
    if stride != _USUAL_STRIDE and not is_dilated:
        fix = "only a ResNet or Inception-ResNet without a pyramid has another, 8. Set it to 16."
        extractor.refuse("first_stage_features_stride", fix)
    settings["model.atrous"] = is_dilated
    return settings


def _grid_anchors(generator: Section, stride: int) -> Settings:
    anchors = generator.require_choice("grid_anchor_generator")
    anchors.require(height_stride=stride, width_stride=stride, width_offset=anchors.height_offset)
    for side in ("height", "width"):
        if getattr(anchors, side) < 1:
            anchors.refuse(side, "it must be 1 or more.")
    # Their base anchor need not be square. Ours is, so its shape goes into the ratios.
    height, width = anchors.height, anchors.width
    ratios = tuple(ratio * height / width for ratio in shared.anchor_ratios(anchors))
    return {
        "model.anchors.size": math.sqrt(height * width) / stride,
        "model.anchors.scales": anchors.scales,
        "model.anchors.ratios": ratios,
        "model.anchors.offset": anchors.height_offset,
    }


def _first_stage(rcnn: Section, has_pyramid: bool) -> Settings:
    return {
        "model.rpn.samples": rcnn.first_stage_minibatch_size,
        "model.rpn.object_share": rcnn.first_stage_positive_balance_fraction,
        "model.rpn.candidates": _PYRAMID_CANDIDATES if has_pyramid else _CANDIDATES,
        "model.rpn.nms_iou": rcnn.first_stage_nms_iou_threshold,
        "model.rpn.proposals": rcnn.first_stage_max_proposals,
        "model.rpn.border": "clip" if rcnn.clip_anchors_to_image else "ignore",
        "model.rpn.objectness_weight": rcnn.first_stage_objectness_loss_weight,
        "model.rpn.dilation": rcnn.first_stage_atrous_rate,
        "model.rpn.activation": "relu6",
        "model.rpn.match_best": "first",
        "model.rpn.box_loss": "smooth_l1",
        "model.rpn.box_weight": rcnn.first_stage_localization_loss_weight,
        "model.rpn.box_scales": (10.0, 5.0),
    }


def _second_stage(rcnn: Section) -> Settings:
    """Translates the second stage's sampling and losses."""
    class_loss = rcnn.second_stage_classification_loss
    kind = "weighted_softmax"
    if class_loss.chosen:
        kind, options = class_loss.one_of("weighted_softmax", "weighted_sigmoid")
        if kind == "weighted_softmax":
            options.require(logit_scale=1.0)
    return {
        "model.box_head.samples": rcnn.second_stage_batch_size,
        "model.box_head.object_share": rcnn.second_stage_balance_fraction,
        "model.box_head.class_loss": kind.removeprefix("weighted_"),
        "model.box_head.class_weight": rcnn.second_stage_classification_loss_weight,
        "model.box_head.box_loss": "smooth_l1",
        "model.box_head.box_weight": rcnn.second_stage_localization_loss_weight,
    }


def _box_head(rcnn: Section, predictor: Section) -> Settings:
    shared.report_dropout(predictor)
    crop_size = rcnn.initial_crop_size
    kernel = rcnn.maxpool_kernel_size
    stride = max(rcnn.maxpool_stride, 1)
    is_unpooled = kernel == 1 and stride == 1
    is_halved = kernel == 2 and stride == 2 and crop_size % 2 == 0
    if not (is_unpooled or is_halved):
        rcnn.approximate("initial_crop_size maxpool_kernel_size", "the same size, pooled 2 x 2")
    return {
        "model.box_head.pooling": "plain_crop" if kernel == 1 else "crop",
        "model.box_head.pool_size": crop_size // stride,
        "model.box_head.per_class": not predictor.share_box_across_classes,
    }


def _rfcn_head(predictor: Section) -> Settings:
    bins = max(predictor.num_spatial_bins_height, 1)
    predictor.require(num_spatial_bins_width=bins, crop_width=predictor.crop_height)
    predictor.conv_hyperparams.approximate_unless("activation", "RELU", "it is a ReLU")
    return {
        "model.type": "rfcn",
        "model.rfcn.width": predictor.depth,
        "model.rfcn.bins": bins,
        "model.rfcn.points": predictor.crop_height // bins,
    }


def _mask_head(rcnn: Section, predictor: Section, has_pyramid: bool) -> Settings:
    side = max(predictor.mask_height, predictor.mask_width)
    settings: Settings = {
        "model.type": "mask_rcnn",
        # Their count includes the last layer, which predicts the masks.
        "model.mask_head.convolutions": max(predictor.mask_prediction_num_conv_layers - 1, 0),
        "model.mask_head.weight": rcnn.second_stage_mask_prediction_loss_weight,
    }
    if has_pyramid:
        predictor.approximate(
            "mask_height mask_width mask_prediction_conv_depth mask_prediction_num_conv_layers",
            f"our own mask head, on the pyramid, with masks of about {side} x {side}",
        )
        # Our head doubles the side of what it pools.
        settings["model.mask_head.pool_size"] = (side + 1) // 2
        return settings
    for name in ("mask_height", "mask_width"):
        predictor.approximate_unless(name, side, f"masks are square, {side} x {side}")
    predictor.approximate_unless("convolve_then_upsample_masks", False, "they are enlarged first")
    settings["model.mask_head.zoo_side"] = side
    settings["model.mask_head.zoo_width"] = predictor.mask_prediction_conv_depth or "auto"
    return settings
