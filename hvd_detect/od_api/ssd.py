"""The `ssd` section of a pipeline config. RetinaNet's configs are of this kind too."""

from hvd_detect.config.loading import Settings
from hvd_detect.od_api import shared_sections as parts
from hvd_detect.od_api.field_verdicts import Fields

_SHARED = "weight_shared_convolutional_box_predictor"
_CLASS_LOSSES = {"weighted_sigmoid_focal": "focal", "weighted_sigmoid": "sigmoid"}
_CLASS_LOSSES |= {"weighted_softmax": "softmax"}
_NORM_EPSILON, _FIRST_BIAS = 1e-3, -4.6


def translate_ssd(ssd: Fields) -> Settings:
    extractor = ssd.feature_extractor
    backbone = parts.backbone(extractor, "ssd", "--config ssd_mobilenet_v2")
    is_bifpn, is_pooled = "_bifpn" in extractor.type, extractor.type.endswith("_ppn")
    has_pyramid = is_bifpn or "_fpn" in extractor.type
    kind = _SHARED if has_pyramid or is_pooled else "convolutional_box_predictor"
    predictor = ssd.box_predictor.one_of(kind)[1]
    settings: Settings = {"model.type": "ssd", "model.backbone": backbone}
    settings |= parts.as_in_the_zoo(backbone)
    if backbone.startswith("resnet"):
        settings |= parts.resnet(extractor)
        extractor.approximate_unless("depth_multiplier", 1, "it narrows all but the ResNet")
    if backbone.startswith(("mobile", "inception_v2")):
        settings["model.depth_multiplier"] = extractor.depth_multiplier
    if backbone.startswith(("mobilenet_v3", "inception_v3", "inception_resnet")):
        extractor.approximate("type", "the same network, but its maps may be tapped elsewhere")
    if has_pyramid:
        settings |= (_with_bifpn if is_bifpn else _with_pyramid)(ssd, predictor)
    else:
        settings |= _anchors_by_map(ssd, backbone)
        settings |= (_with_pools if is_pooled else _with_extras)(ssd, predictor)
    settings |= _layers(ssd, predictor, "SWISH" if is_bifpn else "RELU_6")
    settings |= _matching(ssd) | _losses(ssd)
    has_softmax = settings["model.ssd.class_loss"] == "softmax"
    bias = 0.0 if has_softmax else _FIRST_BIAS
    predictor.approximate_unless("class_prediction_bias_init", bias, f"it starts at {bias:g}")
    settings |= parts.detections(ssd.post_processing, has_softmax)
    return settings | parts.resizer(ssd.image_resizer)


def _with_extras(ssd: Fields, predictor: Fields) -> Settings:
    extractor, is_lite = ssd.feature_extractor, predictor.use_depthwise
    is_alike = extractor.use_depthwise == is_lite
    return {
        "model.ssd.form": "lite" if is_lite else "classic",
        "model.ssd.separable_extras": "auto" if is_alike else extractor.use_depthwise,
        "model.pyramid.channels": max(int(256 * extractor.depth_multiplier), 32),
    }


def _with_pools(ssd: Fields, predictor: Fields) -> Settings:
    ssd.anchor_generator.ssd_anchor_generator.require(reduce_boxes_in_lowest_layer=False)
    predictor.require(use_depthwise=False)
    predictor.approximate_unless("share_prediction_tower", True, "a head has one tower")
    return {
        "model.ssd.form": "pooling",
        "model.pyramid.channels": predictor.depth,
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
    }


