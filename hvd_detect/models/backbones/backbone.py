"""What every backbone offers, so that any of them works under any model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.native import native_ops
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.norms import NormSpec
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope

TOP_LEVEL = 5


class PixelNormalisation(NamedTuple):
    """From RGB up to 255 to what a network was trained on. The values follow its channel order."""

    mean: tuple[float, ...] | float = 0.0
    deviation: tuple[float, ...] | float = 1.0
    blue_first: bool = False
    shift: float = 0.0  # subtracted last

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        pixels = tf.cast(images, tf.float32)
        pixels = pixels[..., ::-1] if self.blue_first else pixels
        if native_ops():
            # A runtime is slow to repeat three values, and quick with a whole row of them.
            row = np.ones((images.shape[2], 3), np.float32)
            scale, shift = row / self.deviation, row * self.mean / self.deviation + self.shift
            rows = reshaped(pixels, [images.shape[1], -1]) * scale.ravel() - shift.ravel()
            return reshaped(rows, images.shape[1:])
        pixels = pixels - self.mean if self.mean else pixels
        pixels = pixels / self.deviation if self.deviation != 1 else pixels
        return pixels - self.shift if self.shift else pixels


IMAGENET = PixelNormalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
PLUS_MINUS_ONE = PixelNormalisation(deviation=127.5, shift=1.0)


class Backbone(ABC):
    """Gives a map at each level from 2 up. Level n has stride 2^n."""

    channels: dict[int, int]  # by level

    def __init__(self, scope: Scope, pixels: PixelNormalisation) -> None:
        self.pixels, self._dtype = pixels, scope.dtype
        self._quantiser = Quantiser(scope.child("pixels"))

    @property
    def strides(self) -> dict[int, int]:
        return {level: 2**level for level in self.channels}

    def __call__(self, images: tf.Tensor, last_level: int = TOP_LEVEL) -> dict[int, tf.Tensor]:
        """images: [images, height, width, 3], RGB to 255. Returns the maps by level."""
        return self._maps(self._normalised(images), last_level)

    def without_padding(self, images: tf.Tensor, sizes: tf.Tensor) -> dict[int, tf.Tensor]:
        """The maps. A network that can do so gives each image the cells that it has by itself."""
        return self(images)

    def _normalised(self, images: tf.Tensor) -> tf.Tensor:
        return self._quantiser(tf.cast(self.pixels(images), self._dtype))

    def last_stage(self, regions: tf.Tensor) -> tf.Tensor:
        """The last stage as a box head: [regions, side, side, channels[4]] -> [regions, width]."""
        return tf.reduce_mean(self.last_stage_map(regions), [1, 2])

    @abstractmethod
    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        """The same before its mean."""

    @abstractmethod
    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]: ...


def cells_inside(x: tf.Tensor, sizes: tf.Tensor, level: int) -> tf.Tensor:
    """Which cells of a map at that level are no padding: [images, rows, columns, 1]."""
    down, across = (tf.range(x.shape[1 + n]) * 2**level < sizes[:, n, None] for n in (0, 1))
    return (down[:, :, None] & across[:, None])[..., None]


def norm_spec(config: ModelConfig, epsilon: float) -> NormSpec:
    """The norm that `model.norm` chooses."""
    return NormSpec(
        config.norm, epsilon, ghost_size=config.ghost_size, momentum=config.norm_momentum
    )
