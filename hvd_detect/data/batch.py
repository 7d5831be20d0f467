"""What a model trains on."""

from typing import NamedTuple

import tensorflow as tf


class Batch(NamedTuple):
    """Images at the top left of one canvas. Unused slots are neither objects nor ignored."""

    images: tf.Tensor  # [images, height, width, 3], uint8; float32 where the resize does not round
    sizes: tf.Tensor  # [images, 2], the height and width before padding
    seeds: tf.Tensor  # [images], the source of all randomness inside a model
    boxes: tf.Tensor  # [images, slots, 4]
    labels: tf.Tensor  # [images, slots], from 0
    is_object: tf.Tensor  # [images, slots], the ground truth to learn
    is_ignored: tf.Tensor  # [images, slots], crowds and difficult objects
    # Only for a model that learns masks.
    masks: tf.Tensor | None = None  # [images, slots, side, side], uint8
    mask_boxes: tf.Tensor | None = None  # [images, slots, 4], what each covers; empty without one
    # Only for a model that learns keypoints: x, y, and 0 unless it is marked and in the image.
    keypoints: tf.Tensor | None = None  # [images, slots, keypoints, 3]

    @staticmethod
    def of_present(*fields: tf.Tensor) -> "Batch":
        """From the fields that are not None, in order. No batch has both masks and keypoints."""
        if len(fields) == Batch._fields.index("masks") + 1:
            return Batch(*fields[:-1])._replace(keypoints=fields[-1])
        return Batch(*fields)

    def take(self, rows: tf.Tensor | list[int]) -> "Batch":
        """The batch of those images."""
        return Batch(*(None if field is None else tf.gather(field, rows) for field in self))
