"""Finds each of our layers in a checkpoint of TensorFlow 2's zoo.

Such a checkpoint names a layer by the attributes and list positions that lead to it from the model.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.keras_graph import Translation
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.registry import spec_of
from hvd_detect.weights.tensorflow import columns
from hvd_detect.weights.tensorflow.checkpoint import Layer, Layers, MisfitError, ZooCheckpoint

_EXTRACTOR = "model/_feature_extractor"
_HEAD = "model/_box_predictor"
_BOXES = "box_encodings"
_CLASSES = "class_predictions_with_background"
_BOX_LAYERS = "_box_encoder_layers"
_CLASS_LAYERS = "_class_predictor_layers"
# For each of our towers: the name of its shared kernels, and the head that holds its norms.
_TOWERS = {
    "tower": ("PredictionTower", _BOXES),
    "box_tower": ("BoxPredictionTower", _BOXES),
    "class_tower": ("ClassPredictionTower", _CLASSES),
}
# The order in which Keras numbers the layers of a ResNet's block.
_RESNET_ORDER = ("stem", "conv1", "conv2", "shortcut", "conv3")
# Substitutions, made in order, from our name for an hourglass's layer to theirs.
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
# From our name for a CenterNet's head, given its stack, to a pattern of theirs.
_CENTERNET_HEADS = {
    "head/{}/classes": "object_center",
    "head/{}/sides": "box.Sscale",
    "head/{}/offsets": "box.Soffset",
    "keypoint_head/{}/heatmaps": ".*.Skeypoint.Sheatmap",
    "keypoint_head/{}/offsets": ".*.Skeypoint.Soffset",
    "keypoint_head/{}/regression": ".*.Skeypoint.Sregression",
}


def backbone_layers(checkpoint: ZooCheckpoint, config: ModelConfig, ours: Sequence[str]) -> Layers:
    """Returns the tensors for each of our backbone's layers, which `ours` names."""
    spec = backbone_of(config)
    if spec.reads_resnet_settings:
        return _all_normed(checkpoint, config, _in_keras_resnet_order(ours))
    if spec.importer == "keras_in_order":
        return _chain(checkpoint, ours)
    if config.backbone in ("mobilenet_v1", "mobilenet_v2"):
        return _all_normed(checkpoint, config, ours)
    if config.backbone in ("resnet50_v2", "resnet101_v2"):
        return _with_lone_norms(checkpoint, config, ours)
    if config.backbone == "hourglass104":
        return {name: _hourglass_layer(checkpoint, name) for name in ours}
    raise MisfitError(f"is of TensorFlow 2, and we do not read {config.backbone} from those")


