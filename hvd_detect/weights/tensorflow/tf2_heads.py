"""Which layer of a TensorFlow 2 zoo checkpoint each of ours after the backbone is."""

from collections.abc import Sequence
from itertools import count, product

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.registry import spec_of
from hvd_detect.weights.tensorflow import columns
from hvd_detect.weights.tensorflow.stored import Layer, Stored

_EXTRACTOR, _HEAD = "model/_feature_extractor", "model/_box_predictor"
_BOXES, _CLASSES = "box_encodings", "class_predictions_with_background"
_BOX_LAYERS, _CLASS_LAYERS = "_box_encoder_layers", "_class_predictor_layers"
_TOWERS = {"tower": "", "box_tower": "Box", "class_tower": "Class"}
_CENTERNET_HEADS = {
    "head/{}/classes": "object_center",
    "head/{}/sides": "box.Sscale",
    "head/{}/offsets": "box.Soffset",
    "keypoint_head/{}/heatmaps": ".*.Skeypoint.Sheatmap",
    "keypoint_head/{}/offsets": ".*.Skeypoint.Soffset",
    "keypoint_head/{}/regression": ".*.Skeypoint.Sregression",
}


def other_layers(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    """A class layer needs a column for each id, and no more."""
    heads = spec_of(config).zoo_heads
    if heads == "ssd" and config.ssd.has_pyramid:
        neck = _bifpn if config.pyramid.type == "bifpn" else _fpn
        return neck(stored, config) | _shared_head(stored, config, ids)
    if heads == "ssd":
        return _classic(stored, config, ids)
    if heads == "centernet":
        return _centernet_neck(stored, config) | _centernet_heads(stored, ids)
    has_one_map = heads == "faster_rcnn" and not config.pyramid.enabled
    return _faster_rcnn(stored, config, ids) if has_one_map else {}


def _classic(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    layers, pyramid = dict[str, Layer](), config.pyramid
    for number, level in enumerate(range(pyramid.min_level, pyramid.max_level + 1)):
        extra = f"{_EXTRACTOR}/feature_map_generator/convolutions/{number}"
        heads = f"{_HEAD}/_prediction_heads"
        boxes = stored.read(f"{heads}/{_BOXES}/{number}/{_BOX_LAYERS}/0")
        classes = stored.read(f"{heads}/{_CLASSES}/{number}/{_CLASS_LAYERS}/0")
        layers |= columns.ssd_outputs(boxes, classes, config, ids, level) | {
            f"extra{level}/narrow": stored.read(f"{extra}/0", f"{extra}/1"),
            f"extra{level}/strided": stored.read(f"{extra}/3", f"{extra}/4"),
        }
    return layers


def _fpn(stored: Stored, config: ModelConfig) -> dict[str, Layer]:
    if not config.pyramid.chained:
        return {}
    generator = f"{_EXTRACTOR}/_fpn_features_generator"
    layers = {"pyramid/lateral5": stored.read(f"{generator}/top_layers/0")}
    for level in range(config.pyramid.min_level, config.pyramid.max_level + 1):
        block = f"{generator}/conv_layers/{4 - level}"
        if level < 5:
            lateral = f"{generator}/residual_blocks/{4 - level}/0"
            layers[f"pyramid/lateral{level}"] = stored.read(lateral)
        elif level > 5:
            block = f"{_EXTRACTOR}/_coarse_feature_layers/{level - 6}"
        layers[f"pyramid/output{level}"] = stored.read(f"{block}/0", f"{block}/1")
    return layers


def _bifpn(stored: Stored, config: ModelConfig) -> dict[str, Layer]:
    """Their nodes are numbered in turn, after one for each level above the backbone's."""
    pyramid, stage, layers = config.pyramid, f"{_EXTRACTOR}/_bifpn_stage", {}
    levels = range(pyramid.min_level, pyramid.max_level + 1)
    way = [*(f"down{n}" for n in reversed(levels[:-1])), *(f"up{n}" for n in levels[1:])]
    nodes = ["top" if level == 6 else "" for level in range(6, levels.stop)]
    nodes += [f"pass{number}/{node}" for number in range(pyramid.repeats) for node in way]
    for number, node in enumerate(nodes):
        entry, block = (
            f"{stage}/node_{x}/{number}" for x in ("input_blocks", "post_combine_block")
        )
        layers[f"pyramid/{node}/entry"] = stored.read(f"{entry}/0/1/0", f"{entry}/0/1/1")
        layers[f"pyramid/{node}"] = stored.read(f"{block}/1", f"{block}/2")
        fusion = stored.read(f"{stage}/node_combine_op/{number}")
        layers[f"pyramid/{node}/fusion"] = {name: x.ravel() for name, x in fusion.items()}
    return layers


def _shared_head(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    if not (config.pyramid.chained or config.pyramid.type == "bifpn"):
        return {}
    layers = {}
    for number, level in enumerate(range(config.pyramid.min_level, config.pyramid.max_level + 1)):
        for tower, kind in _TOWERS.items():
            norms = (
                f"{_HEAD}/_base_tower_layers_for_heads/{_CLASSES if kind == 'Class' else _BOXES}"
            )
            for depth in range(config.ssd.convolutions):
                shared = f"{_HEAD}/_head_scope_conv_layers/{kind}PredictionTower/{depth}"
                name = f"head/{tower}/conv{depth + 1}"
                layers[name] = stored.read(shared, f"{norms}/{number}/{3 * depth + 1}")
                layers[f"{name}/level{level}"] = layers[name]
    boxes = stored.read(f"{_HEAD}/_box_prediction_head/{_BOX_LAYERS}/0")
    classes = stored.read(f"{_HEAD}/_prediction_heads/{_CLASSES}/{_CLASS_LAYERS}/0")
    return layers | columns.ssd_outputs(boxes, classes, config, ids)


def _centernet_neck(stored: Stored, config: ModelConfig) -> dict[str, Layer]:
    theirs = (f"{_EXTRACTOR}/_feature_extractor_model/layer_with_weights-{n}" for n in count(1))
    is_pyramid = config.centernet.neck == "fpn"
    layers = {"neck/lateral5": stored.read(next(theirs))} if is_pyramid else {}
    for level in (4, 3, 2):
        if is_pyramid:
            layers[f"neck/lateral{level}"] = stored.read(next(theirs))
            layers[f"neck/output{level}"] = stored.read(next(theirs), next(theirs))
            continue
        layers[f"neck/narrow{level}"] = stored.read(next(theirs), next(theirs))
        if transposed := stored.read(next(theirs), next(theirs)):
            kernel = transposed["kernel"][::-1, ::-1].swapaxes(2, 3)
            layers[f"neck/up{level}"] = transposed | {"kernel": kernel}
    return layers


def _centernet_heads(stored: Stored, ids: Sequence[int]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for stack, (ours, theirs) in product(range(2), _CENTERNET_HEADS.items()):
        pattern = f"model/_prediction_head_dict/{theirs}/{stack}/layer_with_weights-"
        hidden, output = (stored.read(stored.first(f"{pattern}{n}")) for n in (0, 1))
        if ours.endswith("classes"):
            output = columns.by_class(output, np.arange(1), ids)
        elif not ours.endswith("heatmaps"):
            output = columns.x_first(output)
        name = ours.format(f"stack{stack}")
        layers |= {f"{name}/hidden": hidden, f"{name}/output": output}
    return layers


def _faster_rcnn(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    first, second = "model/_first_stage_box_predictor", "model/_mask_rcnn_box_predictor"
    proposals = stored.read(f"{first}/_prediction_heads/{_BOXES}/0/{_BOX_LAYERS}/0")
    scores = stored.read(f"{first}/_prediction_heads/{_CLASSES}/0/{_CLASS_LAYERS}/0")
    boxes = stored.read(f"{second}/_box_prediction_head/{_BOX_LAYERS}/1")
    classes = stored.read(f"{second}/_class_prediction_head/{_CLASS_LAYERS}/1")
    return {
        "rpn/conv": stored.read(f"{first}_first_conv/layer_with_weights-0"),
        **columns.rpn_outputs(proposals, scores, config),
        **columns.box_head_outputs(boxes, classes, config, ids),
    }
