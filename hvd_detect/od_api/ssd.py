"""Translates the `ssd` section of a pipeline config. RetinaNet and EfficientDet have it too."""

from hvd_detect.config.loading import Settings
from hvd_detect.models.backbones.specs import BACKBONES
from hvd_detect.od_api import shared_sections as shared
from hvd_detect.od_api.field_verdicts import Section

_CLASS_LOSSES = {
    "weighted_sigmoid_focal": "focal",
    "weighted_sigmoid": "sigmoid",
    "weighted_softmax": "softmax",
}
_BIFPN_FUSIONS = {"fast_attention": "weighted", "sum": "sum"}
# The extractors whose feature maps our backbones may take from other layers.
_TAPPED_ELSEWHERE = ("ssd_mobilenet_v3", "ssd_inception_v3", "ssd_inception_resnet")
_NORM_EPSILON = 1e-3
# A sigmoid class layer starts with this bias, which gives each class a probability of 1%.
_SIGMOID_BIAS = -4.6
_BOX_COORDINATES = 4


def translate_ssd(ssd: Section) -> Settings:
    extractor = ssd.feature_extractor
    settings: Settings = {"model.type": "ssd", **_backbone(extractor)}

    has_bifpn = "_bifpn" in extractor.type
    has_fpn = "_fpn" in extractor.type
    has_pooling_pyramid = extractor.type.endswith("_ppn")
    if has_bifpn or has_fpn or has_pooling_pyramid:
        predictor = ssd.box_predictor.require_choice("weight_shared_convolutional_box_predictor")
    else:
        predictor = ssd.box_predictor.require_choice("convolutional_box_predictor")

    if has_bifpn:
        settings |= _with_bifpn(ssd, predictor)
    elif has_fpn:
        settings |= _with_fpn(ssd, predictor)
    elif has_pooling_pyramid:
        settings |= _ssd_anchors(ssd) | _with_pooling_pyramid(ssd, predictor)
    else:
        settings |= _ssd_anchors(ssd) | _with_extra_layers(extractor, predictor)
    settings |= _hyperparams(ssd, predictor, activation="SWISH" if has_bifpn else "RELU_6")
    settings |= _matching(ssd)
    settings |= _losses(ssd)

    has_softmax = settings["model.ssd.class_loss"] == "softmax"
    bias = 0.0 if has_softmax else _SIGMOID_BIAS
    predictor.approximate_unless("class_prediction_bias_init", bias, f"it starts at {bias:g}")
    settings |= shared.translate_post_processing(ssd.post_processing, has_softmax)
    return settings | shared.translate_resizer(ssd.image_resizer)


def _backbone(extractor: Section) -> Settings:
    settings = shared.translate_backbone(extractor, "ssd", nearest="--config ssd_mobilenet_v2")
    spec = BACKBONES[settings["model.backbone"]]
    if spec.reads_resnet_settings:
        extractor.approximate_unless("depth_multiplier", 1, "it narrows all but the ResNet")
    if spec.width_setting == "depth_multiplier":
        settings["model.depth_multiplier"] = extractor.depth_multiplier
    if extractor.type.startswith(_TAPPED_ELSEWHERE):
        extractor.approximate("type", "the same network, but its maps may be tapped elsewhere")
    return settings


def _with_extra_layers(extractor: Section, predictor: Section) -> Settings:
    """Translates the original SSD and SSDLite, whose extra layers make the coarser maps."""
    is_lite = predictor.use_depthwise
    extras_follow_head = extractor.use_depthwise == is_lite
    return {
        "model.ssd.form": "lite" if is_lite else "classic",
        "model.ssd.separable_extras": "auto" if extras_follow_head else extractor.use_depthwise,
        "model.pyramid.channels": max(int(256 * extractor.depth_multiplier), 32),
    }


def _with_pooling_pyramid(ssd: Section, predictor: Section) -> Settings:
    ssd.anchor_generator.ssd_anchor_generator.require(reduce_boxes_in_lowest_layer=False)
    predictor.require(use_depthwise=False)
    predictor.approximate_unless("share_prediction_tower", True, "a head has one tower")
    return {
        "model.ssd.form": "pooling",
        "model.pyramid.channels": predictor.depth,
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
    }


