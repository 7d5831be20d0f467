"""Hourglass-104 (Law and Deng, 2018): two stacked hourglasses, which each end at stride 4."""

from itertools import pairwise

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import Backbone, PixelNormalisation, norm_spec
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.models.necks.pyramid import doubled
from hvd_detect.nn.layers import Conv, Layer, sequential
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

# In units of model.backbone_width, from the finest map to the coarsest.
_WIDTHS = 4, 4, 6, 6, 6, 8
_BLOCKS, _INNERMOST_BLOCKS = 2, 4
_PIXELS = PixelNormalisation(
    (104.01362, 114.034225, 119.916595), (73.60277, 69.89082, 70.91508), blue_first=True
)


class Hourglass(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> None:
        super().__init__(scope, _PIXELS)
        widths, norm = [each * config.backbone_width for each in _WIDTHS], norm_spec(config, 1e-5)
        width, frozen_stages = widths[0], int(config.frozen_stages)
        stem, self.channels = scope.child("stem", frozen_stages < 1), {2: width}
        self._stem = sequential(
            Conv(stem.child("conv"), (3, width // 2), 7, 2, norm, tf.nn.relu),
            _Residual(stem.child("block"), (width // 2, width), 2, norm),
        )
        # Each stage is half of the network, so the usual model.frozen_stages=2 freezes neither.
        first, second = (scope.child(f"stage{n}", frozen_stages < 2 + n) for n in (1, 2))
        self._first, self._second = (
            sequential(
                _hourglass(each, widths, norm),
                Conv(each.child("output"), (width, width), 3, 1, norm, tf.nn.relu),
            )
            for each in (first, second)
        )
        self._from_stem, self._from_first = (
            Conv(second.child(name), (width, width), 1, 1, norm)
            for name in ("from_stem", "from_first")
        )
        self._between = _Residual(second.child("between"), (width, width), 1, norm)

    def stacks(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Each hourglass's map. Both are trained to give the answer."""
        return self._stacks(self._normalised(images))

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError("an hourglass is for CenterNet, which pools no regions")

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        return {2: self._stacks(x)[-1]}

    def _stacks(self, x: tf.Tensor) -> list[tf.Tensor]:
        first = self._first(x := self._stem(x))
        x = self._between(tf.nn.relu(self._from_stem(x) + self._from_first(first)))
        return [first, self._second(x)]


class _Residual:
    def __init__(
        self, scope: Scope, channels: tuple[int, int], stride: int, norm: NormSpec
    ) -> None:
        width, quiet = channels[1], norm._replace(initial_scale=0.2)
        self._branch = sequential(
            Conv(scope.child("conv1"), channels, 3, stride, norm, tf.nn.relu),
            Conv(scope.child("conv2"), (width, width), 3, 1, quiet),
        )
        self._shortcut, self._quantiser = sequential(), Quantiser(scope)
        if stride > 1 or channels[0] != width:
            self._shortcut = Conv(scope.child("shortcut"), channels, 1, stride, norm)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._quantiser(tf.nn.relu(self._branch(x) + self._shortcut(x)))


def _hourglass(scope: Scope, widths: list[int], norm: NormSpec) -> Layer:
    """A map is kept as it is, and added to what its halving learns."""

    def blocks(name: str, sizes: list[int], stride: int = 1) -> Layer:
        return sequential(
            *(
                _Residual(scope.child(f"{name}{n}"), pair, 1 if n else stride, norm)
                for n, pair in enumerate(pairwise(sizes))
            )
        )

    outer, inner = widths[:2]
    kept = blocks("kept", [outer] * (_BLOCKS + 1))
    down = blocks("down", [outer, *[inner] * _BLOCKS], 2)
    within = (
        _hourglass(scope.child("inner"), widths[1:], norm)
        if len(widths) > 2
        else blocks("middle", [inner] * (_INNERMOST_BLOCKS + 1))
    )
    halved = sequential(down, within, blocks("up", [*[inner] * _BLOCKS, outer]))
    return lambda x: kept(x) + doubled(halved(x), x.shape)