def other_layers(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    """Returns what the checkpoint has for our layers after the backbone."""
    heads = spec_of(config).zoo_heads
    if heads == "ssd" and config.ssd.has_pyramid:
        read_neck = _bifpn if config.pyramid.type == "bifpn" else _fpn
        return read_neck(checkpoint, config) | _shared_head(checkpoint, config, ids)
    if heads == "ssd":
        return _classic_ssd(checkpoint, config, ids)
    if heads == "centernet":
        return _centernet_neck(checkpoint, config) | _centernet_heads(checkpoint, ids)
    if heads == "faster_rcnn" and not config.pyramid.enabled:
        return _faster_rcnn(checkpoint, config, ids)
    return {}


# The backbone


def _numbered_layers(checkpoint: ZooCheckpoint) -> list[str]:
    """Returns the backbone's layers in order. Keras numbers them by depth, and keeps no names."""
    networks: dict[str, dict[int, str]] = defaultdict(dict)
    for layer in checkpoint.layers:
        if match := re.fullmatch(r"(.*)layer_with_weights-(\d+)", layer):
            network, number = match.groups()
            networks[network][int(number)] = layer

    # The backbone is the largest network. A two-stage model keeps its last stage in another.
    largest = max(networks.values(), key=len, default={})
    layers = [largest[number] for number in sorted(largest)]
    for name, part in networks.items():
        if "box_classifier" in name and part is not largest:
            layers += [part[number] for number in sorted(part)]
    return layers


def _convolutions_and_norms(checkpoint: ZooCheckpoint) -> tuple[list[str], list[str]]:
    layers = _numbered_layers(checkpoint)
    convolutions = [layer for layer in layers if not checkpoint.is_norm(layer)]
    norms = [layer for layer in layers if checkpoint.is_norm(layer)]
    return convolutions, norms


def _in_keras_resnet_order(ours: Sequence[str]) -> list[str]:
    blocks = list(dict.fromkeys(name.rpartition("/")[0] for name in ours))

    def place(name: str) -> tuple[int, int]:
        block, _, layer = name.rpartition("/")
        return blocks.index(block), _RESNET_ORDER.index(layer)

    return sorted(ours, key=place)


def _all_normed(checkpoint: ZooCheckpoint, config: ModelConfig, ours: Sequence[str]) -> Layers:
    """Reads a network in which each convolution has a norm. `ours` is in the checkpoint's order."""
    convolutions, norms = _convolutions_and_norms(checkpoint)
    if not len(ours) == len(convolutions) == len(norms):
        raise MisfitError(f"has {len(norms)} normed layers where {config.backbone} has {len(ours)}")
    return {
        name: checkpoint.read(convolution, norm)
        for name, convolution, norm in zip(ours, convolutions, norms, strict=True)
    }


def _chain(checkpoint: ZooCheckpoint, ours: Sequence[str]) -> Layers:
    """Reads a network that is one chain, in which a convolution's norm, if any, comes next."""
    convolutions_with_norms = []
    for layer, following in pairwise([*_numbered_layers(checkpoint), ""]):
        if not checkpoint.is_norm(layer):
            norm = following if checkpoint.is_norm(following) else ""
            convolutions_with_norms.append((layer, norm))
    found = len(convolutions_with_norms)
    if found < len(ours):
        raise MisfitError(f"has {found} convolutions where {len(ours)} are needed")
    # A classifier's checkpoint has more layers at its end.
    return {
        name: checkpoint.read(convolution, norm)
        for name, (convolution, norm) in zip(ours, convolutions_with_norms, strict=False)
    }


def _with_lone_norms(checkpoint: ZooCheckpoint, config: ModelConfig, ours: Sequence[str]) -> Layers:
    """Reads a network in which some norms follow no convolution, by Keras's own list of layers."""
    translation = Translation(config, "centres")
    convolutions, norms = _convolutions_and_norms(checkpoint)
    # For each of our nodes: its convolution, its norm, or both.
    sources: dict[str, list[str]] = defaultdict(list)
    for kind, theirs in (("Conv2D", convolutions), ("BatchNormalization", norms)):
        names = [name for name, layer in translation.network.layers.items() if layer.kind == kind]
        if len(names) != len(theirs):
            raise MisfitError(
                f"has {len(theirs)} of {kind} where {config.backbone} has {len(names)}"
            )
        for name, source in zip(names, theirs, strict=True):
            sources[translation.node_of[name]].append(source)

    layers = {}
    for name in ours:
        _, _stage, node = name.split("/", 2)
        layers[name] = checkpoint.read(*sources[node])
    return layers


def _hourglass_layer(checkpoint: ZooCheckpoint, name: str) -> Layer:
    for ours, theirs in _HOURGLASS_PARTS.items():
        name = re.sub(ours, theirs, name)
    layer = f"{_EXTRACTOR}/_network/{name}"
    return checkpoint.read(f"{layer}/conv", f"{layer}/norm")


# The layers after the backbone


def _levels(config: ModelConfig) -> range:
    return range(config.pyramid.min_level, config.pyramid.max_level + 1)


def _classic_ssd(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    layers: Layers = {}
    heads = f"{_HEAD}/_prediction_heads"
    for number, level in enumerate(_levels(config)):
        boxes = checkpoint.read(f"{heads}/{_BOXES}/{number}/{_BOX_LAYERS}/0")
        classes = checkpoint.read(f"{heads}/{_CLASSES}/{number}/{_CLASS_LAYERS}/0")
        layers |= columns.ssd_outputs(boxes, classes, config, ids, level)
        # This list holds a convolution, its norm and its activation, twice.
        extra = f"{_EXTRACTOR}/feature_map_generator/convolutions/{number}"
        layers[f"extra{level}/narrow"] = checkpoint.read(f"{extra}/0", f"{extra}/1")
        layers[f"extra{level}/strided"] = checkpoint.read(f"{extra}/3", f"{extra}/4")
    return layers


def _fpn(checkpoint: ZooCheckpoint, config: ModelConfig) -> Layers:
    if not config.pyramid.chained:
        return {}
    generator = f"{_EXTRACTOR}/_fpn_features_generator"
    layers = {"pyramid/lateral5": checkpoint.read(f"{generator}/top_layers/0")}
    for level in _levels(config):
        if level < 5:
            # Their lists run from level 4 down.
            number = 4 - level
            lateral = f"{generator}/residual_blocks/{number}/0"
            layers[f"pyramid/lateral{level}"] = checkpoint.read(lateral)
            output = f"{generator}/conv_layers/{number}"
        elif level > 5:
            output = f"{_EXTRACTOR}/_coarse_feature_layers/{level - 6}"
        else:
            # Level 5 is not smoothed.
            continue
        layers[f"pyramid/output{level}"] = checkpoint.read(f"{output}/0", f"{output}/1")
    return layers


def _bifpn(checkpoint: ZooCheckpoint, config: ModelConfig) -> Layers:
    """Reads a BiFPN, whose nodes are numbered in turn: first one for each level above 5."""
    levels = _levels(config)
    # Of those first nodes, only level 6's has weights.
    names = {0: "top"} if 6 in levels else {}
    numbers = count(len(range(6, levels.stop)))
    for repeat in range(config.pyramid.repeats):
        for level in reversed(levels[:-1]):
            names[next(numbers)] = f"pass{repeat}/down{level}"
        for level in levels[1:]:
            names[next(numbers)] = f"pass{repeat}/up{level}"

    stage = f"{_EXTRACTOR}/_bifpn_stage"
    layers = {}
    for number, name in names.items():
        entry = f"{stage}/node_input_blocks/{number}/0/1"
        block = f"{stage}/node_post_combine_block/{number}"
        fusion = checkpoint.read(f"{stage}/node_combine_op/{number}")
        layers[f"pyramid/{name}/entry"] = checkpoint.read(f"{entry}/0", f"{entry}/1")
        layers[f"pyramid/{name}"] = checkpoint.read(f"{block}/1", f"{block}/2")
        layers[f"pyramid/{name}/fusion"] = {kind: value.ravel() for kind, value in fusion.items()}
    return layers


def _shared_head(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    """Reads a head whose levels share their kernels, and have norms of their own."""
    if not (config.pyramid.chained or config.pyramid.type == "bifpn"):
        # This is not one of their pyramids, so the head has not learnt on it.
        return {}
    layers = {}
    for our_tower, (their_tower, norms_head) in _TOWERS.items():
        for depth in range(config.ssd.convolutions):
            name = f"head/{our_tower}/conv{depth + 1}"
            shared = f"{_HEAD}/_head_scope_conv_layers/{their_tower}/{depth}"
            for number, level in enumerate(_levels(config)):
                # This list holds a convolution, its norm and its activation for each depth.
                tower = f"{_HEAD}/_base_tower_layers_for_heads/{norms_head}/{number}"
                layers[name] = checkpoint.read(shared, f"{tower}/{3 * depth + 1}")
                layers[f"{name}/level{level}"] = layers[name]
    boxes = checkpoint.read(f"{_HEAD}/_box_prediction_head/{_BOX_LAYERS}/0")
    classes = checkpoint.read(f"{_HEAD}/_prediction_heads/{_CLASSES}/{_CLASS_LAYERS}/0")
    return layers | columns.ssd_outputs(boxes, classes, config, ids)


def _centernet_neck(checkpoint: ZooCheckpoint, config: ModelConfig) -> Layers:
    # Number 0 is the backbone.
    theirs = (f"{_EXTRACTOR}/_feature_extractor_model/layer_with_weights-{n}" for n in count(1))

    def read_next() -> Layer:
        return checkpoint.read(next(theirs))

    def read_next_with_norm() -> Layer:
        return checkpoint.read(next(theirs), norm=next(theirs))

    layers = {}
    if config.centernet.neck == "fpn":
        layers["neck/lateral5"] = read_next()
        for level in (4, 3, 2):
            layers[f"neck/lateral{level}"] = read_next()
            layers[f"neck/output{level}"] = read_next_with_norm()
        return layers

    for level in (4, 3, 2):
        layers[f"neck/narrow{level}"] = read_next_with_norm()
        if transposed := read_next_with_norm():
            # A transposed convolution's kernel is mirrored, and has its outputs before its inputs.
            kernel = transposed["kernel"][::-1, ::-1].swapaxes(2, 3)
            layers[f"neck/up{level}"] = transposed | {"kernel": kernel}
    return layers


def _centernet_heads(checkpoint: ZooCheckpoint, ids: Sequence[int]) -> Layers:
    layers: Layers = {}
    # An hourglass has heads on each of its two stacks.
    for stack in range(2):
        for ours, theirs in _CENTERNET_HEADS.items():
            pattern = f"model/_prediction_head_dict/{theirs}/{stack}/layer_with_weights-"
            hidden = checkpoint.read(checkpoint.find(f"{pattern}0"))
            output = checkpoint.read(checkpoint.find(f"{pattern}1"))
            if ours.endswith("classes"):
                output = columns.without_background(output, ids)
            elif not ours.endswith("heatmaps"):
                output = columns.x_first(output)
            name = ours.format(f"stack{stack}")
            layers[f"{name}/hidden"] = hidden
            layers[f"{name}/output"] = output
    return layers


def _faster_rcnn(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    first = "model/_first_stage_box_predictor"
    second = "model/_mask_rcnn_box_predictor"
    proposals = checkpoint.read(f"{first}/_prediction_heads/{_BOXES}/0/{_BOX_LAYERS}/0")
    scores = checkpoint.read(f"{first}/_prediction_heads/{_CLASSES}/0/{_CLASS_LAYERS}/0")
    boxes = checkpoint.read(f"{second}/_box_prediction_head/{_BOX_LAYERS}/1")
    classes = checkpoint.read(f"{second}/_class_prediction_head/{_CLASS_LAYERS}/1")
    return {
        "rpn/conv": checkpoint.read(f"{first}_first_conv/layer_with_weights-0"),
        **columns.rpn_outputs(proposals, scores, config),
        **columns.box_head_outputs(boxes, classes, config, ids),
    }
