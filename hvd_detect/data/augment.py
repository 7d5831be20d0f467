"""Crop, zoom, flip and colour jitter of one image, as a pure function of its seed."""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig


class Scene(NamedTuple):
    image: tf.Tensor  # [height, width, 3], uint8
    boxes: tf.Tensor  # [objects, 4]; not clipped, so that masks keep their frame
    masks: tf.Tensor  # [objects, side, side], each covering its box


def augment(scene: Scene, frame: tf.Tensor, seed: tf.Tensor, config: AugmentConfig) -> Scene:
    """The result is no larger than `frame`, the (height, width) that the plain image gets."""
    draws = tf.random.stateless_uniform([9], tf.stack([seed, 0]))
    scene = _crop_and_zoom(scene, tf.cast(frame, tf.float32), draws[:5], config)
    if config.colour:
        image = _jitter_colour(scene.image, 1 + config.colour * (2 * draws[6:] - 1))
        scene = scene._replace(image=tf.clip_by_value(image, 0, 255))
    # Back to bytes before the flip, which then moves a quarter as much.
    scene = scene._replace(image=tf.cast(scene.image + 0.5, tf.uint8))
    if config.flip:
        return tf.cond(draws[5] < config.flip, lambda: _flip(scene), lambda: scene)
    return scene


def _crop_and_zoom(
    scene: Scene, frame: tf.Tensor, draws: tf.Tensor, config: AugmentConfig
) -> Scene:
    """Both come down to a window of the source, so the image is resampled once."""
    source = tf.cast(tf.shape(scene.image)[:2], tf.float32)
    kept = 1 - (1 - config.crop) * draws[:2]
    smallest, largest = config.scale
    zoom = (smallest + (largest - smallest) * draws[2]) / tf.reduce_max(kept)
    window = tf.maximum(tf.round(source * tf.minimum(kept, 1 / zoom)), 1)
    corner = tf.round((source - window) * draws[3:])
    size = tf.clip_by_value(tf.round(window / source * frame * zoom), 1, frame)

    begin, extent = tf.cast(corner, tf.int32), tf.cast(window, tf.int32)
    image = scene.image[begin[0] : begin[0] + extent[0], begin[1] : begin[1] + extent[1]]
    pixels = tf.cast(size, tf.int32)
    # Bilinear sampling skips pixels when it shrinks to less than half.
    image = tf.cond(
        tf.reduce_any(window > 2 * size),
        lambda: tf.image.resize(image, pixels, antialias=True),
        lambda: tf.image.resize(image, pixels),
    )
    shift, scale = (tf.tile(pair[::-1], [2]) for pair in (corner, size / window))
    return Scene(image, (scene.boxes - shift) * scale, scene.masks)


def _flip(scene: Scene) -> Scene:
    width = tf.cast(tf.shape(scene.image)[1], tf.float32)
    x0, y0, x1, y1 = tf.unstack(scene.boxes, 4, axis=1)
    boxes = tf.stack([width - x1, y0, width - x0, y1], axis=1)
    return Scene(tf.reverse(scene.image, [1]), boxes, tf.reverse(scene.masks, [2]))


def _jitter_colour(image: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    brightness, contrast, saturation = tf.unstack(factors)
    to_grey = tf.constant([[0.299], [0.587], [0.114]])
    mix = saturation * tf.eye(3) + (1 - saturation) * to_grey
    mixed = tf.tensordot(image, brightness * contrast * mix, 1)
    # The contrast turns about mid-grey: a mean's rounding would depend on the thread count.
    return mixed + brightness * (1 - contrast) * 128
