"""Crop, zoom, flip and colour jitter of one image, as a pure function of its seed."""

import math
from collections.abc import Sequence

import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig, DataConfig
from hvd_detect.data.transforms.framing import changes_shape, reframe
from hvd_detect.data.transforms.tensor_sample import TensorSample
from hvd_detect.geometry.boxes import area, intersection

_CROP_TRIALS = 50
_LEAST_CROP = 0.3  # of each side
# What a crop must keep of some object. Above one, none does, and the image stays whole.
_COVERAGES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 2.0)


def augment(
    scene: TensorSample,
    frame: tf.Tensor,
    seed: tf.Tensor,
    data: DataConfig,
    canvas: tf.Tensor | None = None,
    mirrored: Sequence[int] | None = None,
) -> TensorSample:
    """The augmented scene, within `frame`: the (height, width) that the plain image gets.

    An augmentation that changes the image's shape may fill the `canvas` instead.
    """
    config, is_centred, margins = data.augment, data.resize.method == "centred", None
    draws = tf.random.stateless_uniform([9], tf.stack([seed, 0]))
    if config.ssd_crop:
        scene = _ssd_crop(scene, seed)
    if changes_shape(config):
        scene, frame, margins = reframe(scene, frame if canvas is None else canvas, seed, data)
    scene, size = _crop_and_zoom(scene, tf.cast(frame, tf.float32), draws[:5], config)
    window = _adjusted(scene.image, seed, config)

    def resampled() -> tf.Tensor:
        image = _resized(window, size) if is_centred else resized_from_corner(window[None], size)[0]
        if config.colour or config.hue:
            factors = 1 + config.colour * (2 * draws[6:] - 1)
            image = _jitter_colour(image, factors, _hue_rotation(config.hue, seed))
        # Back to bytes before the flip, which then moves a quarter as much.
        return tf.cast(image + 0.5, tf.uint8) if is_centred else image

    if config.colour or config.hue or not is_centred:
        scene = scene._replace(image=resampled())
    else:
        is_ready = tf.reduce_all(tf.shape(window)[:2] == size)
        scene = scene._replace(image=tf.cond(is_ready, lambda: window, resampled))
    if config.flip:
        scene = _flipped_if(draws[5] < config.flip, scene, 1, mirrored)
    if config.vertical_flip:
        draw = tf.random.stateless_uniform([], tf.stack([seed, 2]))
        scene = _flipped_if(draw < config.vertical_flip, scene, 0, mirrored)
    if margins is not None:
        padded = tf.pad(
            scene.image, [*tf.unstack(margins), [0, 0]], "CONSTANT", data.resize.padding
        )
        scene = scene.moved(padded, -tf.cast(margins[:, 0], tf.float32))
    return scene


def resize(image: tf.Tensor, size: tuple[int, int], data: DataConfig) -> tf.Tensor:
    """One image, [height, width, 3], resized as `augment` does when it changes nothing else."""
    if data.resize.method == "corner":
        return resized_from_corner(image[None], size)[0]
    return tf.cast(_resized(image, tf.constant(size)) + 0.5, tf.uint8)


