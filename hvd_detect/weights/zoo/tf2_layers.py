"""Which layer of a TensorFlow 2 zoo checkpoint each of ours is."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hvd_detect.config.schema import ModelConfig
from hvd_detect.geometry.anchors import anchors_per_cell
from hvd_detect.models.registry import spec_of
from hvd_detect.weights.zoo.stored import Layer, MisfitError, Stored

_EXTRACTOR, _HEAD = "model/_feature_extractor", "model/_box_predictor"
_BOXES, _CLASSES = "box_encodings", "class_predictions_with_background"
_BOX_LAYERS, _CLASS_LAYERS = "_box_encoder_layers", "_class_predictor_layers"
_X_FIRST = [1, 0, 3, 2]
_TOWERS = {"tower": "", "box_tower": "Box", "class_tower": "Class"}
_RESNET_ORDER = ("stem", "conv1", "conv2", "shortcut", "conv3")


def backbone_layers(stored: Stored, config: ModelConfig, ours: Sequence[str]) -> dict[str, Layer]:
    """Keras numbers a network's layers by their depth, and keeps no names."""
    if not (config.has_resnet or config.backbone in ("mobilenet_v1", "mobilenet_v2")):
        raise MisfitError("is of TensorFlow 2, of which we read ResNets and MobileNet v1 and v2")
    networks: dict[str, dict[int, str]] = defaultdict(dict)
    for layer in stored.layers:
        if found := re.fullmatch(r"(.*)layer_with_weights-(\d+)", layer):
            networks[found[1]][int(found[2])] = layer
    parts = [max(networks.values(), key=len, default={})]
    parts += [x for name, x in networks.items() if "box_classifier" in name and x is not parts[0]]
    layers = [part[number] for part in parts for number in sorted(part)]
    norms = [layer for layer in layers if stored.is_norm(layer)]
    convolutions = [layer for layer in layers if layer not in norms]
    if not len(ours) == len(convolutions) == len(norms):
        raise MisfitError(f"has {len(norms)} normed layers where {config.backbone} has {len(ours)}")
    if config.has_resnet:
        blocks = list(dict.fromkeys(name.rpartition("/")[0] for name in ours))
        places = {x: x.rpartition("/") for x in ours}
        ours = sorted(
            ours, key=lambda x: (blocks.index(places[x][0]), _RESNET_ORDER.index(places[x][2]))
        )
    return {x: stored.read(*pair) for x, *pair in zip(ours, convolutions, norms, strict=True)}


def other_layers(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    """The layers after the backbone. A class layer needs a column for each id, and no more."""
    heads = spec_of(config).zoo_heads
    if heads == "ssd":
        return (_fpn if config.ssd.has_pyramid else _classic)(stored, config, ids)
    has_one_map = heads == "faster_rcnn" and not config.pyramid.enabled
    return _faster_rcnn(stored, config, ids) if has_one_map else {}


def _classic(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    layers, pyramid = dict[str, Layer](), config.pyramid
    for number, level in enumerate(range(pyramid.min_level, pyramid.max_level + 1)):
        extra = f"{_EXTRACTOR}/feature_map_generator/convolutions/{number}"
        heads = f"{_HEAD}/_prediction_heads"
        boxes = stored.read(f"{heads}/{_BOXES}/{number}/{_BOX_LAYERS}/0")
        classes = stored.read(f"{heads}/{_CLASSES}/{number}/{_CLASS_LAYERS}/0")
        anchors = np.arange(len(boxes.get("bias", ())) // 4)
        layers |= {
            f"extra{level}/narrow": stored.read(f"{extra}/0", f"{extra}/1"),
            f"extra{level}/strided": stored.read(f"{extra}/3", f"{extra}/4"),
            f"head/boxes/level{level}": _columns(boxes, anchors, 4, _X_FIRST),
            f"head/classes/level{level}": _classes(classes, anchors, ids, config.ssd.has_softmax),
        }
    return layers


def _fpn(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    if not config.pyramid.chained:
        return {}
    generator, anchors = f"{_EXTRACTOR}/_fpn_features_generator", _anchor_order(config)
    layers = {"pyramid/lateral5": stored.read(f"{generator}/top_layers/0")}
    for number, level in enumerate(range(config.pyramid.min_level, config.pyramid.max_level + 1)):
        block = f"{generator}/conv_layers/{4 - level}"
        if level < 5:
            layers[f"pyramid/lateral{level}"] = stored.read(
                f"{generator}/residual_blocks/{4 - level}/0"
            )
        elif level > 5:
            block = f"{_EXTRACTOR}/_coarse_feature_layers/{level - 6}"
        output = stored.read(f"{block}/0", f"{block}/1")
        layers |= {f"pyramid/output{level}": output, f"pyramid/output{level}/spatial": output}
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
    return layers | {
        "head/before_boxes": boxes,
        "head/before_classes": classes,
        "head/boxes": _columns(boxes, anchors, 4, _X_FIRST),
        "head/classes": _classes(classes, anchors, ids, config.ssd.has_softmax),
    }


def _faster_rcnn(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    first, second = "model/_first_stage_box_predictor", "model/_mask_rcnn_box_predictor"
    anchors = _anchor_order(config)
    proposals = stored.read(f"{first}/_prediction_heads/{_BOXES}/0/{_BOX_LAYERS}/0")
    scores = stored.read(f"{first}/_prediction_heads/{_CLASSES}/0/{_CLASS_LAYERS}/0")
    objects, background = (_columns(scores, anchors, 2, [column]) for column in (1, 0))
    boxes = stored.read(f"{second}/_box_prediction_head/{_BOX_LAYERS}/1")
    classes = stored.read(f"{second}/_class_prediction_head/{_CLASS_LAYERS}/1")
    by_class = [4 * (id - 1) + column for id in ids for column in _X_FIRST]
    shape = (4 * max(ids), by_class) if config.box_head.per_class else (4, _X_FIRST)
    return {
        "rpn/conv": stored.read(f"{first}_first_conv/layer_with_weights-0"),
        "rpn/boxes": _columns(proposals, anchors, 4, _X_FIRST),
        # A softmax of two is the sigmoid of their difference.
        "rpn/objectness": {name: objects[name] - background[name] for name in objects},
        "box_head/boxes": _columns(boxes, np.arange(1), *shape),
        "box_head/classes": _classes(classes, np.arange(1), ids, background=True),
    }


def _anchor_order(config: ModelConfig) -> np.ndarray:
    """Theirs run through the scales first, and ours through the ratios."""
    return (
        np.arange(anchors_per_cell(config.anchors))
        .reshape(len(config.anchors.ratios), -1)
        .T.ravel()
    )


def _classes(layer: Layer, anchors: np.ndarray, ids: Sequence[int], background: bool) -> Layer:
    """A class layer in our order. Their background is column 0, and ours is the last, if any."""
    return _columns(layer, anchors, max(ids) + 1, [*ids, *([0] if background else [])])


def _columns(layer: Layer, anchors: np.ndarray, width: int, columns: Sequence[int]) -> Layer:
    """The columns of each anchor. Empty unless the layer has `width` outputs for each."""
    if len(layer.get("bias", ())) != len(anchors) * width or not len(anchors):
        return {}
    chosen = (anchors[:, None] * width + columns).ravel()
    return {name: layer[name][..., chosen] for name in ("kernel", "bias")}