def _with_fpn(ssd: Section, predictor: Section) -> Settings:
    """Translates RetinaNet and FPNLite."""
    extractor = ssd.feature_extractor
    is_lite = predictor.use_depthwise
    width = max(int(extractor.fpn.additional_layer_depth * extractor.depth_multiplier), 16)
    predictor.approximate_unless("depth", width, f"the head is as wide as the pyramid, {width}")
    extractor.approximate_unless("use_depthwise", is_lite, "the pyramid follows the predictor's")
    predictor.approximate_unless(
        "share_prediction_tower", is_lite, "a head has one separable tower, or two plain ones"
    )
    if predictor.kernel_size != 3:
        predictor.approximate("kernel_size", "it holds for the last layers; towers are 3 x 3")
    return shared.translate_pyramid_anchors(ssd.anchor_generator, extractor.fpn) | {
        "model.pyramid.chained": shared.is_tf2(extractor),
        "model.pyramid.smooth_top": shared.is_tf2(extractor),
        "model.ssd.form": "fpnlite" if is_lite else "fpn",
        "model.pyramid.channels": width,
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
    }


def _with_bifpn(ssd: Section, predictor: Section) -> Settings:
    """Translates EfficientDet."""
    bifpn = ssd.feature_extractor.bifpn
    if bifpn.combine_method not in _BIFPN_FUSIONS:
        bifpn.refuse("combine_method", "hvd_detect has only fast_attention and sum. Set one.")
    width = bifpn.num_filters
    predictor.approximate_unless("depth", width, f"the head is as wide as the pyramid, {width}")
    predictor.approximate_unless("use_depthwise", True, "EfficientDet's head is separable")
    predictor.approximate_unless("share_prediction_tower", False, "its head has two towers")
    ssd.ignore("add_background_class", "a class layer has no column for the background")
    return shared.translate_pyramid_anchors(ssd.anchor_generator, bifpn) | {
        "model.ssd.form": "efficientdet",
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
        "model.pyramid.type": "bifpn",
        "model.pyramid.channels": width,
        "model.pyramid.repeats": bifpn.num_iterations,
        "model.pyramid.fusion": _BIFPN_FUSIONS[bifpn.combine_method],
    }


