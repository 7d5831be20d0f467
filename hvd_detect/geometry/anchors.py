"""Anchor boxes over a feature map."""

import math

import tensorflow as tf

from hvd_detect.config.schema import AnchorConfig


def anchors_per_cell(config: AnchorConfig) -> int:
    return len(config.scales) * len(config.ratios)


def grid_anchors(rows: int, columns: int, stride: int, config: AnchorConfig) -> tf.Tensor:
    """[rows * columns * anchors_per_cell, 4], in the order of a flattened NHWC prediction.

    With symmetric padding, cell i looks at pixel i * stride, so the anchors sit there.
    """
    halves = [
        (side / math.sqrt(ratio) / 2, side * math.sqrt(ratio) / 2)
        for side in (config.size * stride * scale for scale in config.scales)
        for ratio in config.ratios
    ]
    around_origin = tf.constant([[-x, -y, x, y] for x, y in halves])
    x, y = tf.meshgrid(*(tf.range(n, dtype=tf.float32) * stride + 0.5 for n in (columns, rows)))
    return tf.reshape(tf.stack([x, y, x, y], axis=-1)[:, :, None] + around_origin, [-1, 4])
