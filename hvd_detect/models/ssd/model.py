"""SSD (Liu et al., 2016) on extra layers, pools or a pyramid. On a BiFPN it is EfficientDet."""

from collections.abc import Mapping
from functools import partial

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.anchors import anchors_per_cell, grid_anchors, spread_anchors, ssd_shapes
from hvd_detect.geometry.matching import Matches
from hvd_detect.models.backbones.backbone import TOP_LEVEL, norm_spec
from hvd_detect.models.losses import binary_loss, count, hardest
from hvd_detect.models.necks.bifpn import BiFpn
from hvd_detect.models.necks.pyramid import Pyramid
from hvd_detect.models.one_stage.model import AnchorOutput, OneStage
from hvd_detect.nn.layers import Conv, Layer, per_anchor, sequential, silu
from hvd_detect.nn.scope import Scope, normal

# Of the extra layers, in halves of model.pyramid.channels.
_EXTRA_WIDTHS = (4, 2, 2, 1)


class Ssd(OneStage):
    def __init__(self, scope: Scope, config: ModelConfig, classes: int) -> None:
        ssd = config.ssd
        super().__init__(scope, config, classes, ssd, ssd.has_softmax)
        assert ssd.norm != "auto", "resolve it first"
        self._ssd, self._norm = ssd, norm_spec(config, 1e-3)._replace(kind=ssd.norm)
        levels = range(config.pyramid.min_level, config.pyramid.max_level + 1)
        if ssd.has_pyramid:
            neck = scope.child("pyramid"), self.backbone.channels, config.pyramid
            is_bifpn = config.pyramid.type == "bifpn"
            self._maps = BiFpn(*neck, self._norm) if is_bifpn else Pyramid(*neck, True, self._block)
            head, per_cell = scope.child("head"), anchors_per_cell(config.anchors)
            logits, deltas = (
                self._output(head, name, config.pyramid.channels, per_cell)
                for name in ("classes", "boxes")
            )
            self._heads = {n: self._shared_head(head, n, logits, deltas) for n in levels}
            return
        self._shapes = dict(zip(levels, ssd_shapes(len(levels), ssd), strict=True))
        self._widths, self._extras = dict(self.backbone.channels), dict[int, Layer]()
        if ssd.form == "pooling":
            self._extras = dict.fromkeys(levels[1:], lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"))
            head, per_cell = scope.child("head"), len(self._shapes[levels[0]])
            logits, deltas = (
                self._output(head, name, config.pyramid.channels, per_cell)
                for name in ("classes", "boxes")
            )
            self._heads = {n: (self._pooled_tower(head, n), logits, deltas) for n in levels}
            return
        for level in range(TOP_LEVEL + 1, levels.stop):
            self._add_extra(scope.child(f"extra{level}"), level)
        self._heads = {n: self._level_head(scope.child("head"), n) for n in levels}

    def _levels(self, images: tf.Tensor) -> list[AnchorOutput]:
        features = self.backbone(images)
        maps = self._maps(features) if self._ssd.has_pyramid else self._with_extras(features)
        outputs = []
        for level, (trunk, logits, deltas) in self._heads.items():
            x = trunk(maps[level])
            grid = x.shape[1:3], images.shape[1:3], 2**level
            anchors = (
                grid_anchors(*grid, self.config.anchors)
                if self._ssd.has_pyramid
                else spread_anchors(*grid, self._shapes[level], self._ssd.anchor_grid)
            )
            scores = per_anchor(logits(x), self.logits_per_anchor)
            outputs.append(AnchorOutput(scores, per_anchor(deltas(x), 4), anchors))
        return outputs

    def _class_losses(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if self._ssd.has_softmax:
            targets = tf.concat([targets, 1 - tf.reduce_sum(targets, -1, keepdims=True)], -1)
            return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)
        if self._ssd.class_loss == "sigmoid":
            return tf.reduce_sum(binary_loss(logits, targets), -1)
        return super()._class_losses(logits, targets)

    def _counted(self, matches: Matches, losses: tf.Tensor) -> tf.Tensor:
        ssd = self._ssd
        if not ssd.is_mining:
            return super()._counted(matches, losses)
        # By default, an image without objects still has negatives to learn from.
        least = ssd.negatives_per_object if ssd.least_negatives == "auto" else ssd.least_negatives
        quota = tf.maximum(ssd.negatives_per_object * count(matches.is_positive), least)
        counted = matches.is_positive | hardest(matches.is_negative, losses, quota)
        if ssd.most_mined is None or ssd.most_mined >= losses.shape[1]:
            return counted
        return hardest(counted, losses, tf.constant([float(ssd.most_mined)]))

    def _with_extras(self, features: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        maps = dict(features)
        for level, extra in self._extras.items():
            maps[level] = extra(maps[level - 1])
        return maps

    def _add_extra(self, scope: Scope, level: int) -> None:
        width = _EXTRA_WIDTHS[level - TOP_LEVEL - 1] * self.config.pyramid.channels // 2
        narrow = self._widths[level - 1], width // 2
        self._widths[level], separable = width, self._ssd.separable_extras
        separable = self._ssd.is_separable if separable == "auto" else separable
        self._extras[level] = sequential(
            Conv(scope.child("narrow"), narrow, 1, 1, self._norm, tf.nn.relu6),
            self._block(scope.child("strided"), (width // 2, width), 2, separable=separable),
        )

    def _level_head(self, scope: Scope, level: int) -> tuple[Layer, Layer, Layer]:
        """One level's head without a pyramid: what both outputs start with, and each one's rest."""
        width, per_cell = self._widths[level], len(self._shapes[level])
        logits, deltas = (
            self._output(scope, f"{name}/level{level}", width, per_cell)
            for name in ("classes", "boxes")
        )
        return sequential(), logits, deltas

    def _shared_head(
        self, scope: Scope, level: int, logits: Layer, deltas: Layer
    ) -> tuple[Layer, Layer, Layer]:
        """One level's head on a pyramid. The levels share their kernels, but not their norms."""
        width = self.config.pyramid.channels

        def tower(name: str) -> Layer:
            shared = [scope.child(f"{name}/conv{n + 1}") for n in range(self._ssd.convolutions)]
            return sequential(
                *(self._block(x.child(f"level{level}"), (width, width), 1, x) for x in shared)
            )

        if self._ssd.form == "fpnlite":
            return tower("tower"), logits, deltas
        return (
            sequential(),
            sequential(tower("class_tower"), logits),
            sequential(tower("box_tower"), deltas),
        )

    def _pooled_tower(self, scope: Scope, level: int) -> Layer:
        """As in the pooling pyramid network (Jin et al., 2018), the levels share all but norms."""
        widths = self._widths[self.config.pyramid.min_level], self.config.pyramid.channels
        layers = []
        for number in range(self._ssd.convolutions):
            shared = scope.child(f"tower/conv{number + 1}")
            channels = (widths[1],) * 2 if number else widths
            rest = self._ssd.kernel_size, 1, self._norm, tf.nn.relu6
            layers.append(Conv(shared.child(f"level{level}"), channels, *rest, kernel_scope=shared))
        return sequential(*layers)

    def _output(self, head: Scope, name: str, width: int, per_cell: int) -> Layer:
        scope, is_class = head.child(name), name.startswith("classes")
        outputs = per_cell * (self.logits_per_anchor if is_class else 4)
        bias, size = self.first_class_bias * is_class, self._ssd.kernel_size
        last = partial(
            Conv, scope, (width, outputs), padding="same", initial=normal(0.01), initial_bias=bias
        )
        if not self._ssd.is_separable:
            return last(size)
        return sequential(self._depthwise(head.child(f"before_{name}"), width, size=size), last(1))

    def _block(
        self,
        scope: Scope,
        channels: tuple[int, int],
        stride: int,
        kernel_scope: Scope | None = None,
        separable: bool | None = None,
    ) -> Layer:
        """A 3x3 convolution, separable unless the form is plain, then a norm and an activation."""
        activation = silu if self._ssd.form == "efficientdet" else tf.nn.relu6
        conv = partial(
            Conv, scope, channels, norm=self._norm, activation=activation, initial=normal(0.03)
        )
        if not (self._ssd.is_separable if separable is None else separable):
            return conv(3, stride, padding="same", kernel_scope=kernel_scope)
        inner = scope.child("spatial"), channels[0], stride, kernel_scope
        return sequential(self._depthwise(*inner), conv(1, kernel_scope=kernel_scope))

    def _depthwise(
        self,
        scope: Scope,
        width: int,
        stride: int = 1,
        kernel_scope: Scope | None = None,
        size: int = 3,
    ) -> Layer:
        """A depthwise layer. SSDLite's has a norm and a ReLU6, and FPNLite's has neither."""
        norm, activation = (None, None) if self._ssd.has_pyramid else (self._norm, tf.nn.relu6)
        return Conv(
            scope,
            (width, 1),
            size,
            stride,
            norm,
            activation,
            padding="same",
            depthwise=True,
            initial_bias=None,
            kernel_scope=kernel_scope,
        )
