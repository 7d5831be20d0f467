"""Finds each of our layers in a checkpoint of TensorFlow 1's zoo, or of TF-slim."""

import re
from collections import defaultdict
from collections.abc import Sequence

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.keras_applications import VGG_PIXEL_SCALE
from hvd_detect.models.registry import spec_of
from hvd_detect.od_api.slim_scopes import ROOTS, scope_of
from hvd_detect.weights.tensorflow import columns
from hvd_detect.weights.tensorflow.checkpoint import Layer, Layers, MisfitError, ZooCheckpoint

# The scopes that slim's classifiers give to their last layer.
_LAST_LAYERS = ("Logits/Conv2d_1c_1x1", "Logits/Logits", "logits", "fc8", "final_layer/FC")
# From the scope of a NASNet's layer to that of its norm.
_NASNET_NORMS = {
    "^conv0$": "conv0_bn",
    "/1x1$": "/beginning_bn",
    "/prev_1x1$": "/prev_bn",
    "/separable_": "/bn_sep_",
}
_SHARED_HEAD = "WeightSharedConvolutionalBoxPredictor"
_TOWERS = {
    "tower": "PredictionTower",
    "box_tower": "BoxPredictionTower",
    "class_tower": "ClassPredictionTower",
}
_FIRST_STAGE = "FirstStageBoxPredictor"
_SECOND_STAGE = "SecondStageBoxPredictor"


def backbone_layers(checkpoint: ZooCheckpoint, config: ModelConfig, ours: Sequence[str]) -> Layers:
    """Returns the tensors for each of our backbone's layers, which `ours` names."""
    theirs = _layers_by_scope(checkpoint, config)
    layers = {}
    for scope, names in _group_by_scope(ours, config).items():
        sources = [scope] * len(names) if scope in theirs else _branch_scopes(scope, theirs)
        if len(sources) != len(names):
            raise MisfitError(f"lacks {ROOTS[config.backbone]}/{scope}, or part of it")
        for name, source in zip(names, sources, strict=True):
            layers[name] = checkpoint.read(theirs[source], theirs.get(_norm_of(source), ""))
    if config.backbone == "vgg16":
        _convert_vgg(layers)
    return layers


