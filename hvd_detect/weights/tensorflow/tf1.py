"""Which layer of a TensorFlow 1 or TF-slim checkpoint each of our backbone's is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.keras_applications import VGG_PIXEL_SCALE
from hvd_detect.models.registry import spec_of
from hvd_detect.weights.tensorflow import columns
from hvd_detect.weights.tensorflow.checkpoint import Layer, MisfitError, Stored
from hvd_detect.weights.tensorflow.slim_scopes import ROOTS, scope_of

_LAST_LAYERS = ("Logits/Conv2d_1c_1x1", "Logits/Logits", "logits", "fc8", "final_layer/FC")
_NASNET_NORMS = {
    "^conv0$": "conv0_bn",
    "/1x1$": "/beginning_bn",
    "/prev_1x1$": "/prev_bn",
    "/separable_": "/bn_sep_",
}


def backbone_layers(stored: Stored, config: ModelConfig, ours: Sequence[str]) -> dict[str, Layer]:
    theirs = _by_scope(stored, config)
    blocks = defaultdict(list)
    for name in sorted(ours, key=lambda name: scope_of(config.backbone, name)[1]):
        blocks[scope_of(config.backbone, name)[0]].append(name)
    layers = {}
    for scope, names in blocks.items():
        branches = [x for x in theirs if x.startswith(f"{scope}/Branch_") and "BatchNorm" not in x]
        # Within a branch, a name such as Conv2d_0b_3x3 ends in its place and its window.
        branches.sort(key=lambda x: (x.rpartition("/")[0], x.split("_")[-2:]))
        sources = [scope] * len(names) if scope in theirs else branches
        if len(sources) != len(names):
            raise MisfitError(f"lacks {ROOTS[config.backbone]}/{scope}, or part of it")
        for name, source in zip(names, sources, strict=True):
            layers[name] = stored.read(theirs[source], theirs.get(_norm_of(source), ""))
    if config.backbone == "vgg16":
        _as_keras_vgg(layers)
    return layers


def classifiers_last_layer(stored: Stored, config: ModelConfig) -> Layer:
    theirs = _by_scope(stored, config)
    found = [stored.read(theirs[scope]) for scope in _LAST_LAYERS if scope in theirs]
    return _flat(found[0]) if found else {}


def _norm_of(scope: str) -> str:
    """NASNet's norms have scopes of their own, and the others' lie within their layer's."""
    for layer, norm in _NASNET_NORMS.items():
        if re.search(layer, scope):
            return re.sub(layer, norm, scope)
    return f"{scope}/BatchNorm"


def _by_scope(stored: Stored, config: ModelConfig) -> dict[str, str]:
    """The layers by their scope in the network, without a detector's such as FeatureExtractor."""
    if (root := ROOTS.get(config.backbone)) is None or not (root or config.zoo_backbone):
        raise MisfitError(f"is of TensorFlow 1, and we do not read {config.backbone} from those")
    pattern = rf"(?:.*/)?{root}/(.*)" if root else r"(?:\w+StageFeatureExtractor/)?(.*)"
    # A second stage numbers its repeated blocks anew.
    names = {x: re.sub("^(SecondStage.*/Repeat)/", r"\1_2/", x) for x in stored.layers}
    found = {layer: re.fullmatch(pattern, name) for layer, name in names.items()}
    if not any(found.values()):
        held = dict.fromkeys("/".join(x.split("/")[:2]) for x in stored.layers)
        raise MisfitError(f"has no {root}, but {', '.join(list(held)[:3]) or 'no layer at all'}")
    # Where both stages have a layer, only the second's has been trained, and it comes last.
    return {match[1]: layer for layer, match in found.items() if match}


def _as_keras_vgg(layers: dict[str, Layer]) -> None:
    """Converts slim's VGG to ours, which takes scaled pixels with blue first."""
    for name, layer in layers.items():
        if name.endswith("block1_conv1"):
            layer["kernel"] = layer["kernel"][:, :, ::-1] * VGG_PIXEL_SCALE
        elif "/fc" in name:
            layers[name] = _flat(layer)


def _flat(layer: Layer) -> Layer:
    """A convolution that stands for a dense layer."""
    return layer | {"kernel": layer["kernel"].reshape(-1, layer["kernel"].shape[-1])}


_SHARED = "WeightSharedConvolutionalBoxPredictor"
_TOWERS = {"tower": "", "box_tower": "Box", "class_tower": "Class"}


