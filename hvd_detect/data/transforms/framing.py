"""The augmentations that change an image's shape before it is resized: turns, crops and padding."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig, DataConfig, WindowConfig
from hvd_detect.data.transforms.tensor_sample import TensorSample
from hvd_detect.geometry.boxes import area, intersection

_TRIALS = 100
# A square crop's centre keeps this far from the edges, in px, or half as far in a small image.
_BORDER = 128.0
_SQUARE_SIDES = 8
# What the numbers are drawn for, beside the seed.
_DRAWS, _WINDOW_DRAWS = 4, 5


class Framed(NamedTuple):
    scene: TensorSample  # the part of the image that stays
    frame: tf.Tensor  # the size that it is resized to
    margins: tf.Tensor  # [2, 2]: the padding that then goes before and after, on each axis


def changes_shape(config: AugmentConfig) -> bool:
    squares = config.square_crop or config.square_zoom
    return bool(config.quarter_turn or config.window.chance or any(config.pad) or squares)


def reframe(scene: TensorSample, canvas: tf.Tensor, seed: tf.Tensor, data: DataConfig) -> Framed:
    """The view may reach beyond the image. That part is padded last, when it is smallest."""
    config, draws = data.augment, tf.random.stateless_uniform([6, 2], tf.stack([seed, _DRAWS]))
    if config.quarter_turn:
        scene = tf.cond(draws[0, 0] < config.quarter_turn, scene.turned, lambda: scene)
    if config.window.chance:
        scene = _window_crop(scene, draws[0, 1] < config.window.chance, seed, config.window)
    added = tf.floor(draws[1] * config.pad)
    corner, view = -tf.floor(draws[2] * added), scene.size + added
    if config.square_crop:
        (least, most), step = config.square_crop, tf.floor(draws[3, 0] * _SQUARE_SIDES)
        side = tf.reduce_max(view) * (least + (most - least) * step / (_SQUARE_SIDES - 1))
        halvings = tf.floor(tf.math.log(2 * _BORDER / view) / tf.math.log(2.0)) + 1
        border = _BORDER / 2 ** tf.nn.relu(halvings)
        centre = border + draws[4] * (view - 2 * border)
        corner, view = corner + tf.round(centre - side / 2), tf.fill([2], tf.math.ceil(side))
    if config.square_zoom:
        least, most = config.square_zoom
        side = tf.math.ceil(tf.reduce_max(view) / (least + (most - least) * draws[3, 1]))
        corner, view = corner + tf.floor(draws[5] * tf.nn.relu(view - side)), tf.fill([2], side)
    begin = tf.clip_by_value(corner, 0, scene.size - 1)
    kept = tf.clip_by_value(corner + view, begin + 1, scene.size) - begin
    whole = _fitted(view, tf.cast(canvas, tf.float32), data)
    frame = tf.clip_by_value(tf.round(kept * whole / view), 1, whole)
    before = tf.clip_by_value(tf.round((begin - corner) * whole / view), 0, whole - frame)
    margins = tf.stack([before, whole - frame - before], 1)
    return Framed(scene.cropped(begin, kept), tf.cast(frame, tf.int32), tf.cast(margins, tf.int32))


def _fitted(size: tf.Tensor, canvas: tf.Tensor, data: DataConfig) -> tf.Tensor:
    """As `fitted_size`, but no larger than the step's canvas."""
    short = data.short_side or data.size
    if data.stretch:
        return tf.constant([short, data.size], tf.float32)
    scales = (
        data.size / tf.reduce_max(size),
        short / tf.reduce_min(size),
        tf.reduce_min(canvas / size),
    )
    return tf.clip_by_value(tf.round(size * tf.reduce_min(scales)), 1, canvas)


def _window_crop(
    scene: TensorSample, is_wanted: tf.Tensor, seed: tf.Tensor, config: WindowConfig
) -> TensorSample:
    """The first random window that fits the image and holds enough of an object, or else all."""
    draws = tf.random.stateless_uniform([_TRIALS, 4], tf.stack([seed, _WINDOW_DRAWS]))
    size = scene.size
    fraction, aspect = (
        least + (most - least) * draws[:, n]
        for n, (least, most) in enumerate((config.area, config.aspect))
    )
    height = tf.sqrt(fraction * size[0] * size[1] / aspect)
    sides = tf.maximum(tf.round(tf.stack([height, height * aspect], 1)), 1)
    corners = tf.round((size - sides) * draws[:, 2:])
    windows = tf.concat([corners[:, ::-1], (corners + sides)[:, ::-1]], 1)
    held = intersection(windows[:, None], scene.boxes) / tf.maximum(area(scene.boxes), 1e-6)
    fits = tf.reduce_all(sides <= size, 1) & (tf.reduce_max(held, 1) >= config.covered - 1e-4)
    choices = tf.boolean_mask(tf.stack([corners, sides], 1), fits & is_wanted)
    corner, kept = tf.unstack(tf.concat([choices, [[0 * size, size]]], 0)[0], 2)
    return scene.cropped(corner, kept)
