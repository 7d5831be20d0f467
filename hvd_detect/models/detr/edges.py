"""D-FINE's boxes: a distribution for each edge, over uneven steps away from a first box's edge."""

import numpy as np
import tensorflow as tf

from hvd_detect.geometry import boxes as box_ops

# The direction in which each edge of a box lies from its centre.
_OUTWARDS = [-1.0, -1.0, 1.0, 1.0]


class EdgeBins:
    """Bins that lie densest at the first box's own edge, and reach a whole side to either way.

    A bin's value is in units of that side divided by `spread`. A larger `spread` crowds them more.
    """

    def __init__(self, bins: int, spread: float) -> None:
        half = bins // 2
        # The steps grow geometrically up to half a side, and the last bin lies at a whole side.
        growing = (1 + spread / 2) ** (np.arange(1, half) / (half - 1)) - 1
        outwards = np.array([*growing, spread])
        inwards = -outwards[::-1]
        self._values = np.array([*inwards, 0, *outwards], np.float32)
        self._spread = spread

    def boxes(self, logits: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """The boxes with each edge at the mean of its distribution: [images, queries, 4].

        logits: [images, queries, 4, bins]; first: [images, queries, 4], the boxes that they refine.
        """
        steps = tf.reduce_sum(tf.nn.softmax(logits) * self._values, -1)
        centres, sides = _for_each_edge(first)
        return box_ops.to_centres(centres + (0.5 + steps / self._spread) * sides * _OUTWARDS)

    def targets(self, boxes: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """The logits' targets, [images, queries, 4, bins], for boxes of [images, queries, 4].

        Each edge is shared between the two bins beside it.
        """
        centres, sides = _for_each_edge(first)
        reach = (box_ops.to_corners(boxes) - centres) * _OUTWARDS / (sides + 1e-16)
        values = self._values
        steps = tf.clip_by_value((reach - 0.5) * self._spread, values[0], values[-1])
        gaps = np.pad(np.diff(values), 1, "edge")
        gap_below = gaps[:-1]
        gap_above = gaps[1:]
        beyond = steps[..., None] - values
        return tf.nn.relu(1 - tf.maximum(beyond / gap_above, -beyond / gap_below))


def _for_each_edge(boxes: tf.Tensor) -> list[tf.Tensor]:
    """The boxes' centres and their sides, each repeated to [x, y, x, y] like the four edges."""
    return [tf.concat([each, each], -1) for each in tf.split(boxes, 2, axis=-1)]
