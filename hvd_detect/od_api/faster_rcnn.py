"""The `faster_rcnn` section of a pipeline config. Mask R-CNN and R-FCN have it too."""

import math

from hvd_detect.config.loading import Settings
from hvd_detect.od_api import shared_sections as parts
from hvd_detect.od_api.field_verdicts import Fields

_STRIDE, _RFCN = 16, "rfcn_box_predictor"
# The Object Detection API lets every anchor enter NMS, which ends once it has enough.
_CANDIDATES = 24_000


def translate_faster_rcnn(rcnn: Fields) -> Settings:
    extractor = rcnn.feature_extractor
    if rcnn.number_of_stages not in (2, 3):
        rcnn.refuse(
            "number_of_stages", "a proposal network is not trained alone here. Set it to 2."
        )
    if rcnn.has("hard_example_miner"):
        rcnn.refuse("hard_example_miner", "the second stage samples at random here. Remove it.")
    backbone = parts.backbone(extractor, "faster_rcnn", "--config faster_rcnn_resnet101")
    settings: Settings = {"model.type": "faster_rcnn", "model.backbone": backbone}
    if backbone.startswith("resnet"):
        settings |= parts.resnet(extractor)
        settings["model.resnet.strided_head"] = extractor.type.endswith("_keras")
    has_pyramid, stride = "_fpn" in extractor.type, extractor.first_stage_features_stride
    can_dilate = backbone.startswith(("resnet", "inception_resnet")) and not has_pyramid
    if stride != _STRIDE and not (stride == 8 and can_dilate):
        fix = "only a ResNet or Inception-ResNet without a pyramid has another, 8. Set it to 16."
        extractor.refuse("first_stage_features_stride", fix)
    settings |= parts.as_in_the_zoo(backbone) | {"model.atrous": stride == 8}
    if has_pyramid:
        extractor.approximate("type conv_hyperparams", "our own pyramid, without norms")
        settings |= parts.pyramid_anchors(rcnn.first_stage_anchor_generator, extractor.fpn)
        settings["model.pyramid.channels"] = extractor.fpn.additional_layer_depth
    else:
        settings |= _grid_anchors(rcnn.first_stage_anchor_generator, stride)
        settings["model.pyramid.channels"] = rcnn.first_stage_box_predictor_depth
    kind, predictor = rcnn.second_stage_box_predictor.one_of("mask_rcnn_box_predictor", _RFCN)
    weight = parts.l2_weight(rcnn.first_stage_box_predictor_conv_hyperparams)
    parts.l2_weight(
        predictor.conv_hyperparams if kind == _RFCN else predictor.fc_hyperparams, weight
    )
    if weight:
        rcnn.first_stage_box_predictor_conv_hyperparams.approximate(
            "regularizer", "it reaches the backbone too"
        )
    settings |= {
        "model.pyramid.enabled": has_pyramid,
        "model.norm": "ghost" if extractor.batch_norm_trainable else "frozen",
        "model.norm_momentum": 0.997,
        "optimizer.weight_decay": weight,
    }
    settings |= _first_stage(rcnn, has_pyramid) | _second_stage(rcnn)
    settings |= _by_position(predictor) if kind == _RFCN else _pooling(rcnn, predictor)
    if kind != _RFCN and predictor.predict_instance_masks:
        parts.l2_weight(predictor.conv_hyperparams, weight)
        settings |= _masks(rcnn, predictor, has_pyramid)
    has_softmax = settings["model.box_head.class_loss"] == "softmax"
    settings |= parts.detections(rcnn.second_stage_post_processing, has_softmax)
    return settings | parts.resizer(rcnn.image_resizer)