def other_layers(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    """Returns what the checkpoint has for our layers after the backbone."""
    heads = spec_of(config).zoo_heads
    if heads == "ssd":
        return _ssd(checkpoint, config, ids)
    if heads == "faster_rcnn" and not config.pyramid.enabled:
        return _two_stages(checkpoint, config, ids)
    if heads == "slim":
        return {"head/classes": _classifiers_last_layer(checkpoint, config)}
    return {}


# The backbone


def _layers_by_scope(checkpoint: ZooCheckpoint, config: ModelConfig) -> dict[str, str]:
    """Returns the backbone's layers in the checkpoint, by their scopes within the network.

    Such a scope has neither the network's root, nor a detector's prefix such as FeatureExtractor.
    """
    root = ROOTS.get(config.backbone)
    # NASNet has an empty root, and is slim's network only with model.zoo_backbone.
    if root is None or not (root or config.zoo_backbone):
        raise MisfitError(f"is of TensorFlow 1, and we do not read {config.backbone} from those")
    pattern = rf"(?:.*/)?{root}/(.*)" if root else r"(?:\w+StageFeatureExtractor/)?(.*)"
    by_scope = {}
    for layer in checkpoint.layers:
        # A second stage numbers its repeated blocks anew.
        renumbered = re.sub("^(SecondStage.*/Repeat)/", r"\1_2/", layer)
        if match := re.fullmatch(pattern, renumbered):
            # Where both stages have a layer, only the second's has been trained. It comes last.
            by_scope[match[1]] = layer
    if not by_scope:
        top_scopes = dict.fromkeys("/".join(layer.split("/")[:2]) for layer in checkpoint.layers)
        examples = ", ".join(list(top_scopes)[:3]) or "no layer at all"
        raise MisfitError(f"has no {root}, but {examples}")
    return by_scope


def _group_by_scope(ours: Sequence[str], config: ModelConfig) -> dict[str, list[str]]:
    """Returns our layers under each of slim's scopes, in the order that slim has them there."""
    scopes = {}
    places = {}
    for name in ours:
        scopes[name], places[name] = scope_of(config.backbone, name)
    groups = defaultdict(list)
    for name in sorted(ours, key=lambda name: places[name]):
        groups[scopes[name]].append(name)
    return groups


def _branch_scopes(block: str, theirs: dict[str, str]) -> list[str]:
    """Returns the scopes of an Inception block's convolutions, branch by branch."""

    def branch_and_place(scope: str) -> tuple[str, list[str]]:
        # Within a branch, a name such as Conv2d_0b_3x3 ends in its place and its window.
        return scope.rpartition("/")[0], scope.split("_")[-2:]

    in_branches = [scope for scope in theirs if scope.startswith(f"{block}/Branch_")]
    convolutions = [scope for scope in in_branches if "BatchNorm" not in scope]
    return sorted(convolutions, key=branch_and_place)


def _norm_of(scope: str) -> str:
    """NASNet's norms have scopes of their own, and other networks' lie within their layer's."""
    for layer, norm in _NASNET_NORMS.items():
        if re.search(layer, scope):
            return re.sub(layer, norm, scope)
    return f"{scope}/BatchNorm"


def _convert_vgg(layers: Layers) -> None:
    """Converts slim's VGG to ours, which takes scaled pixels with blue first."""
    for name, layer in layers.items():
        if name.endswith("block1_conv1"):
            layer["kernel"] = layer["kernel"][:, :, ::-1] * VGG_PIXEL_SCALE
        elif "/fc" in name:
            layers[name] = _as_dense(layer)


def _as_dense(convolution: Layer) -> Layer:
    """Converts a convolution that stands for a dense layer: its kernel is [inputs, outputs]."""
    kernel = convolution["kernel"]
    return convolution | {"kernel": kernel.reshape(-1, kernel.shape[-1])}


# The layers after the backbone


def _classifiers_last_layer(checkpoint: ZooCheckpoint, config: ModelConfig) -> Layer:
    theirs = _layers_by_scope(checkpoint, config)
    found = [checkpoint.read(theirs[scope]) for scope in _LAST_LAYERS if scope in theirs]
    return _as_dense(found[0]) if found else {}


def _read_with_norm(checkpoint: ZooCheckpoint, pattern: str) -> Layer:
    layer = checkpoint.find(pattern)
    return checkpoint.read(layer, f"{layer}/BatchNorm")


def _levels(config: ModelConfig) -> range:
    return range(config.pyramid.min_level, config.pyramid.max_level + 1)


def _ssd(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    if config.ssd.form == "pooling":
        return _shared_head(checkpoint, config, ids)
    if not config.ssd.has_pyramid:
        return _classic_ssd(checkpoint, config, ids)
    if config.pyramid.smooth_top or config.pyramid.chained:
        # This is not TensorFlow 1's pyramid, so the head has not learnt on it either.
        return {}
    return _fpn(checkpoint, config) | _shared_head(checkpoint, config, ids)


def _classic_ssd(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    layers: Layers = {}
    for number, level in enumerate(_levels(config)):
        boxes = f"BoxPredictor_{number}/BoxEncodingPredictor"
        classes = f"BoxPredictor_{number}/ClassPredictor"
        layers |= columns.ssd_outputs(
            checkpoint.read(boxes), checkpoint.read(classes), config, ids, level
        )
        strided = rf".*_2_Conv2d_{number}_3x3_s2_\d+"
        patterns = {
            f"head/before_boxes/level{level}": f"{boxes}_depthwise",
            f"head/before_classes/level{level}": f"{classes}_depthwise",
            f"extra{level}/narrow": rf".*_1_Conv2d_{number}_1x1_\d+",
            f"extra{level}/strided": strided,
            f"extra{level}/strided/spatial": f"{strided}_depthwise",
        }
        for name, pattern in patterns.items():
            layers[name] = _read_with_norm(checkpoint, pattern)
    return layers


def _fpn(checkpoint: ZooCheckpoint, config: ModelConfig) -> Layers:
    layers = {}
    for number, level in enumerate(range(config.pyramid.min_level, 6), start=1):
        layers[f"pyramid/lateral{level}"] = _read_with_norm(checkpoint, f".*/projection_{number}")
        layers[f"pyramid/output{level}"] = _read_with_norm(checkpoint, f".*/smoothing_{number}")
    coarse = [
        name for name in checkpoint.layers if "/bottom_up_" in name and not checkpoint.is_norm(name)
    ]
    for level, name in enumerate(sorted(coarse), start=6):
        layers[f"pyramid/output{level}"] = _read_with_norm(checkpoint, name)
    return layers


def _shared_head(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    """Reads a head whose levels share their kernels, and have norms of their own."""
    layers: Layers = {}
    for our_tower, their_tower in _TOWERS.items():
        for depth in range(config.ssd.convolutions):
            name = f"head/{our_tower}/conv{depth + 1}"
            shared = f"{_SHARED_HEAD}/{their_tower}/conv2d_{depth}"
            for number, level in enumerate(_levels(config)):
                layers[name] = checkpoint.read(shared, f"{shared}/BatchNorm/feature_{number}")
                layers[f"{name}/level{level}"] = layers[name]
    boxes = checkpoint.read(f"{_SHARED_HEAD}/BoxPredictor")
    classes = checkpoint.read(f"{_SHARED_HEAD}/ClassPredictor")
    return layers | columns.ssd_outputs(boxes, classes, config, ids)


def _two_stages(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    proposals = checkpoint.read(f"{_FIRST_STAGE}/BoxEncodingPredictor")
    scores = checkpoint.read(f"{_FIRST_STAGE}/ClassPredictor")
    layers = {"rpn/conv": checkpoint.read("Conv")} | columns.rpn_outputs(proposals, scores, config)

    # Only R-FCN has this layer.
    if narrow := checkpoint.read(f"{_SECOND_STAGE}/reduce_depth"):
        boxes = checkpoint.read(f"{_SECOND_STAGE}/refined_locations")
        classes = checkpoint.read(f"{_SECOND_STAGE}/class_predictions")
        layers["box_head/narrow"] = narrow
        return layers | columns.box_head_outputs(boxes, classes, config, ids, config.rfcn.bins**2)

    boxes = checkpoint.read(f"{_SECOND_STAGE}/BoxEncodingPredictor")
    classes = checkpoint.read(f"{_SECOND_STAGE}/ClassPredictor")
    layers |= columns.box_head_outputs(boxes, classes, config, ids)
    if spec_of(config).targets == "masks" and config.mask_head.zoo_side:
        layers |= _mask_head(checkpoint, config, ids)
    return layers


def _mask_head(checkpoint: ZooCheckpoint, config: ModelConfig, ids: Sequence[int]) -> Layers:
    # Slim names them Conv, Conv_1, Conv_2 and so on.
    later = [f"Conv_{number}" for number in range(1, config.mask_head.convolutions + 1)]
    *hidden, last = [checkpoint.read(f"{_SECOND_STAGE}/{name}") for name in ["Conv", *later]]
    layers = {f"mask_head/conv{number}": layer for number, layer in enumerate(hidden, start=1)}
    layers["mask_head/classes"] = columns.without_background(last, ids)
    return layers
