"""Which layer of a TensorFlow 2 zoo checkpoint each of our backbone's is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.efficientnet import EFFICIENTNETS
from hvd_detect.models.backbones.keras_applications import network_of
from hvd_detect.models.backbones.keras_graph import Translation
from hvd_detect.weights.tensorflow.stored import Layer, MisfitError, Stored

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
