"""DINOv2's small vision transformer (Oquab et al., 2024), under a simple pyramid (Li et al., 2022).

Its patches are 16 px here, and 14 in the original, so that its one map lies at level 4. The
importer resamples the kernel that reads them.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.shapes import image_count, reshaped
from hvd_detect.models.backbones.backbone import IMAGENET, TOP_LEVEL, Backbone
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.attention import LINEAR, Attention, Mlp
from hvd_detect.nn.convolution import padded
from hvd_detect.nn.layers import ChannelScale, Conv, Layer, gelu, sequential
from hvd_detect.nn.norms import LayerNorm
from hvd_detect.nn.scope import Scope, normal

PATCH, BLOCKS_PER_STAGE = 16, 3
_WIDTH, _HEADS, _EPSILON = 384, 6, 1e-6
_GRID = 37  # the side of the learned position code


class Dinov2(Backbone):
    def __init__(self, scope: Scope, config: ModelConfig, use: BackboneUse) -> None:
        super().__init__(scope, IMAGENET)
        frozen_stages = int(config.frozen_stages)
        stem = scope.child("stem", frozen_stages < 1)
        self._patches = Conv(stem, (3, _WIDTH), PATCH, PATCH, padding="valid", initial=LINEAR)
        self._token = stem.add("token", (1, _WIDTH), normal(0.02))
        self._positions = stem.add("positions", (1 + _GRID**2, _WIDTH), normal(0.02))
        self._blocks = sequential(
            *(
                _Block(scope.child(f"stage{stage}", frozen_stages <= stage).child(f"block{n}"))
                for stage in range(1, 5)
                for n in range(BLOCKS_PER_STAGE)
            ),
            LayerNorm(scope.child("norm", frozen_stages < 5), _WIDTH, _EPSILON),
        )
        self._has_pyramid, self.channels = use != "last_map", {TOP_LEVEL: _WIDTH}
        if self._has_pyramid:
            # These layers are new, so the backbone's lower rate is not for them.
            pyramid = replace(scope.child("pyramid"), in_backbone=False)
            self.channels = {2: _WIDTH // 8, 3: _WIDTH // 4, 4: _WIDTH, 5: _WIDTH // 2}
            self._finer = {
                n: Conv(pyramid.child(f"level{n}"), (self.channels[n + 1], 4 * self.channels[n]), 1)
                for n in (3, 2)
            }
            self._coarser = Conv(pyramid.child("level5"), (_WIDTH, self.channels[5]), 3, 2)

    def _maps(self, x: tf.Tensor, last_level: int) -> dict[int, tf.Tensor]:
        maps = {4: self._transform(x)}
        if not self._has_pyramid:
            return {TOP_LEVEL: maps[4]}
        for level, conv in self._finer.items():
            # A 2x2 transposed convolution, cut to the size that other backbones give.
            rows, columns = (-(-side // 2**level) for side in x.shape[1:3])
            maps[level] = tf.nn.depth_to_space(gelu(conv(maps[level + 1])), 2)[:, :rows, :columns]
        maps[5] = gelu(self._coarser(maps[4]))
        return {level: maps[level] for level in range(2, last_level + 1)}

    def last_stage_map(self, regions: tf.Tensor) -> tf.Tensor:
        return gelu(self._coarser(regions))

    def _transform(self, x: tf.Tensor) -> tf.Tensor:
        patches = self._patches(padded(x, [(0, -side % PATCH) for side in x.shape[1:3]]))
        images, (rows, columns) = image_count(patches), patches.shape[1:3]
        grid = tf.matmul(_bicubic(rows), tf.reshape(self._positions[1:], [_GRID, -1]))
        grid = tf.matmul(_bicubic(columns), tf.reshape(grid, [rows, _GRID, _WIDTH]))
        first = tf.tile(tf.cast(self._token + self._positions[:1], x.dtype)[None], [images, 1, 1])
        tokens = reshaped(patches + tf.cast(grid, x.dtype), [-1, _WIDTH])
        return reshaped(self._blocks(tf.concat([first, tokens], 1))[:, 1:], patches.shape[1:])


class _Block:
    """Attention and an MLP, each with its norm before it and a learned scale after."""

    def __init__(self, scope: Scope) -> None:
        attention = Attention(scope.child("attention"), _WIDTH, _HEADS)
        layers: dict[str, Layer] = {
            "attention": lambda x: attention(x, x, x),
            "mlp": Mlp(scope.child("mlp"), (_WIDTH, 4 * _WIDTH, _WIDTH), gelu),
        }
        self._branches = [
            sequential(
                LayerNorm(scope.child(f"{name}_norm"), _WIDTH, _EPSILON),
                layer,
                ChannelScale(scope.child(f"{name}_scale"), _WIDTH, 0.1),
            )
            for name, layer in layers.items()
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for branch in self._branches:
            x += branch(x)
        return x


def _bicubic(size: int) -> np.ndarray:
    """The matrix, [size, grid], that resamples the position code as PyTorch's bicubic does.

    TensorFlow's has another kernel, and no gradient under XLA.
    """
    centres = (np.arange(size)[:, None] + 0.5) * _GRID / size - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    gaps = abs(taps - centres)
    weights = np.where(
        gaps <= 1, (1.25 * gaps - 2.25) * gaps**2 + 1, -0.75 * (gaps - 1) * (gaps - 2) ** 2
    )
    cells = np.eye(_GRID)[taps.clip(0, _GRID - 1).astype(int)]
    return (weights[..., None] * cells).sum(axis=1).astype(np.float32)
