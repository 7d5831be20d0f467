"""Which layer of a TensorFlow 1 or TF-slim checkpoint each of our backbone's is."""

import re
from collections import defaultdict
from collections.abc import Sequence

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.keras_applications import VGG_PIXEL_SCALE
from hvd_detect.weights.tensorflow.slim_scopes import ROOTS, scope_of
from hvd_detect.weights.tensorflow.stored import Layer, MisfitError, Stored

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
