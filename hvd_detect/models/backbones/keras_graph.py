"""Rebuilds a Keras network from our layers, and so with our norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.backbone import PLUS_MINUS_ONE, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.graph import PIXELS, Graph, GraphBackbone, Node, weightless
from hvd_detect.models.backbones.keras_applications import (
    APPLICATIONS,
    VGG_PIXEL_SCALE,
    has_dense_layers,
    network_of,
)
from hvd_detect.models.backbones.keras_layers import (
    CONVOLUTIONS,
    POOLS,
    RESCALINGS,
    WINDOWS,
    activation_of,
    function_of,
    pooled_layers,
    require_supported,
)
from hvd_detect.models.backbones.keras_network import KerasLayer, Network, ancestors, refusal
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.convolution import Padding, margins, padded
from hvd_detect.nn.layers import ChannelScale, Conv, Dense, Layer, SeparableConv, sequential
from hvd_detect.nn.norms import LayerNorm, Norm, NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

_RAW_PIXELS = PixelNormalisation()
_VGG_PIXELS = PixelNormalisation((103.939, 116.779, 123.68), VGG_PIXEL_SCALE, blue_first=True)
# Regions come at the size that the dense layers want, and get no class here.
_NOT_IN_A_BOX_HEAD = ("block5_pool", "flatten1", "predictions")


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    return GraphBackbone(scope, translate(config, use), config, use)


def translate(config: ModelConfig, use: BackboneUse) -> Graph:
    translation, network = Translation(config, use), network_of(config, use)
    ends, wide = [translation.node_of[name] for name in network.outputs], None
    if application := APPLICATIONS.get(config.backbone):
        ends = [*(translation.node_of[name] for name in application.ends), ends[0]]
        if config.zoo_backbone and application.zoo_ends and use == "centres":
            ends[2:] = (translation.node_of[name] for name in application.zoo_ends)
        wide = translation.node_of.get(application.wide_4 or "")
    return Graph(
        translation.nodes,
        dict(enumerate(ends, 2)),
        _pixels(network, config),
        wide if use == "wide_maps" else None,
    )


class Translation:
    """A network as nodes. A node is a layer, with the norm and activation that follow it alone."""

    def __init__(self, config: ModelConfig, use: BackboneUse) -> None:
        self._config, self._network = config, network_of(config, use)
        self._has_box_head = has_dense_layers(config, use)
        # Otherwise every layer learns and every batch norm has a scale, as checkpoints have it.
        self._is_exact = config.has_own_backbone and config.backbone_padding != "same"
        if config.has_own_backbone:
            require_supported(self._network, config)
        if self._is_exact and use == "regions":
            _require_separate_last_stage(self._network, config)
        self._padding = PaddingPlan(self._network, config, use)
        self._unstrided, self._dilated = _atrous_layers(self._network, config)
        first, *layers = self._network.layers.values()
        self.nodes: list[Node] = []
        self.node_of = {first.name: PIXELS}
        for layer in layers:
            is_unused = self._has_box_head and layer.name in _NOT_IN_A_BOX_HEAD
            if is_unused or self._padding.leaves_out(layer):
                self.node_of[layer.name] = self.node_of[layer.inputs[0]]
            elif layer.name not in self.node_of:
                self._add(layer)

    def _add(self, layer: KerasLayer) -> None:
        if layer.name in self._unstrided:
            layer = layer._replace(settings=layer.settings | {"strides": (1, 1)})
        self.node_of[layer.name] = layer.name
        make: Callable[[Scope], Callable[..., tf.Tensor]]
        if layer.kind in CONVOLUTIONS or (layer.kind == "Dense" and not self._has_box_head):
            activation = activation_of(layer)
            normed = None if activation else self._absorb(layer, "BatchNormalization")
            activation = activation or self._absorb_activation(normed or layer)
            make = partial(self._convolution, layer, normed, activation)
        else:
            make = partial(self._other, layer, self._absorb_activation(layer) or sequential())
        inputs = tuple(self.node_of[source] for source in layer.inputs)
        stride = layer.settings.get("strides", [1])[0]
        self.nodes.append(
            Node(layer.name, inputs, layer.channels, make, stride, self._learns(layer))
        )

    def _absorb(self, layer: KerasLayer, *kinds: str) -> KerasLayer | None:
        readers = self._network.readers[layer.name]
        if len(readers) != 1 or readers[0].kind not in kinds or layer.name in self._network.outputs:
            return None
        # A node is trained or frozen as a whole.
        if "BatchNormalization" in kinds and self._learns(readers[0]) != self._learns(layer):
            return None
        self.node_of[readers[0].name] = self.node_of[layer.name]
        return readers[0]

    def _absorb_activation(self, layer: KerasLayer) -> Layer | None:
        activated = self._absorb(layer, "Activation", "ReLU")
        return activation_of(activated) if activated else None

    def _learns(self, layer: KerasLayer) -> bool:
        return layer.settings["trainable"] or not self._is_exact

    def _convolution(
        self, layer: KerasLayer, normed: KerasLayer | None, activation: Layer | None, scope: Scope
    ) -> Layer:
        settings, inputs = layer.settings, self._network.layers[layer.inputs[0]].channels
        rest: dict[str, Any] = {
            "norm": self._norm_spec(normed) if normed else None,
            "activation": activation,
            "initial_bias": 0.0 if settings["use_bias"] else None,
        }
        pointwise = partial(Conv, scope, (inputs, layer.channels), 1, **rest)
        if layer.kind == "Dense":
            return pointwise()
        window: dict[str, Any] = {
            "size": tuple(settings["kernel_size"]),
            "stride": settings["strides"][0],
            "padding": self._padding.of(layer),
        }
        check = self._padding.size_check(layer)
        if layer.kind == "SeparableConv2D":
            return sequential(
                check, SeparableConv(scope, (inputs, layer.channels), **window, **rest)
            )
        window["dilation"] = 2 if layer.name in self._dilated and max(window["size"]) > 1 else 1
        depthwise = is_depthwise(layer)
        channels = inputs, layer.channels // inputs if depthwise else layer.channels
        return sequential(check, Conv(scope, channels, depthwise=depthwise, **window, **rest))

    def _other(
        self, layer: KerasLayer, activation: Layer, scope: Scope
    ) -> Callable[..., tf.Tensor]:
        if layer.kind == "Dense":
            inputs = self._network.layers[layer.inputs[0]].channels
            dense = Dense(scope, (inputs, layer.channels))
            return lambda x: tf.nn.relu(dense(tf.reshape(x, [-1, inputs])))[:, None, None]
        if by_channel := self._by_channel(layer, scope):
            return sequential(by_channel, activation, Quantiser(scope))
        function = partial(self._pool, layer) if layer.kind in POOLS else function_of(layer)
        return weightless(lambda *inputs: activation(function(*inputs)))(scope)

    def _by_channel(self, layer: KerasLayer, scope: Scope) -> Layer | None:
        """The layer, if it is of a kind that has a few weights for each channel."""
        settings, channels = layer.settings, layer.channels
        if layer.kind == "BatchNormalization":
            return Norm(scope, channels, self._norm_spec(layer))
        if layer.kind == "LayerNormalization":
            has = {"has_scale": settings["scale"], "has_bias": settings["center"]}
            return LayerNorm(scope, channels, settings["epsilon"], **has)
        if layer.kind == "LayerScale":
            return ChannelScale(scope, settings["projection_dim"], settings["init_values"])
        return None

    def _norm_spec(self, layer: KerasLayer) -> NormSpec:
        spec = norm_spec(self._config, layer.settings["epsilon"])
        if not self._is_exact:
            return spec
        return spec._replace(has_scale=layer.settings["scale"], has_bias=layer.settings["center"])

    def _pool(self, layer: KerasLayer, x: tf.Tensor) -> tf.Tensor:
        size, stride = layer.settings["pool_size"], layer.settings["strides"][0]
        if self._padding.pads_with_zeros(layer):
            # These zeros take part, which those of "SAME" do not.
            x = padded(x, margins(x, size, stride, "same"))
            return POOLS[layer.kind](x, size, stride, "VALID")
        x = self._padding.size_check(layer)(x)
        return POOLS[layer.kind](x, size, stride, self._padding.of(layer).upper())


def is_depthwise(layer: KerasLayer) -> bool:
    """A convolution in groups counts too, since we take only those with a group per channel."""
    return layer.kind == "DepthwiseConv2D" or layer.settings.get("groups", 1) > 1


def _atrous_layers(network: Network, config: ModelConfig) -> tuple[set[str], set[str]]:
    """Of the layers that make level 4: those that lose their stride, and those that are dilated."""
    if not config.atrous:
        return set(), set()
    third, fourth = (ancestors(network, [x]) for x in APPLICATIONS[config.backbone].ends[1:])
    unstrided, dilated = set[str](), set[str]()
    for layer in (x for name, x in network.layers.items() if name in fourth - third):
        if layer.settings.get("strides", [1])[0] > 1:
            unstrided.add(layer.name)
        elif (unstrided | dilated) & set(layer.inputs):
            dilated.add(layer.name)
    return unstrided, dilated


def _pixels(network: Network, config: ModelConfig) -> PixelNormalisation:
    if config.backbone == "vgg16":
        return _VGG_PIXELS
    first_layers = network.readers[next(iter(network.layers))]
    return _RAW_PIXELS if all(x.kind in RESCALINGS for x in first_layers) else PLUS_MINUS_ONE


def _require_separate_last_stage(network: Network, config: ModelConfig) -> None:
    """As a box head, the last stage is given regions of the third output and nothing else."""
    earlier = ancestors(network, network.outputs[:3])
    for layer in network.layers.values():
        if layer.name not in earlier and earlier & set(layer.inputs) - {network.outputs[2]}:
            cause = "reads a map from before the third output, which a box head does not have"
            fix = "Let the last stage read that output alone, or set model.pyramid.enabled=true."
            raise refusal(config.backbone, layer.keras_name, cause, fix)


_OR_THROUGHOUT = "or set model.backbone_padding=same to pad every layer."


class PaddingPlan:
    """Either all padding is as the network has it, or we pad its unpadded layers for any size."""

    def __init__(self, network: Network, config: ModelConfig, use: BackboneUse) -> None:
        self._network, self._backbone, self._is_detector = (
            network,
            config.backbone,
            use != "last_map",
        )
        self._as_they_are: set[str] = set()
        if config.zoo_backbone and config.backbone == "inception_resnet_v2" and use == "regions":
            # As a box head, the last stage need not line up with anything.
            before = ancestors(network, APPLICATIONS[config.backbone].ends)
            self._as_they_are = network.layers.keys() - before
        if not config.has_own_backbone:
            self._is_exact = APPLICATIONS[config.backbone].keeps_padding
            return
        self._is_exact = config.backbone_padding != "same" or not self._is_detector
        if self._is_detector:
            self._require_maps_for_a_detector()

    def of(self, layer: KerasLayer) -> Padding:
        is_exact = self._is_exact or layer.name in self._as_they_are
        if is_exact or not (self._is_detector or self.pads_with_zeros(layer)):
            return layer.settings["padding"]
        return "same"

    def leaves_out(self, layer: KerasLayer) -> bool:
        """Keras fits a ZeroPadding2D to one size of image. The layer that reads it pads for any."""
        if self._is_exact or layer.kind != "ZeroPadding2D":
            return False
        return self._network.readers[layer.name][0].kind != "Cropping2D"

    def pads_with_zeros(self, layer: KerasLayer) -> bool:
        """Whether the layer does the work of a ZeroPadding2D that was left out."""
        return not self._is_exact and self._source(layer).kind == "ZeroPadding2D"

    def size_check(self, layer: KerasLayer) -> Layer:
        """A layer that passes a map on, unless the map is smaller than an unpadded window."""
        least = _window(layer) if self.of(layer) == "valid" else (1, 1)

        def check(x: tf.Tensor) -> tf.Tensor:
            if x.shape[1] < least[0] or x.shape[2] < least[1]:
                raise InputError(
                    f"the images are too small for {self._backbone}: its unpadded layer "
                    f"{layer.keras_name} gets {x.shape[1]}x{x.shape[2]} cells, and needs "
                    f"{least[0]}x{least[1]}. Raise data.size, or in a box head the pooled size."
                )
            return x

        return check

    def _source(self, layer: KerasLayer) -> KerasLayer:
        return self._network.layers[layer.inputs[0]]

    def _require_maps_for_a_detector(self) -> None:
        pooled_outputs = pooled_layers(self._network).intersection(self._network.outputs)
        for layer in self._network.layers.values():
            if layer.kind == "ZeroPadding2D":
                self._require_unpadded_readers(layer)
            elif self._is_exact and layer.kind in WINDOWS:
                self._require_lined_up(layer)
            if self._is_exact and layer.name in pooled_outputs:
                cause, fix = "is an output, but follows a global pool", "Return the map before it."
                raise refusal(self._backbone, layer.keras_name, cause, fix)

    def _require_unpadded_readers(self, layer: KerasLayer) -> None:
        paddings = {x.settings.get("padding") for x in self._network.readers[layer.name]}
        if paddings != {"valid"} or layer.name in self._network.outputs:
            cause = "widens a map, so that it no longer lines up with the image"
            fix = 'Let only convolutions or pools with padding="valid" read it.'
            raise refusal(self._backbone, layer.keras_name, cause, fix)

    def _require_lined_up(self, layer: KerasLayer) -> None:
        """With even padding of this much, a side of n * stride gives n cells."""
        if layer.settings["padding"] == "same":
            return
        source, stride = self._source(layer), layer.settings["strides"][0]
        is_padded = source.kind == "ZeroPadding2D"
        around = source.settings["padding"] if is_padded else ((0, 0), (0, 0))
        if all(
            size - stride <= before + after < size and abs(before - after) <= 1
            for size, (before, after) in zip(_window(layer), around, strict=True)
        ):
            return
        rows, columns = _window(layer)
        cause = f'has padding="valid" with a {rows}x{columns} window at stride {stride}'
        fix = f'Give it padding="same", {_OR_THROUGHOUT}'
        if is_padded:
            cause += f", after a padding of {around}"
            fix = f'Give it padding="same" in place of {source.keras_name}, {_OR_THROUGHOUT}'
        cause += ", which shifts a detector's maps against the image"
        raise refusal(self._backbone, layer.keras_name, cause, fix)


def _window(layer: KerasLayer) -> tuple[int, ...]:
    return tuple(layer.settings.get("kernel_size") or layer.settings["pool_size"])