def resized_from_corner(images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """TensorFlow 1's resize: [images, height, width, 3] -> float32 [images, *size, 3]"""
    return tf.compat.v1.image.resize_bilinear(images, size)


def largest_zoom(data: DataConfig) -> float:
    """The most that an image is enlarged. A resize from the corner needs every stored pixel."""
    config = data.augment
    if data.resize.method == "corner" or changes_shape(config):
        return math.inf
    return config.scale[1] / config.crop / (_LEAST_CROP if config.ssd_crop else 1)


def _ssd_crop(scene: TensorSample, seed: tf.Tensor) -> TensorSample:
    """The first random window that keeps enough of an object."""
    draws = tf.random.stateless_uniform([_CROP_TRIALS, 5], tf.stack([seed, 1]))
    source = tf.cast(tf.shape(scene.image)[1::-1], tf.float32)
    fractions = _LEAST_CROP + (1 - _LEAST_CROP) * draws[:, :2]
    sides = tf.maximum(tf.round(fractions * source), 1)
    corners = tf.round((source - sides) * draws[:, 2:4])
    windows = tf.concat([corners, corners + sides], 1)
    kept = intersection(windows[:, None], scene.boxes) / tf.maximum(area(scene.boxes), 1e-6)
    wanted = tf.gather(_COVERAGES, tf.cast(draws[0, 4] * len(_COVERAGES), tf.int32))
    fits = (tf.reduce_max(kept, 1) >= wanted) & (
        2 * tf.reduce_min(fractions, 1) >= tf.reduce_max(fractions, 1)
    )
    whole = tf.concat([0 * source, source], 0)
    window = tf.concat([tf.boolean_mask(windows, fits), [whole]], 0)[0]
    return scene.cropped(window[1::-1], window[:1:-1] - window[1::-1])


def _crop_and_zoom(
    scene: TensorSample, frame: tf.Tensor, draws: tf.Tensor, config: AugmentConfig
) -> tuple[TensorSample, tf.Tensor]:
    """The window that is kept, and the size to resample it to, which the boxes already have."""
    source = tf.cast(tf.shape(scene.image)[:2], tf.float32)
    kept = 1 - (1 - config.crop) * draws[:2]
    smallest, largest = config.scale
    zoom = (smallest + (largest - smallest) * draws[2]) / tf.reduce_max(kept)
    window = tf.maximum(tf.round(source * tf.minimum(kept, 1 / zoom)), 1)
    corner = tf.round((source - window) * draws[3:])
    size = tf.clip_by_value(tf.round(window / source * frame * zoom), 1, frame)
    return scene.cropped(corner, window, size / window), tf.cast(size, tf.int32)


def _resized(image: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    # Bilinear sampling skips pixels when it shrinks to less than half.
    return tf.cond(
        tf.reduce_any(tf.shape(image)[:2] > 2 * size),
        lambda: tf.image.resize(image, size, antialias=True),
        lambda: tf.image.resize(image, size),
    )


def _flipped_if(
    wanted: tf.Tensor, scene: TensorSample, axis: int, mirrored: Sequence[int] | None
) -> TensorSample:
    return tf.cond(wanted, lambda: scene.flipped(axis, mirrored), lambda: scene)


def _adjusted(image: tf.Tensor, seed: tf.Tensor, config: AugmentConfig) -> tf.Tensor:
    """Contrast, saturation and brightness, each by itself as in the Object Detection API."""
    if not config.brightness and config.contrast == config.saturation == (1, 1):
        return image
    ranges = config.contrast, config.saturation, (-config.brightness, config.brightness)
    least, most = tf.unstack(tf.constant(ranges, tf.float32), axis=1)
    draws = tf.random.stateless_uniform([3], tf.stack([seed, 6]))
    contrast, saturation, shift = tf.unstack(least + (most - least) * draws)
    # A sum of whole numbers does not depend on the thread count.
    sums = tf.cast(tf.reduce_sum(tf.cast(image, tf.int64), [0, 1]), tf.float32)
    means = sums / tf.cast(tf.size(image) // 3, tf.float32)
    pixels = tf.clip_by_value((tf.cast(image, tf.float32) - means) * contrast + means, 0, 255)
    if config.saturation != (1, 1):
        pixels = tf.image.adjust_saturation(pixels, saturation)
    return tf.cast(tf.clip_by_value(pixels + 255 * shift, 0, 255) + 0.5, tf.uint8)


def _hue_rotation(most: float, seed: tf.Tensor) -> tf.Tensor:
    """A matrix that turns colours about the axis of grey, by up to `most` of a full circle."""
    if not most:
        return tf.eye(3)
    angle = tf.random.stateless_uniform([], tf.stack([seed, 3]), -most, most) * 2 * math.pi
    cross = tf.constant([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return tf.cos(angle) * (tf.eye(3) - 1 / 3) + 1 / 3 + tf.sin(angle) * cross


def _jitter_colour(image: tf.Tensor, factors: tf.Tensor, hue: tf.Tensor) -> tf.Tensor:
    brightness, contrast, saturation = tf.unstack(factors)
    to_grey = tf.constant([[0.299], [0.587], [0.114]])
    mix = saturation * hue + (1 - saturation) * to_grey
    mixed = tf.tensordot(image, brightness * contrast * mix, 1)
    # The contrast turns about mid-grey: a mean's rounding would depend on the thread count.
    return tf.clip_by_value(mixed + brightness * (1 - contrast) * 128, 0, 255)
