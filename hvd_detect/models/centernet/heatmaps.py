"""Heatmaps at stride 4. Places and sizes are in cells here, x first."""

import tensorflow as tf

from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import cells_inside
from hvd_detect.models.centernet.config import CenterNetConfig
from hvd_detect.nn.layers import Conv, Layer, SeparableConv, sequential
from hvd_detect.nn.scope import Scope, normal

STRIDE = 4
FIRST_HEAT = -2.19  # the logit of 0.1
_LEAST_PEAK_DIFFERENCE = 1e-6


def head(
    scope: Scope, channels: tuple[int, int], config: CenterNetConfig, bias: float = 0.0
) -> Layer:
    """Gives float32 [images, rows, columns, outputs]."""
    kind, width = SeparableConv if config.separable_heads else Conv, config.head_width
    return sequential(
        kind(scope.child("hidden"), (channels[0], width), activation=tf.nn.relu),
        Conv(
            scope.child("output"), (width, channels[1]), 1, initial=normal(0.01), initial_bias=bias
        ),
        lambda x: tf.cast(x, tf.float32),
    )


def cell_places(rows: int, columns: int) -> tf.Tensor:
    """[cells, 2]: each cell's top left corner."""
    x, y = tf.meshgrid(tf.range(columns, dtype=tf.float32), tf.range(rows, dtype=tf.float32))
    return tf.reshape(tf.stack([x, y], -1), [-1, 2])


def cell_of(places: tf.Tensor, rows: int, columns: int) -> tuple[tf.Tensor, tf.Tensor]:
    """places: [..., 2]. The corner of the cell that each lies in, and its number."""
    corners = tf.clip_by_value(tf.floor(places), 0.0, [columns - 1.0, rows - 1.0])
    return corners, tf.cast(corners[..., 1] * columns + corners[..., 0], tf.int32)


def peak_deviations(sides: tf.Tensor, iou: float) -> tf.Tensor:
    """sides: [..., 2]. The deviation of each box's peak, by CornerNet's radius.

    Its three roots lack a division that the geometry asks for. Published models have them so.
    """
    total, area = tf.reduce_sum(sides, -1), sides[..., 0] * sides[..., 1]
    terms = [
        (1, -total, area * (1 - iou) / (1 + iou)),
        (4, -2 * total, area * (1 - iou)),
        (4 * iou, 2 * iou * total, area * (iou - 1)),
    ]
    roots = [(tf.sqrt(tf.nn.relu(b * b - 4 * a * c)) - b) / 2 for a, b, c in terms]
    return (2 * tf.floor(tf.reduce_min(roots, 0)) + 1) / 6


def peaks(
    corners: tf.Tensor, deviations: tf.Tensor, is_real: tf.Tensor, rows: int, columns: int
) -> tf.Tensor:
    """A Gaussian of height 1 at each of the corners, [..., 2], that is real: [..., cells]."""

    def along(axis: int, length: int) -> tf.Tensor:
        distances = tf.range(length, dtype=tf.float32) - corners[..., axis, None]
        return tf.exp(-0.5 * tf.square(distances / deviations[..., None]))

    down = along(1, rows) * tf.cast(is_real, tf.float32)[..., None]
    return tf.reshape(down[..., None] * along(0, columns)[..., None, :], [*is_real.shape, -1])


def heat_losses(logits: tf.Tensor, targets: tf.Tensor, config: CenterNetConfig) -> tf.Tensor:
    """The focal loss, which spares the cells near a peak."""
    heat, gamma = tf.sigmoid(logits), config.focal_gamma
    positive = (1 - heat) ** gamma * tf.nn.softplus(-logits)
    negative = (1 - targets) ** config.penalty_power * heat**gamma * tf.nn.softplus(logits)
    return tf.where(targets >= 1, positive, negative)


def local_maxima(logits: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """The heat where it peaks within the image, and zero elsewhere: [images, cells, channels]."""
    heat = tf.sigmoid(logits) * tf.cast(cells_inside(logits, sizes, 2), tf.float32)
    is_peak = tf.nn.max_pool2d(heat, 3, 1, "SAME") - heat < _LEAST_PEAK_DIFFERENCE
    return reshaped(heat * tf.cast(is_peak, tf.float32), [-1, logits.shape[-1]])
