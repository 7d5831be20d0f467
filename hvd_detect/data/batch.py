"""The batch of tensors that a model trains on."""

from typing import NamedTuple

import tensorflow as tf


class Batch(NamedTuple):
    """Images, each at the top left of the same canvas, and their ground truth.

    Each image has the same number of slots for boxes. An unused slot is neither an object nor
    ignored.
    """

    images: tf.Tensor  # [images, height, width, 3], uint8; float32 where the resize does not round
    sizes: tf.Tensor  # [images, 2], the height and width before padding
    seeds: tf.Tensor  # [images], the source of all randomness inside a model
    boxes: tf.Tensor  # [images, slots, 4]
    labels: tf.Tensor  # [images, slots], from 0
    is_object: tf.Tensor  # [images, slots], the ground truth to learn
    is_ignored: tf.Tensor  # [images, slots], crowds and difficult objects
    # Only for a model that learns masks. Each mask covers its box in `mask_boxes`, which is not
    # clipped to the image. That box is empty for an object without a mask.
    masks: tf.Tensor | None = None  # [images, slots, side, side], uint8
    mask_boxes: tf.Tensor | None = None  # [images, slots, 4]
    # Only for a model that learns keypoints: x, y and visibility. The visibility is 0 for a
    # keypoint that is not marked, or that lies outside the image.
    keypoints: tf.Tensor | None = None  # [images, slots, keypoints, 3]

    @staticmethod
    def of_present(*fields: tf.Tensor) -> "Batch":
        """Rebuilds a batch from those of its fields that are not None, in their order."""
        required = Batch._fields.index("masks")
        # Masks add two fields and keypoints add one, and no batch has both.
        if len(fields) == required + 1:
            return Batch(*fields[:required])._replace(keypoints=fields[required])
        return Batch(*fields)

    def take(self, rows: tf.Tensor | list[int]) -> "Batch":
        """A batch of only the images in these rows."""
        return Batch(*(None if field is None else tf.gather(field, rows) for field in self))