def _with_bifpn(ssd: Fields, predictor: Fields) -> Settings:
    bifpn, fusions = ssd.feature_extractor.bifpn, {"fast_attention": "weighted", "sum": "sum"}
    if bifpn.combine_method not in fusions:
        bifpn.refuse("combine_method", "hvd_detect has only fast_attention and sum. Set one.")
    width = bifpn.num_filters
    predictor.approximate_unless("depth", width, f"the head is as wide as the pyramid, {width}")
    predictor.approximate_unless("use_depthwise", True, "EfficientDet's head is separable")
    predictor.approximate_unless("share_prediction_tower", False, "its head has two towers")
    ssd.ignore("add_background_class", "a class layer has no column for the background")
    return parts.pyramid_anchors(ssd.anchor_generator, bifpn) | {
        "model.ssd.form": "efficientdet",
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
        "model.pyramid.type": "bifpn",
        "model.pyramid.channels": width,
        "model.pyramid.repeats": bifpn.num_iterations,
        "model.pyramid.fusion": fusions[bifpn.combine_method],
    }


def _anchors_by_map(ssd: Fields, backbone: str) -> Settings:
    extractor = ssd.feature_extractor
    _, options = ssd.anchor_generator.one_of("ssd_anchor_generator")
    options.require(base_anchor_height=1.0, base_anchor_width=1.0)
    first = 3 if backbone == "inception_v3" else 4
    if not 6 <= first + options.num_layers <= 10:
        options.refuse("num_layers", f"this backbone gives {6 - first} to {10 - first} maps.")
    strides = tuple(2 ** (first + number) for number in range(options.num_layers))
    if options.height_stride or options.width_stride:
        options.require(height_stride=strides, width_stride=strides)
    if options.height_offset or options.width_offset:
        halves = tuple(stride // 2 for stride in strides)
        options.require(height_stride=strides, height_offset=halves, width_offset=halves)
    if options.scales and len(options.scales) != options.num_layers:
        options.refuse("scales", f"there are {options.num_layers} layers. Give one for each.")
    extractor.approximate_unless(
        "num_layers", options.num_layers, "the anchors' num_layers decides"
    )
    between = options.interpolated_scale_aspect_ratio
    return {
        "model.pyramid.min_level": first,
        "model.pyramid.max_level": first + options.num_layers - 1,
        "model.ssd.anchor_sizes": options.scales or (options.min_scale, options.max_scale),
        "model.ssd.anchor_ratios": parts.ratios(options),
        "model.ssd.anchor_between": 1 / between if between > 0 else None,
        "model.ssd.anchor_smallest": 0.1 if options.reduce_boxes_in_lowest_layer else None,
        "model.ssd.anchor_grid": "strides" if options.height_stride else "fitted",
    }


def _with_pyramid(ssd: Fields, predictor: Fields) -> Settings:
    extractor, is_lite = ssd.feature_extractor, predictor.use_depthwise
    width = max(int(extractor.fpn.additional_layer_depth * extractor.depth_multiplier), 16)
    predictor.approximate_unless("depth", width, f"the head is as wide as the pyramid, {width}")
    extractor.approximate_unless("use_depthwise", is_lite, "the pyramid follows the predictor's")
    towers = "one separable tower, or two plain ones"
    predictor.approximate_unless("share_prediction_tower", is_lite, f"a head has {towers}")
    if predictor.kernel_size != 3:
        predictor.approximate("kernel_size", "it holds for the last layers; towers are 3 x 3")
    is_tf2 = extractor.type.endswith("_keras")
    return parts.pyramid_anchors(ssd.anchor_generator, extractor.fpn) | {
        "model.pyramid.chained": is_tf2,
        "model.pyramid.smooth_top": is_tf2,
        "model.ssd.form": "fpnlite" if is_lite else "fpn",
        "model.pyramid.channels": width,
        "model.ssd.convolutions": predictor.num_layers_before_predictor,
    }


def _layers(ssd: Fields, predictor: Fields, activation: str) -> Settings:
    """The layers' settings. A batch norm that trains is ghost, until the batch is known."""
    extractor = ssd.feature_extractor
    layers, norm = extractor.conv_hyperparams, parts.batch_norm(extractor.conv_hyperparams)
    weight = parts.l2_weight(layers)
    parts.l2_weight(predictor.conv_hyperparams, weight)
    parts.note_dropout(predictor)
    extractor.approximate_unless(
        "override_base_feature_extractor_hyperparams",
        True,
        "the L2 weight and the norms' decay reach the backbone too",
    )
    for each in (layers, predictor.conv_hyperparams):
        each.approximate_unless("activation", activation, f"the new layers have {activation}")
        if each.chosen is None:
            each.approximate_default("batch_norm", "none", "every new hidden layer has a norm")
        if each.chosen in (None, "group_norm"):
            continue
        options = parts.batch_norm(each)
        options.approximate_unless("epsilon", _NORM_EPSILON, f"{_NORM_EPSILON} in the new layers")
        options.approximate_unless("scale", True, "every norm has a scale")
        options.approximate_unless("decay", norm.decay, f"all norms have one decay, {norm.decay:g}")
        options.approximate_unless("train", norm.train, "all norms train, or none")
    kind = {"sync_batch_norm": "sync", "group_norm": "group"}.get(layers.chosen or "", "ghost")
    if kind == "group":
        layers.approximate("group_norm", "every norm is a group norm, of our own group size")
    is_frozen = ssd.freeze_batchnorm or not norm.train
    return {
        "model.ssd.kernel_size": predictor.kernel_size,
        "model.norm": "frozen" if is_frozen and kind != "group" else kind,
        "model.norm_momentum": norm.decay,
        "optimizer.weight_decay": weight,
    }


def _matching(ssd: Fields) -> Settings:
    ssd.similarity_calculator.one_of("iou_similarity")
    matcher, coder = ssd.matcher.one_of("argmax_matcher")[1], ssd.box_coder
    coder = coder.one_of("faster_rcnn_box_coder")[1]
    matcher.require(ignore_thresholds=False, negatives_lower_than_unmatched=True)
    coder.require(x_scale=coder.y_scale, width_scale=coder.height_scale)
    return {
        "model.ssd.object_iou": matcher.matched_threshold,
        "model.ssd.background_iou": matcher.unmatched_threshold,
        "model.ssd.match_best": "first" if matcher.force_match_for_each_row else "off",
        "model.ssd.box_scales": (coder.y_scale, coder.height_scale),
    }


def _losses(ssd: Fields) -> Settings:
    loss = ssd.loss
    ssd.require(normalize_loss_by_num_matches=True, negative_class_weight=1.0)
    loss.require(expected_loss_weights="NONE")
    kind, options = loss.classification_loss.one_of(*_CLASS_LOSSES)
    box_loss, delta = parts.box_loss(loss.localization_loss)
    settings: Settings = {
        "model.ssd.class_loss": _CLASS_LOSSES[kind],
        "model.ssd.class_weight": loss.classification_weight,
        "model.ssd.box_loss": box_loss,
        "model.ssd.box_delta": delta,
        "model.ssd.box_weight": loss.localization_weight
        / (1, 4)[ssd.normalize_loc_loss_by_codesize],
        "model.ssd.mining": loss.has("hard_example_miner"),
    }
    if kind == "weighted_softmax":
        options.require(logit_scale=1.0)
    elif kind == "weighted_sigmoid_focal":
        # Without an alpha, both sides weigh 1.
        settings["model.ssd.class_weight"] *= 1 if options.has("alpha") else 2
        settings["model.ssd.focal_alpha"] = options.alpha if options.has("alpha") else 0.5
        settings["model.ssd.focal_gamma"] = options.gamma
    return settings | (_mining(loss.hard_example_miner) if settings["model.ssd.mining"] else {})


def _mining(miner: Fields) -> Settings:
    miner.approximate_unless(
        "loss_type", "CLASSIFICATION", "anchors are ranked by their class loss"
    )
    if miner.iou_threshold < 0.99:
        miner.approximate("iou_threshold", "the hardest anchors count, however they overlap")
    # Zero stands for no limit.
    return {
        "model.ssd.negatives_per_object": miner.max_negatives_per_positive or 1e9,
        "model.ssd.least_negatives": (
            miner.min_negatives_per_image if miner.max_negatives_per_positive else 10**9
        ),
        "model.ssd.most_mined": miner.num_hard_examples or None,
    }
