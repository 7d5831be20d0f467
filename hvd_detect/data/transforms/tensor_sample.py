"""One image and its objects as tensors, and the geometric changes that keep them in step."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import tensorflow as tf

from hvd_detect.geometry.boxes import area, intersection


class Purpose(IntEnum):
    """What an augmentation draws numbers for. Stored runs depend on these values."""

    CROP_FLIP_AND_COLOUR = 0
    SSD_CROP = 1
    VERTICAL_FLIP = 2
    HUE = 3
    FRAMING = 4
    WINDOW_CROP = 5
    ADJUSTMENTS = 6


def uniform(
    shape: list[int], seed: tf.Tensor, purpose: Purpose, least: float = 0, most: float | None = None
) -> tf.Tensor:
    """Draws numbers, by default from 0 to 1, that follow from an image's seed and their purpose."""
    return tf.random.stateless_uniform(shape, tf.stack([seed, purpose.value]), least, most)


class TensorSample(NamedTuple):
    """One image and its objects, inside the tf.data pipeline.

    A corner, a size or a scale is float32 [2], with y or the height first.
    """

    image: tf.Tensor  # [height, width, 3], uint8
    boxes: tf.Tensor  # [objects, 4]; not clipped, so that each mask still covers its box
    masks: tf.Tensor  # [objects, side, side], each covering its box
    keypoints: tf.Tensor | None = None  # [objects, keypoints, 3]: x, y and visibility

    @property
    def size(self) -> tf.Tensor:
        return tf.cast(tf.shape(self.image)[:2], tf.float32)

    def with_image(
        self, image: tf.Tensor, corner: tf.Tensor, scale: tf.Tensor | None = None
    ) -> "TensorSample":
        """Moves the objects to a new image, which starts at `corner` of the old one.

        Their coordinates are then multiplied by `scale`. The image is taken as it is.
        """
        shift = corner[::-1]
        factor = tf.ones(2) if scale is None else scale[::-1]
        boxes = (self.boxes - tf.tile(shift, [2])) * tf.tile(factor, [2])
        keypoints = self.keypoints
        if keypoints is not None:
            points = (keypoints[..., :2] - shift) * factor
            keypoints = tf.concat([points, keypoints[..., 2:]], -1)
        return TensorSample(image, boxes, self.masks, keypoints)

    def crop(
        self, corner: tf.Tensor, size: tf.Tensor, scale: tf.Tensor | None = None
    ) -> "TensorSample":
        """Cuts out a window. `scale` applies to the objects only: the caller resizes the image."""
        begin = tf.cast(corner, tf.int32)
        end = tf.cast(corner + size, tf.int32)
        window = self.image[begin[0] : end[0], begin[1] : end[1]]
        return self.with_image(window, corner, scale)

    def flip(self, axis: int, mirrored: Sequence[int] | None) -> "TensorSample":
        """Flips the image, boxes, masks and keypoints upside down (axis 0) or left to right (1).

        `mirrored` says which keypoint each one becomes.
        """
        side = self.size[axis]
        # An image's axes are y and x, but coordinates have x first.
        coordinate = 1 - axis
        edges = tf.unstack(self.boxes, 4, 1)
        low = edges[coordinate]
        high = edges[coordinate + 2]
        edges[coordinate] = side - high
        edges[coordinate + 2] = side - low
        keypoints = self.keypoints
        if keypoints is not None:
            values = tf.unstack(tf.gather(keypoints, mirrored, axis=1), 3, 2)
            values[coordinate] = side - values[coordinate]
            keypoints = tf.stack(values, 2)
        masks = tf.reverse(self.masks, [axis + 1])
        image = tf.reverse(self.image, [axis])
        return TensorSample(image, tf.stack(edges, 1), masks, keypoints)

    def rotate_90(self) -> "TensorSample":
        """Rotates the image, boxes, masks and keypoints 90 degrees anticlockwise."""
        width = self.size[1]
        x0, y0, x1, y1 = tf.unstack(self.boxes, 4, 1)
        keypoints = self.keypoints
        if keypoints is not None:
            x, y, visibility = tf.unstack(keypoints, 3, 2)
            keypoints = tf.stack([y, width - x, visibility], 2)
        image = tf.transpose(self.image, [1, 0, 2])
        masks = tf.transpose(self.masks, [0, 2, 1])
        boxes = tf.stack([y0, width - x1, y1, width - x0], 1)
        return TensorSample(tf.reverse(image, [0]), boxes, tf.reverse(masks, [1]), keypoints)

    def visible_fractions(self, windows: tf.Tensor) -> tf.Tensor:
        """The fraction of each object's box that each window holds.

        windows: [windows, 4], as boxes -> [windows, objects]
        """
        return intersection(windows[:, None], self.boxes) / tf.maximum(area(self.boxes), 1e-6)
