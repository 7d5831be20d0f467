"""The head that makes Faster R-CNN into Mask R-CNN (He et al., 2017)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry.boxes import area
from hvd_detect.geometry.roi_align import crop_masks, pool_regions
from hvd_detect.geometry.sampling import class_sizes, most_positives
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone
from hvd_detect.models.losses import binary_loss, sum_where
from hvd_detect.models.rcnn.box_head import Regions, pooled_regions
from hvd_detect.models.rcnn.config import BoxHeadConfig, MaskHeadConfig
from hvd_detect.nn.layers import Conv, Tower
from hvd_detect.nn.scope import Scope, by_fan_in, normal


class _MaskHeadBase(ABC):
    """The loss that both mask heads share."""

    def __init__(self, classes: int, config: MaskHeadConfig, box_head: BoxHeadConfig) -> None:
        self._classes = classes
        self._config = config
        self._box_head = box_head

    @abstractmethod
    def logits(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        """Each box's mask for its own class: [images, regions, side, side]."""

    def loss(self, maps: Mapping[int, tf.Tensor], regions: Regions, batch: Batch) -> tf.Tensor:
        """The mask loss, as the mean over each image's own positives: [images]."""
        positives = most_positives(self._box_head.samples, self._box_head.object_share)
        # The positives come first.
        taken = min(positives, self._config.samples)
        regions = Regions(*(field[:, :taken] for field in regions))
        logits = self.logits(maps, regions.boxes, regions.labels)
        targets, has_mask = mask_targets(regions, batch, logits.shape[-1])
        losses = tf.reduce_mean(binary_loss(logits, targets), [2, 3])
        counted = regions.is_positive & has_mask
        weights = tf.ones_like(losses)
        if self._box_head.balance_classes:
            weights /= class_sizes(regions.labels, counted, self._classes)
        mean = sum_where(counted, weights * losses) / tf.maximum(sum_where(counted, weights), 1)
        return self._config.weight * mean


class MaskHead(_MaskHeadBase):
    """Mask R-CNN's head: a tower on each pooled region, whose side is then doubled."""

    def __init__(
        self,
        scope: Scope,
        channels: tuple[int, int],
        classes: int,
        config: MaskHeadConfig,
        box_head: BoxHeadConfig,
    ) -> None:
        super().__init__(classes, config, box_head)
        _, width = channels
        self._tower = Tower(scope, channels, config.convolutions, config.group_norm)
        # A 2x2 transposed convolution is a 1x1 convolution whose channels spread over 2x2 pixels.
        self._upsample = Conv(scope.child("upsample"), (self._tower.channels, 4 * width), size=1)
        self._kernel = scope.child("classes").add(
            "kernel", (width, classes), by_fan_in(2), decayed=True
        )
        self._bias = scope.child("classes").add("bias", (classes,), 0.0)

    def logits(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        size = self._config.pool_size
        box_head = self._box_head
        pooled = pool_regions(maps, boxes, size, box_head.stride_16_size, box_head.pooling)
        x = self._tower(tf.reshape(pooled, [-1, *pooled.shape[2:]]))
        x = tf.nn.relu(self._upsample(x))
        # Only the wanted class is computed, and only its one channel is spread out.
        one_hot = tf.one_hot(tf.reshape(labels, [-1]), self._classes)
        kernels = tf.cast(tf.matmul(one_hot, self._kernel, transpose_b=True), x.dtype)
        x = tf.matmul(reshaped(x, [4 * size * size, -1]), kernels[..., None])
        biases = tf.matmul(one_hot, self._bias[:, None])
        x = tf.cast(x, tf.float32) + biases[..., None]
        logits = tf.nn.depth_to_space(tf.reshape(x, [-1, size, size, 4]), 2)
        return tf.reshape(logits, [-1, boxes.shape[1], 2 * size, 2 * size])


class ZooMaskHead(_MaskHeadBase):
    """The Object Detection API's mask head, which enlarges the last stage's map of a region."""

    def __init__(self, scope: Scope, backbone: Backbone, classes: int, config: ModelConfig) -> None:
        super().__init__(classes, config.mask_head, config.box_head)
        inputs = backbone.channels[TOP_LEVEL]
        width = config.mask_head.zoo_width
        if width == "auto":
            # The API's rule: a power of two between the inputs and the classes.
            width = 2 ** round(0.4 * math.log2(inputs) + 0.6 * math.log2(classes))
        self._backbone = backbone
        self._tower = Tower(
            scope, (inputs, int(width)), config.mask_head.convolutions, normed=False
        )
        self._output = Conv(
            scope.child("classes"), (self._tower.channels, classes), initial=normal(0.01)
        )

    def logits(
        self, maps: Mapping[int, tf.Tensor], boxes: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        x = self._backbone.last_stage_map(pooled_regions(maps, boxes, self._box_head))
        side = self._config.zoo_side
        assert side
        x = self._output(self._tower(_resized(x, side)))
        one_hot = tf.one_hot(tf.reshape(labels, [-1, 1, 1]), self._classes)
        logits = tf.reduce_sum(tf.cast(x, tf.float32) * one_hot, -1)
        return tf.reshape(logits, [-1, boxes.shape[1], side, side])


def _resized(x: tf.Tensor, side: int) -> tf.Tensor:
    """A bilinear resize of square maps, from corner to corner, to [regions, side, side, channels].

    It is written as two products, which XLA can differentiate.
    """
    _, old_side, _, channels = x.shape
    distances = np.linspace(0, old_side - 1, side)[:, None] - np.arange(old_side)
    weights = tf.constant(np.maximum(1 - abs(distances), 0), x.dtype)
    x = tf.matmul(weights, reshaped(x, [old_side, -1]))
    x = tf.matmul(weights, tf.reshape(x, [-1, old_side, channels]))
    return tf.reshape(x, [-1, side, side, channels])


def mask_targets(regions: Regions, batch: Batch, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The part of its object's mask that each region covers, and whether the object has a mask.

    Returns [images, regions, size, size] and [images, regions].
    """
    assert batch.masks is not None
    frames = tf.gather(batch.mask_boxes, regions.slots, batch_dims=1)
    corner = tf.tile(frames[..., :2], [1, 1, 2])
    sides = tf.maximum(tf.tile(frames[..., 2:], [1, 1, 2]) - corner, 1e-3)
    in_mask_pixels = (regions.boxes - corner) / sides * batch.masks.shape[-1]
    cropped = crop_masks(batch.masks, regions.slots, in_mask_pixels, size)
    # The targets are not rounded to 0 or 1: on an edge, the last bit of a box would decide.
    return cropped / 255, area(frames) > 0