def _grid_anchors(generator: Fields, stride: int) -> Settings:
    options = generator.one_of("grid_anchor_generator")[1]
    options.require(height_stride=stride, width_stride=stride, width_offset=options.height_offset)
    if min(options.height, options.width) < 1:
        options.refuse("height" if options.height < 1 else "width", "it must be 1 or more.")
    return {
        "model.anchors.size": math.sqrt(options.height * options.width) / stride,
        "model.anchors.scales": options.scales,
        "model.anchors.ratios": tuple(
            x * options.height / options.width for x in parts.ratios(options)
        ),
        "model.anchors.offset": options.height_offset,
    }


def _first_stage(rcnn: Fields, has_pyramid: bool) -> Settings:
    return {
        "model.rpn.samples": rcnn.first_stage_minibatch_size,
        "model.rpn.object_share": rcnn.first_stage_positive_balance_fraction,
        "model.rpn.candidates": 2000 if has_pyramid else _CANDIDATES,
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


def _second_stage(rcnn: Fields) -> Settings:
    loss, kind = rcnn.second_stage_classification_loss, "weighted_softmax"
    if loss.chosen:
        kind, options = loss.one_of(kind, "weighted_sigmoid")
        options.require(**{"logit_scale": 1.0} if kind == "weighted_softmax" else {})
    return {
        "model.box_head.samples": rcnn.second_stage_batch_size,
        "model.box_head.object_share": rcnn.second_stage_balance_fraction,
        "model.box_head.class_loss": kind.removeprefix("weighted_"),
        "model.box_head.class_weight": rcnn.second_stage_classification_loss_weight,
        "model.box_head.box_loss": "smooth_l1",
        "model.box_head.box_weight": rcnn.second_stage_localization_loss_weight,
    }


def _pooling(rcnn: Fields, predictor: Fields) -> Settings:
    parts.note_dropout(predictor)
    crop, stride = rcnn.initial_crop_size, max(rcnn.maxpool_stride, 1)
    if (rcnn.maxpool_kernel_size, stride) != (1, 1) and (
        (rcnn.maxpool_kernel_size, stride, crop % 2) != (2, 2, 0)
    ):
        rcnn.approximate("initial_crop_size maxpool_kernel_size", "the same size, pooled 2 x 2")
    return {
        "model.box_head.pooling": "plain_crop" if rcnn.maxpool_kernel_size == 1 else "crop",
        "model.box_head.pool_size": crop // stride,
        "model.box_head.per_class": not predictor.share_box_across_classes,
    }


def _by_position(predictor: Fields) -> Settings:
    bins = max(predictor.num_spatial_bins_height, 1)
    predictor.require(num_spatial_bins_width=bins, crop_width=predictor.crop_height)
    predictor.conv_hyperparams.approximate_unless("activation", "RELU", "it is a ReLU")
    return {
        "model.type": "rfcn",
        "model.rfcn.width": predictor.depth,
        "model.rfcn.bins": bins,
        "model.rfcn.points": predictor.crop_height // bins,
    }


def _masks(rcnn: Fields, predictor: Fields, has_pyramid: bool) -> Settings:
    side = max(predictor.mask_height, predictor.mask_width)
    settings: Settings = {
        "model.type": "mask_rcnn",
        "model.mask_head.convolutions": max(predictor.mask_prediction_num_conv_layers - 1, 0),
        "model.mask_head.weight": rcnn.second_stage_mask_prediction_loss_weight,
    }
    if has_pyramid:
        predictor.approximate(
            "mask_height mask_width mask_prediction_conv_depth mask_prediction_num_conv_layers",
            f"our own mask head, on the pyramid, with masks of about {side} x {side}",
        )
        return settings | {"model.mask_head.pool_size": (side + 1) // 2}
    for name in ("mask_height", "mask_width"):
        predictor.approximate_unless(name, side, f"masks are square, {side} x {side}")
    predictor.approximate_unless("convolve_then_upsample_masks", False, "they are enlarged first")
    width = predictor.mask_prediction_conv_depth or "auto"
    return settings | {"model.mask_head.zoo_side": side, "model.mask_head.zoo_width": width}
