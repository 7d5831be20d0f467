"""The `center_net` section of a pipeline config, and what the other sections say of keypoints."""

from pathlib import Path

import numpy as np

from hvd_detect.config.loading import Settings
from hvd_detect.data.formats.label_map import read_label_map
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.od_api import shared_sections as parts
from hvd_detect.od_api.field_verdicts import Fields
from hvd_detect.od_api.pipeline_file import lacking_model

_MOBILE = {"model.backbone": "mobilenet_v2", "model.zoo_backbone": True}
_EXTRACTORS: dict[str, Settings] = {
    "hourglass_104": {"model.backbone": "hourglass104", "model.norm": "sync"},
    "mobilenet_v2_fpn": _MOBILE | {"model.centernet.neck_widths": (64, 32, 24)},
    "mobilenet_v2": _MOBILE | {"model.centernet.neck": "deconvolution"},
    **{
        f"resnet_v1_{depth}_fpn": {
            "model.backbone": f"resnet{depth}",
            "model.resnet.layout": "keras",
        }
        for depth in (18, 34, 50, 101)
    },
    **{
        f"resnet_v2_{depth}": {
            "model.backbone": f"resnet{depth}_v2",
            "model.zoo_backbone": True,
            "model.centernet.neck": "deconvolution",
        }
        for depth in (50, 101)
    },
}
_HOURGLASS_PIXELS = (104.01362, 114.03423, 119.9166, 73.60277, 69.89082, 70.91508, True)
_PERSON = ("person", "/m/01g317")
_OTHER_TASKS = (
    "mask_estimation_task densepose_estimation_task track_estimation_task temporal_offset_task"
)


def translate_centernet(net: Fields) -> Settings:
    centres, boxes = net.object_center_params, net.object_detection_task
    for name in filter(net.has, _OTHER_TASKS.split()):
        net.refuse(name, "CenterNet learns only boxes and keypoints here. Remove it.")
    if not net.has("object_detection_task"):
        raise lacking_model(
            net.source, "a CenterNet without boxes", "one with object_detection_task"
        )
    focal = centres.classification_loss.one_of("penalty_reduced_logistic_focal_loss")[1]
    boxes.localization_loss.one_of("l1_localization_loss")
    settings: Settings = {
        "model.type": "centernet",
        "model.norm": "ghost",
        "model.norm_momentum": 0.99,
        "model.centernet.separable_heads": net.use_depthwise,
        "model.centernet.peak_iou": centres.min_box_overlap_iou,
        "model.centernet.focal_gamma": focal.alpha,
        "model.centernet.penalty_power": focal.beta,
        "model.centernet.class_weight": centres.object_center_loss_weight,
        "model.centernet.size_weight": boxes.task_loss_weight * boxes.scale_loss_weight,
        "model.centernet.offset_weight": boxes.task_loss_weight * boxes.offset_loss_weight,
        "model.detections.limit": centres.max_box_predictions,
        "model.detections.min_score": 0.0,
        "optimizer.weight_decay": 0.0,
    }
    settings |= _extractor(net.feature_extractor) | parts.resizer(net.image_resizer)
    tasks = net.keypoint_estimation_task
    if len(tasks) > 1:
        raise lacking_model(net.source, "several keypoint tasks", "one task with all keypoints")
    return settings | (_keypoints(net, tasks[0]) if tasks else {})


def _extractor(extractor: Fields) -> Settings:
    kind = extractor.type.removesuffix("_sep_conv")
    if kind not in _EXTRACTORS:
        name = f'the feature extractor "{kind}"'
        raise lacking_model(extractor.source, name, "--config centernet_r18_small")
    settings = dict(_EXTRACTORS[kind])
    pixels = *extractor.channel_means, *extractor.channel_stds, extractor.bgr_ordering
    usual = _HOURGLASS_PIXELS if kind == "hourglass_104" else (False,)
    if len(pixels) != len(usual) or not np.allclose(pixels, usual, atol=1e-3):
        how = "pixels are normalised as in this network's published model"
        extractor.approximate("channel_means channel_stds bgr_ordering", how)
    if kind.startswith("mobilenet"):
        settings["model.depth_multiplier"] = extractor.depth_multiplier
    if kind == "mobilenet_v2_fpn":
        is_separable = extractor.use_separable_conv or extractor.type.endswith("_sep_conv")
        settings["model.centernet.separable_neck"] = is_separable
    if kind == "mobilenet_v2":
        extractor.approximate("type", "its neck narrows by 3 x 3 convolutions, not by 1 x 1")
    return settings


def _keypoints(net: Fields, task: Fields) -> Settings:
    loss, spreads = task.loss, {each.key: each.value for each in task.keypoint_label_to_std}
    loss.localization_loss.one_of("l1_localization_loss")
    focal = loss.classification_loss.one_of("penalty_reduced_logistic_focal_loss")[1]
    theirs = net.object_center_params.classification_loss.penalty_reduced_logistic_focal_loss
    focal.require(alpha=theirs.alpha, beta=theirs.beta)
    names, path = None, net.keypoint_label_map_path
    if Path(path).is_file():
        names = read_label_map(path).keypoints or None
    elif task.keypoint_class_name in _PERSON and spreads.keys() in ({}.keys(), COCO_SIGMAS.keys()):
        names = tuple(COCO_SIGMAS)
    if not names:
        task.approximate("keypoint_label_to_std", f"left out, since {path} names no keypoints")
    task.ignore("keypoint_class_name", "the data shows which classes have keypoints")
    weights = [
        getattr(task, f"keypoint_{x}_loss_weight") for x in ("heatmap", "offset", "regression")
    ]
    return {
        "model.type": "keypoint_centernet",
        "model.keypoints.names": names,
        "model.centernet.keypoint_spreads": names and tuple(spreads.get(x, 1.0) for x in names),
        "model.centernet.keypoint_weights": tuple(task.task_loss_weight * x for x in weights),
        "model.centernet.offset_radius": task.offset_peak_radius,
        "model.centernet.offset_per_keypoint": task.per_keypoint_offset,
    }


def keypoints_elsewhere(pipeline: Fields, names: tuple[str, ...] | None) -> Settings:
    """What the augmentation and the scoring say of keypoints."""
    settings: Settings = {}
    for step in pipeline.train_config.data_augmentation_options:
        if step.chosen == "random_horizontal_flip":
            twins = step.random_horizontal_flip.keypoint_flip_permutation
            settings["model.keypoints.mirrored"] = twins or None
    scoring = pipeline.eval_config
    edges = tuple(end for edge in scoring.keypoint_edge for end in (edge.start, edge.end))
    for metric in (each.coco_keypoint_metrics for each in scoring.parameterized_metric):
        metric.ignore("class_label", "every class with keypoints is scored")
        sigmas = {each.key: each.value for each in metric.keypoint_label_to_sigmas}
        if names and sigmas.keys() >= set(names):
            settings["scoring.sigmas"] = tuple(sigmas[name] for name in names)
        else:
            metric.approximate("keypoint_label_to_sigmas", "scoring.sigmas decides")
    return settings | {"model.keypoints.edges": edges or None}
