"""Translates the `center_net` section of a pipeline config, and all that it says of keypoints."""

from pathlib import Path

import numpy as np

from hvd_detect.config.loading import Settings
from hvd_detect.data.formats.label_map import read_label_map
from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.od_api.field_verdicts import Section
from hvd_detect.od_api.pipeline_file import lacking_model
from hvd_detect.od_api.shared_sections import translate_resizer

_MOBILENET = {"model.backbone": "mobilenet_v2", "model.zoo_backbone": True}
# Our settings for each of their feature extractors.
_EXTRACTORS: dict[str, Settings] = {
    "hourglass_104": {"model.backbone": "hourglass104", "model.norm": "sync"},
    "mobilenet_v2_fpn": _MOBILENET | {"model.centernet.neck_widths": (64, 32, 24)},
    "mobilenet_v2": _MOBILENET | {"model.centernet.neck": "deconvolution"},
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
# The published hourglass normalises its pixels so, in BGR order. The other networks set neither.
_HOURGLASS_MEANS = (104.01362, 114.03423, 119.9166)
_HOURGLASS_DEVIATIONS = (73.60277, 69.89082, 70.91508)
_NAMES_OF_PERSON = ("person", "/m/01g317")
_LACKING_TASKS = (
    "mask_estimation_task",
    "densepose_estimation_task",
    "track_estimation_task",
    "temporal_offset_task",
)
_FOCAL_LOSS = "penalty_reduced_logistic_focal_loss"


def translate_centernet(net: Section) -> Settings:
    for name in _LACKING_TASKS:
        if net.has(name):
            net.refuse(name, "CenterNet learns only boxes and keypoints here. Remove it.")
    if not net.has("object_detection_task"):
        nearest = "one with object_detection_task"
        raise lacking_model(net.source, "a CenterNet without boxes", nearest)
    centres = net.object_center_params
    boxes = net.object_detection_task
    focal = centres.classification_loss.require_choice(_FOCAL_LOSS)
    boxes.localization_loss.require_choice("l1_localization_loss")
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
    settings |= _extractor(net.feature_extractor)
    settings |= translate_resizer(net.image_resizer)
    keypoint_tasks = net.keypoint_estimation_task
    if len(keypoint_tasks) > 1:
        raise lacking_model(net.source, "several keypoint tasks", "one task with all keypoints")
    if keypoint_tasks:
        settings |= _keypoints(net, keypoint_tasks[0], centres_focal=focal)
    return settings


def _extractor(extractor: Section) -> Settings:
    kind = extractor.type.removesuffix("_sep_conv")
    if kind not in _EXTRACTORS:
        name = f'the feature extractor "{kind}"'
        raise lacking_model(extractor.source, name, "--config centernet_r18_small")
    settings = dict(_EXTRACTORS[kind])
    if not _has_published_normalisation(extractor, kind):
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


def _has_published_normalisation(extractor: Section, kind: str) -> bool:
    statistics = extractor.channel_means + extractor.channel_stds
    is_bgr = extractor.bgr_ordering
    if kind != "hourglass_104":
        return not statistics and not is_bgr
    published = _HOURGLASS_MEANS + _HOURGLASS_DEVIATIONS
    if len(statistics) != len(published):
        return False
    return is_bgr and np.allclose(statistics, published, atol=1e-3)


def _keypoints(net: Section, task: Section, centres_focal: Section) -> Settings:
    task.loss.localization_loss.require_choice("l1_localization_loss")
    focal = task.loss.classification_loss.require_choice(_FOCAL_LOSS)
    focal.require(alpha=centres_focal.alpha, beta=centres_focal.beta)

    spread_by_name = {entry.key: entry.value for entry in task.keypoint_label_to_std}
    may_be_coco = not spread_by_name or spread_by_name.keys() == COCO_SIGMAS.keys()
    label_map = net.keypoint_label_map_path
    names = None
    if Path(label_map).is_file():
        names = read_label_map(label_map).keypoints or None
    elif task.keypoint_class_name in _NAMES_OF_PERSON and may_be_coco:
        names = tuple(COCO_SIGMAS)
    if names:
        spreads = tuple(spread_by_name.get(name, 1.0) for name in names)
    else:
        spreads = None
        task.approximate("keypoint_label_to_std", f"left out, since {label_map} names no keypoints")
    task.ignore("keypoint_class_name", "the data shows which classes have keypoints")

    return {
        "model.type": "keypoint_centernet",
        "model.keypoints.names": names,
        "model.centernet.keypoint_spreads": spreads,
        "model.centernet.keypoint_weights": (
            task.task_loss_weight * task.keypoint_heatmap_loss_weight,
            task.task_loss_weight * task.keypoint_offset_loss_weight,
            task.task_loss_weight * task.keypoint_regression_loss_weight,
        ),
        "model.centernet.offset_radius": task.offset_peak_radius,
        "model.centernet.offset_per_keypoint": task.per_keypoint_offset,
    }


def keypoints_outside_model(pipeline: Section, names: tuple[str, ...] | None) -> Settings:
    """Translates what the augmentation and the evaluation say of the keypoints of these names."""
    settings: Settings = {}
    for step in pipeline.train_config.data_augmentation_options:
        if step.chosen == "random_horizontal_flip":
            permutation = step.random_horizontal_flip.keypoint_flip_permutation
            settings["model.keypoints.mirrored"] = permutation or None

    evaluation = pipeline.eval_config
    for entry in evaluation.parameterized_metric:
        metric = entry.coco_keypoint_metrics
        metric.ignore("class_label", "every class with keypoints is scored")
        sigmas = {sigma.key: sigma.value for sigma in metric.keypoint_label_to_sigmas}
        if names and all(name in sigmas for name in names):
            settings["scoring.sigmas"] = tuple(sigmas[name] for name in names)
        else:
            metric.approximate("keypoint_label_to_sigmas", "scoring.sigmas decides")

    ends_of_edges = []
    for edge in evaluation.keypoint_edge:
        ends_of_edges += [edge.start, edge.end]
    settings["model.keypoints.edges"] = tuple(ends_of_edges) or None
    return settings
