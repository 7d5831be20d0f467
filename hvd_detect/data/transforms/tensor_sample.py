"""One image and its objects as tensors, and the moves that keep them together."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


class TensorSample(NamedTuple):
    image: tf.Tensor  # [height, width, 3], uint8
    boxes: tf.Tensor  # [objects, 4]; not clipped, so that masks keep their frame
    masks: tf.Tensor  # [objects, side, side], each covering its box
    keypoints: tf.Tensor | None = None  # [objects, keypoints, 3]

    @property
    def size(self) -> tf.Tensor:
        return tf.cast(tf.shape(self.image)[:2], tf.float32)

    def moved(
        self, image: tf.Tensor, corner: tf.Tensor, scale: tf.Tensor | None = None
    ) -> "TensorSample":
        """For an image that starts at `corner`, and is then scaled. Both have y first."""
        shift, factor = corner[::-1], tf.ones(2) if scale is None else scale[::-1]
        boxes, keypoints = (self.boxes - tf.tile(shift, [2])) * tf.tile(factor, [2]), self.keypoints
        if keypoints is not None:
            keypoints = tf.concat([(keypoints[..., :2] - shift) * factor, keypoints[..., 2:]], -1)
        return TensorSample(image, boxes, self.masks, keypoints)

    def cropped(
        self, corner: tf.Tensor, size: tf.Tensor, scale: tf.Tensor | None = None
    ) -> "TensorSample":
        begin, end = tf.cast(corner, tf.int32), tf.cast(corner + size, tf.int32)
        return self.moved(self.image[begin[0] : end[0], begin[1] : end[1]], corner, scale)

    def flipped(self, axis: int, mirrored: Sequence[int] | None) -> "TensorSample":
        side, edges, keypoints = self.size[axis], tf.unstack(self.boxes, 4, 1), self.keypoints
        low, high = 1 - axis, 3 - axis
        edges[low], edges[high] = side - edges[high], side - edges[low]
        if keypoints is not None:
            values = tf.unstack(tf.gather(keypoints, mirrored, axis=1), 3, 2)
            values[low] = side - values[low]
            keypoints = tf.stack(values, 2)
        masks = tf.reverse(self.masks, [axis + 1])
        return TensorSample(tf.reverse(self.image, [axis]), tf.stack(edges, 1), masks, keypoints)

    def turned(self) -> "TensorSample":
        """By a quarter, to the left."""
        width, keypoints = self.size[1], self.keypoints
        x0, y0, x1, y1 = tf.unstack(self.boxes, 4, 1)
        if keypoints is not None:
            x, y, seen = tf.unstack(keypoints, 3, 2)
            keypoints = tf.stack([y, width - x, seen], 2)
        image, masks = tf.transpose(self.image, [1, 0, 2]), tf.transpose(self.masks, [0, 2, 1])
        boxes = tf.stack([y0, width - x1, y1, width - x0], 1)
        return TensorSample(tf.reverse(image, [0]), boxes, tf.reverse(masks, [1]), keypoints)
