"""The `faster_rcnn` section of a pipeline config. Mask R-CNN's configs are of this kind too."""

import math

from hvd_detect.config.loading import Settings
from hvd_detect.legacy import parts
from hvd_detect.legacy.fields import Fields
from hvd_detect.legacy.pipeline_file import lacking_model

_STRIDE = 16
# The Object Detection API lets every anchor enter NMS, which ends once it has enough.
_CANDIDATES = 24_000


def translate_faster_rcnn(rcnn: Fields) -> Settings:
    extractor = rcnn.feature_extractor
    if extractor.first_stage_features_stride != _STRIDE or rcnn.first_stage_atrous_rate != 1:
        raise lacking_model(
            rcnn.source,
            "an atrous Faster R-CNN or Mask R-CNN",
            "the same config with first_stage_features_stride, height_stride and width_stride at "
            "16, and without first_stage_atrous_rate",
        )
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
    has_pyramid = "_fpn" in extractor.type
    if has_pyramid:
        extractor.approximate("type conv_hyperparams", "our own pyramid, without norms")
        settings |= parts.pyramid_anchors(rcnn.first_stage_anchor_generator, extractor.fpn)
        settings["model.pyramid.channels"] = extractor.fpn.additional_layer_depth
    else:
        settings |= _grid_anchors(rcnn.first_stage_anchor_generator)
        settings["model.pyramid.channels"] = rcnn.first_stage_box_predictor_depth
    predictor = rcnn.second_stage_box_predictor.one_of("mask_rcnn_box_predictor")[1]
    weight = parts.l2_weight(rcnn.first_stage_box_predictor_conv_hyperparams)
    parts.l2_weight(predictor.fc_hyperparams, weight)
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
    settings |= _first_stage(rcnn, has_pyramid) | _second_stage(rcnn, predictor)
    if predictor.predict_instance_masks:
        parts.l2_weight(predictor.conv_hyperparams, weight)
        settings |= _masks(rcnn, predictor)
    has_softmax = settings["model.box_head.class_loss"] == "softmax"
    settings |= parts.detections(rcnn.second_stage_post_processing, has_softmax)
    return settings | parts.resizer(rcnn.image_resizer)


def _grid_anchors(generator: Fields) -> Settings:
    options = generator.one_of("grid_anchor_generator")[1]
    options.require(height_stride=_STRIDE, width_stride=_STRIDE, width_offset=options.height_offset)
    if min(options.height, options.width) < 1:
        options.refuse("height" if options.height < 1 else "width", "it must be 1 or more.")
    return {
        "model.anchors.size": math.sqrt(options.height * options.width) / _STRIDE,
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
        "model.rpn.activation": "relu6",
        "model.rpn.match_best": "first",
        "model.rpn.box_loss": "smooth_l1",
        "model.rpn.box_weight": rcnn.first_stage_localization_loss_weight,
        "model.rpn.box_scales": (10.0, 5.0),
    }


def _second_stage(rcnn: Fields, predictor: Fields) -> Settings:
    parts.note_dropout(predictor)
    loss, kind = rcnn.second_stage_classification_loss, "weighted_softmax"
    if loss.chosen:
        kind, options = loss.one_of(kind, "weighted_sigmoid")
        options.require(**{"logit_scale": 1.0} if kind == "weighted_softmax" else {})
    crop, stride = rcnn.initial_crop_size, max(rcnn.maxpool_stride, 1)
    if (rcnn.maxpool_kernel_size, stride) != (1, 1) and (
        (rcnn.maxpool_kernel_size, stride, crop % 2) != (2, 2, 0)
    ):
        rcnn.approximate("initial_crop_size maxpool_kernel_size", "the same size, pooled 2 x 2")
    return {
        "model.box_head.samples": rcnn.second_stage_batch_size,
        "model.box_head.object_share": rcnn.second_stage_balance_fraction,
        "model.box_head.pooling": "plain_crop" if rcnn.maxpool_kernel_size == 1 else "crop",
        "model.box_head.pool_size": crop // stride,
        "model.box_head.per_class": not predictor.share_box_across_classes,
        "model.box_head.class_loss": kind.removeprefix("weighted_"),
        "model.box_head.class_weight": rcnn.second_stage_classification_loss_weight,
        "model.box_head.box_loss": "smooth_l1",
        "model.box_head.box_weight": rcnn.second_stage_localization_loss_weight,
    }


def _masks(rcnn: Fields, predictor: Fields) -> Settings:
    half = (max(predictor.mask_height, predictor.mask_width) + 1) // 2
    predictor.approximate(
        "mask_height mask_width mask_prediction_conv_depth mask_prediction_num_conv_layers",
        f"our own mask head, on the backbone's map, with masks of {2 * half} x {2 * half}",
    )
    return {
        "model.type": "mask_rcnn",
        "model.mask_head.pool_size": half,
        "model.mask_head.convolutions": max(predictor.mask_prediction_num_conv_layers - 1, 0),
        "model.mask_head.weight": rcnn.second_stage_mask_prediction_loss_weight,
    }
