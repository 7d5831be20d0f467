"""D-FINE's boxes: a distribution for each edge, over uneven steps away from a first box's edge."""

import numpy as np
import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops

_OUTWARDS = [-1.0, -1.0, 1.0, 1.0]


class EdgeBins:
    """Bins that lie densest at the first box's own edge, and reach a whole side to either way.

    Their values are in that side over `spread`. A larger `spread` crowds them more.
    """

    def __init__(self, bins: int, spread: float) -> None:
        half = bins // 2
        outwards = [*((1 + spread / 2) ** (np.arange(1, half) / (half - 1)) - 1), spread]
        self._values = np.array([*np.negative(outwards[::-1]), 0, *outwards], np.float32)
        self._spread = spread

    def boxes(self, logits: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """logits: [images, queries, 4, bins] -> the boxes with each edge at its mean."""
        steps = tf.reduce_sum(tf.nn.softmax(logits) * self._values, -1)
        centres, sides = _for_each_edge(first)
        return box_ops.to_centres(centres + (0.5 + steps / self._spread) * sides * _OUTWARDS)

    def targets(self, boxes: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """The logits' targets for those boxes: each edge shared between the two bins beside it."""
        centres, sides = _for_each_edge(first)
        reach = (box_ops.to_corners(boxes) - centres) * _OUTWARDS / (sides + 1e-16)
        values = self._values
        steps = tf.clip_by_value((reach - 0.5) * self._spread, values[0], values[-1])
        gaps, beyond = np.pad(np.diff(values), 1, "edge"), steps[..., None] - values
        return tf.nn.relu(1 - tf.maximum(beyond / gaps[1:], -beyond / gaps[:-1]))


def _for_each_edge(boxes: tf.Tensor) -> list[tf.Tensor]:
    return [tf.concat([each, each], -1) for each in tf.split(boxes, 2, axis=-1)]