def _ssd_anchors(ssd: Section) -> Settings:
    """Translates the `ssd_anchor_generator`, which also decides how many maps there are."""
    extractor = ssd.feature_extractor
    anchors = ssd.anchor_generator.require_choice("ssd_anchor_generator")
    anchors.require(base_anchor_height=1.0, base_anchor_width=1.0)

    maps = anchors.num_layers
    # Only this extractor has a map at stride 8.
    min_level = 3 if extractor.type.startswith("ssd_inception_v3") else 4
    max_level = min_level + maps - 1
    fewest_maps = 6 - min_level  # up to level 5
    most_maps = 10 - min_level  # up to level 9
    if not fewest_maps <= maps <= most_maps:
        anchors.refuse("num_layers", f"this backbone gives {fewest_maps} to {most_maps} maps.")

    strides = tuple(2**level for level in range(min_level, max_level + 1))
    if anchors.height_stride or anchors.width_stride:
        anchors.require(height_stride=strides, width_stride=strides)
    if anchors.height_offset or anchors.width_offset:
        centres = tuple(stride // 2 for stride in strides)
        anchors.require(height_stride=strides, height_offset=centres, width_offset=centres)
    if anchors.scales and len(anchors.scales) != maps:
        anchors.refuse("scales", f"there are {maps} layers. Give one for each.")
    extractor.approximate_unless("num_layers", maps, "the anchors' num_layers decides")

    interpolated_ratio = anchors.interpolated_scale_aspect_ratio
    return {
        "model.pyramid.min_level": min_level,
        "model.pyramid.max_level": max_level,
        "model.ssd.anchor_sizes": anchors.scales or (anchors.min_scale, anchors.max_scale),
        "model.ssd.anchor_ratios": shared.anchor_ratios(anchors),
        "model.ssd.anchor_between": 1 / interpolated_ratio if interpolated_ratio > 0 else None,
        "model.ssd.anchor_smallest": 0.1 if anchors.reduce_boxes_in_lowest_layer else None,
        "model.ssd.anchor_grid": "strides" if anchors.height_stride else "fitted",
    }


def _hyperparams(ssd: Section, predictor: Section, activation: str) -> Settings:
    """Translates the layers' norm and regulariser. The extractor's hold for the whole model."""
    extractor = ssd.feature_extractor
    hyperparams = extractor.conv_hyperparams
    norm = shared.batch_norm_of(hyperparams)
    weight_decay = shared.l2_weight(hyperparams)
    shared.report_other_l2_weight(predictor.conv_hyperparams, weight_decay)
    shared.report_dropout(predictor)
    extractor.approximate_unless(
        "override_base_feature_extractor_hyperparams",
        True,
        "the L2 weight and the norms' decay reach the backbone too",
    )
    _report_new_layers(hyperparams, activation, norm)
    _report_new_layers(predictor.conv_hyperparams, activation, norm)

    is_frozen = ssd.freeze_batchnorm or not norm.train
    if hyperparams.chosen == "group_norm":
        hyperparams.approximate("group_norm", "every norm is a group norm, of our own group size")
        our_norm = "group"
    elif is_frozen:
        our_norm = "frozen"
    elif hyperparams.chosen == "sync_batch_norm":
        our_norm = "sync"
    else:
        our_norm = "ghost"  # `fit_batch` chooses the size of its groups
    return {
        "model.ssd.kernel_size": predictor.kernel_size,
        "model.norm": our_norm,
        "model.norm_momentum": norm.decay,
        "optimizer.weight_decay": weight_decay,
    }


def _report_new_layers(hyperparams: Section, activation: str, in_force: Section) -> None:
    """Reports where layers ask for another activation, or another batch norm than is in force."""
    hyperparams.approximate_unless("activation", activation, f"the new layers have {activation}")
    if hyperparams.chosen is None:
        hyperparams.approximate_default("batch_norm", "none", "every new hidden layer has a norm")
    elif hyperparams.chosen != "group_norm":
        norm = shared.batch_norm_of(hyperparams)
        decay = in_force.decay
        norm.approximate_unless("epsilon", _NORM_EPSILON, f"{_NORM_EPSILON} in the new layers")
        norm.approximate_unless("scale", True, "every norm has a scale")
        norm.approximate_unless("decay", decay, f"all norms have one decay, {decay:g}")
        norm.approximate_unless("train", in_force.train, "all norms train, or none")


def _matching(ssd: Section) -> Settings:
    """Translates how anchors are matched to objects, and how their boxes are coded."""
    ssd.similarity_calculator.require_choice("iou_similarity")
    matcher = ssd.matcher.require_choice("argmax_matcher")
    coder = ssd.box_coder.require_choice("faster_rcnn_box_coder")
    matcher.require(ignore_thresholds=False, negatives_lower_than_unmatched=True)
    coder.require(x_scale=coder.y_scale, width_scale=coder.height_scale)
    return {
        "model.ssd.object_iou": matcher.matched_threshold,
        "model.ssd.background_iou": matcher.unmatched_threshold,
        "model.ssd.match_best": "first" if matcher.force_match_for_each_row else "off",
        "model.ssd.box_scales": (coder.y_scale, coder.height_scale),
    }


def _losses(ssd: Section) -> Settings:
    loss = ssd.loss
    ssd.require(normalize_loss_by_num_matches=True, negative_class_weight=1.0)
    loss.require(expected_loss_weights="NONE")
    kind, class_loss = loss.classification_loss.one_of(*_CLASS_LOSSES)
    box_loss, delta = shared.box_loss(loss.localization_loss)
    box_weight = loss.localization_weight
    if ssd.normalize_loc_loss_by_codesize:
        box_weight /= _BOX_COORDINATES
    settings: Settings = {
        "model.ssd.class_loss": _CLASS_LOSSES[kind],
        "model.ssd.class_weight": loss.classification_weight,
        "model.ssd.box_loss": box_loss,
        "model.ssd.box_delta": delta,
        "model.ssd.box_weight": box_weight,
        "model.ssd.mining": loss.has("hard_example_miner"),
    }
    if kind == "weighted_softmax":
        class_loss.require(logit_scale=1.0)
    elif kind == "weighted_sigmoid_focal":
        if class_loss.has("alpha"):
            settings["model.ssd.focal_alpha"] = class_loss.alpha
        else:
            # Without an alpha, positives and negatives both weigh 1, which is twice 0.5.
            settings["model.ssd.focal_alpha"] = 0.5
            settings["model.ssd.class_weight"] *= 2
        settings["model.ssd.focal_gamma"] = class_loss.gamma
    if loss.has("hard_example_miner"):
        settings |= _hard_example_mining(loss.hard_example_miner)
    return settings


def _hard_example_mining(miner: Section) -> Settings:
    miner.approximate_unless(
        "loss_type", "CLASSIFICATION", "anchors are ranked by their class loss"
    )
    if miner.iou_threshold < 0.99:
        miner.approximate("iou_threshold", "the hardest anchors count, however they overlap")
    # In a miner's fields, zero stands for no limit.
    if miner.max_negatives_per_positive:
        negatives_per_object = miner.max_negatives_per_positive
        least_negatives = miner.min_negatives_per_image
    else:
        negatives_per_object = 1e9
        least_negatives = 10**9
    return {
        "model.ssd.negatives_per_object": negatives_per_object,
        "model.ssd.least_negatives": least_negatives,
        "model.ssd.most_mined": miner.num_hard_examples or None,
    }
