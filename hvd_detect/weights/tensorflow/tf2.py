"""Which layer of a TensorFlow 2 zoo checkpoint each of our backbone's is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise, product

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.efficientnet import EFFICIENTNETS
from hvd_detect.models.backbones.keras_applications import network_of
from hvd_detect.models.backbones.keras_graph import Translation
from hvd_detect.models.registry import spec_of
from hvd_detect.weights.tensorflow import columns
from hvd_detect.weights.tensorflow.checkpoint import Layer, MisfitError, Stored

_RESNET_ORDER = ("stem", "conv1", "conv2", "shortcut", "conv3")
_HOURGLASS = "model/_feature_extractor/_network"
# From our names for an hourglass's parts to theirs, in turn.
_HOURGLASS_PARTS = {
    "^backbone/stem/conv$": "downsample_input/conv_block",
    "^backbone/stem/block": "downsample_input/residual_block",
    "^backbone/stage2/from_stem": "intermediate_conv1/0",
    "^backbone/stage2/from_first": "intermediate_conv2/0",
    "^backbone/stage2/between": "intermediate_residual/0",
    "^backbone/stage1/output": "output_conv/0",
    "^backbone/stage2/output": "output_conv/1",
    "^backbone/stage1": "hourglass_network/0",
    "^backbone/stage2": "hourglass_network/1",
    "/inner(?=/)": "/inner_block/0",
    "/kept": "/encoder_block1/",
    r"/down(?=\d)": "/encoder_block2/",
    "/middle": "/inner_block/",
    "/up": "/decoder_block/",
    "/conv1$": "/conv_block",
    "/conv2$": "",
    "/shortcut$": "/skip",
}


def backbone_layers(stored: Stored, config: ModelConfig, ours: Sequence[str]) -> dict[str, Layer]:
    if config.backbone == "hourglass104":
        return {name: _of_hourglass(stored, name) for name in ours}
    layers = _in_order(stored)
    if config.backbone in EFFICIENTNETS:
        return _each_with_next_norm(stored, layers, ours)
    norms = [layer for layer in layers if stored.is_norm(layer)]
    convolutions = [layer for layer in layers if layer not in norms]
    if config.backbone in ("resnet50_v2", "resnet101_v2"):
        return _as_keras_has_them(stored, config, convolutions, norms, ours)
    if not (config.has_resnet or config.backbone in ("mobilenet_v1", "mobilenet_v2")):
        raise MisfitError(f"is of TensorFlow 2, and we do not read {config.backbone} from those")
    if not len(ours) == len(convolutions) == len(norms):
        raise MisfitError(f"has {len(norms)} normed layers where {config.backbone} has {len(ours)}")
    if config.has_resnet:
        blocks = list(dict.fromkeys(name.rpartition("/")[0] for name in ours))
        places = {x: x.rpartition("/") for x in ours}
        ours = sorted(
            ours, key=lambda x: (blocks.index(places[x][0]), _RESNET_ORDER.index(places[x][2]))
        )
    return {x: stored.read(*pair) for x, *pair in zip(ours, convolutions, norms, strict=True)}


def _in_order(stored: Stored) -> list[str]:
    """Keras numbers a network's layers by their depth, and keeps no names."""
    networks: dict[str, dict[int, str]] = defaultdict(dict)
    for layer in stored.layers:
        if found := re.fullmatch(r"(.*)layer_with_weights-(\d+)", layer):
            networks[found[1]][int(found[2])] = layer
    parts = [max(networks.values(), key=len, default={})]
    parts += [x for name, x in networks.items() if "box_classifier" in name and x is not parts[0]]
    return [part[number] for part in parts for number in sorted(part)]


def _each_with_next_norm(
    stored: Stored, layers: list[str], ours: Sequence[str]
) -> dict[str, Layer]:
    """For a network that is one chain. A classifier's checkpoint has more layers at its end."""
    pairs = [
        (layer, following if stored.is_norm(following) else "")
        for layer, following in pairwise([*layers, ""])
        if not stored.is_norm(layer)
    ]
    if len(pairs) < len(ours):
        raise MisfitError(f"has {len(pairs)} convolutions where {len(ours)} are needed")
    return {name: stored.read(*pair) for name, pair in zip(ours, pairs, strict=False)}


def _as_keras_has_them(
    stored: Stored,
    config: ModelConfig,
    convolutions: list[str],
    norms: list[str],
    ours: Sequence[str],
) -> dict[str, Layer]:
    """For a network in which some norms follow no convolution, and stand alone."""
    layers, node_of = network_of(config, "centres").layers, Translation(config, "centres").node_of
    sources: dict[str, list[str]] = defaultdict(list)
    for kind, theirs in (("Conv2D", convolutions), ("BatchNormalization", norms)):
        names = [name for name, layer in layers.items() if layer.kind == kind]
        if len(names) != len(theirs):
            raise MisfitError(
                f"has {len(theirs)} of {kind} where {config.backbone} has {len(names)}"
            )
        for name, source in zip(names, theirs, strict=True):
            sources[node_of[name]].append(source)
    return {name: stored.read(*sources[name.split("/", 2)[2]]) for name in ours}


def _of_hourglass(stored: Stored, name: str) -> Layer:
    for ours, theirs in _HOURGLASS_PARTS.items():
        name = re.sub(ours, theirs, name)
    return stored.read(f"{_HOURGLASS}/{name}/conv", f"{_HOURGLASS}/{name}/norm")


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