def other_layers(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    heads = spec_of(config).zoo_heads
    if heads == "ssd" and config.ssd.form == "pooling":
        return _shared_head(stored, config, ids)
    if heads == "ssd" and config.ssd.has_pyramid:
        is_theirs = not (config.pyramid.smooth_top or config.pyramid.chained)
        return _fpn(stored, config) | _shared_head(stored, config, ids) if is_theirs else {}
    if heads == "ssd":
        return _classic(stored, config, ids)
    if heads == "faster_rcnn" and not config.pyramid.enabled:
        return _two_stages(stored, config, ids)
    return {"head/classes": classifiers_last_layer(stored, config)} if heads == "slim" else {}


def _normed(stored: Stored, pattern: str) -> Layer:
    layer = stored.first(pattern)
    return stored.read(layer, f"{layer}/BatchNorm")


def _classic(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    layers, pyramid = dict[str, Layer](), config.pyramid
    for number, level in enumerate(range(pyramid.min_level, pyramid.max_level + 1)):
        heads = [f"BoxPredictor_{number}/{kind}Predictor" for kind in ("BoxEncoding", "Class")]
        layers |= columns.ssd_outputs(
            stored.read(heads[0]), stored.read(heads[1]), config, ids, level
        )
        strided = rf".*_2_Conv2d_{number}_3x3_s2_\d+"
        layers |= {
            f"head/before_boxes/level{level}": _normed(stored, f"{heads[0]}_depthwise"),
            f"head/before_classes/level{level}": _normed(stored, f"{heads[1]}_depthwise"),
            f"extra{level}/narrow": _normed(stored, rf".*_1_Conv2d_{number}_1x1_\d+"),
            f"extra{level}/strided": _normed(stored, strided),
            f"extra{level}/strided/spatial": _normed(stored, f"{strided}_depthwise"),
        }
    return layers


def _fpn(stored: Stored, config: ModelConfig) -> dict[str, Layer]:
    layers, first = {}, config.pyramid.min_level
    coarse = sorted(x for x in stored.layers if "/bottom_up_" in x and not stored.is_norm(x))
    for number, level in enumerate(range(first, 6), 1):
        layers[f"pyramid/lateral{level}"] = _normed(stored, f".*/projection_{number}")
        layers[f"pyramid/output{level}"] = _normed(stored, f".*/smoothing_{number}")
    return layers | {f"pyramid/output{n}": _normed(stored, x) for n, x in enumerate(coarse, 6)}


def _shared_head(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    levels = range(config.pyramid.min_level, config.pyramid.max_level + 1)
    for (tower, kind), depth in product(_TOWERS.items(), range(config.ssd.convolutions)):
        name = f"head/{tower}/conv{depth + 1}"
        shared = f"{_SHARED}/{kind}PredictionTower/conv2d_{depth}"
        for number, level in enumerate(levels):
            layer = stored.read(shared, f"{shared}/BatchNorm/feature_{number}")
            layers |= {name: layer, f"{name}/level{level}": layer}
    boxes, classes = (stored.read(f"{_SHARED}/{kind}Predictor") for kind in ("Box", "Class"))
    return layers | columns.ssd_outputs(boxes, classes, config, ids)


def _two_stages(stored: Stored, config: ModelConfig, ids: Sequence[int]) -> dict[str, Layer]:
    def pair(stage: str, *names: str) -> tuple[Layer, Layer]:
        boxes, classes = names or ("BoxEncodingPredictor", "ClassPredictor")
        return stored.read(f"{stage}/{boxes}"), stored.read(f"{stage}/{classes}")

    second = "SecondStageBoxPredictor"
    layers = {"rpn/conv": stored.read("Conv")}
    layers |= columns.rpn_outputs(*pair("FirstStageBoxPredictor"), config)
    if narrow := stored.read(f"{second}/reduce_depth"):
        outputs, parts = pair(second, "refined_locations", "class_predictions"), config.rfcn.bins**2
        layers["box_head/narrow"] = narrow
        return layers | columns.box_head_outputs(*outputs, config, ids, parts)
    layers |= columns.box_head_outputs(*pair(second), config, ids)
    if spec_of(config).targets == "masks" and config.mask_head.zoo_side:
        numbers = range(config.mask_head.convolutions + 1)
        *hidden, last = (stored.read(f"{second}/Conv{f'_{n}' if n else ''}") for n in numbers)
        layers |= {f"mask_head/conv{n}": layer for n, layer in enumerate(hidden, 1)}
        layers["mask_head/classes"] = columns.by_class(last, np.arange(1), ids)
    return layers
