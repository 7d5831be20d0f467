"""How each convolution and pool of a Keras network is padded.

A detector's maps must line up with the image, so there no layer may drop its border.
"""

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_applications import APPLICATIONS
from hvd_detect.models.backbones.keras_functions import WINDOWS, pooled_layers
from hvd_detect.models.backbones.keras_network import KerasLayer, Network, ancestors, refusal
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.convolution import Padding
from hvd_detect.nn.layers import Layer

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
