"""Crop, zoom, flip and colour jitter of one image, as a pure function of its seed."""

import math
from collections.abc import Sequence

import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig, DataConfig
from hvd_detect.data.transforms.framing import changes_shape, reframe
from hvd_detect.data.transforms.tensor_sample import Purpose, TensorSample, uniform

# SSD's crop tries so many windows, each of which has at least this fraction of each side.
_CROP_TRIALS = 50
_LEAST_CROP = 0.3
# The crop draws one of these: the fraction of some object that its window must hold. No window
# reaches the last one, so the image then stays whole.
_COVERAGES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 2.0)


def augment(
    sample: TensorSample,
    frame: tf.Tensor,
    seed: tf.Tensor,
    data: DataConfig,
    canvas: tf.Tensor | None = None,
    mirrored: Sequence[int] | None = None,
) -> TensorSample:
    """Augments and resizes one image with its objects.

    frame: int32 [2], the height and width that the image has without augmentation. The result
        fits within it, unless an augmentation changes the image's shape.
    seed: an int64 scalar.
    canvas: int32 [2], the size that such a reshaped image may fill instead.
    mirrored: what each keypoint becomes in a flip.
    """
    config = data.augment
    draws = uniform([9], seed, Purpose.CROP_FLIP_AND_COLOUR)
    crop_draws = draws[:5]
    flip_draw = draws[5]
    colour_draws = draws[6:]

    if config.ssd_crop:
        sample = _ssd_crop(sample, seed)
    margins = None
    if changes_shape(config):
        sample, frame, margins = reframe(sample, frame if canvas is None else canvas, seed, data)
    sample, size = _crop_and_zoom(sample, tf.cast(frame, tf.float32), crop_draws, config)
    image = _adjust_colours(sample.image, seed, config)
    sample = sample._replace(image=_resize_and_jitter(image, size, colour_draws, seed, data))
    if config.flip:
        sample = _flip_if(flip_draw < config.flip, sample, axis=1, mirrored=mirrored)
    if config.vertical_flip:
        draw = uniform([], seed, Purpose.VERTICAL_FLIP)
        sample = _flip_if(draw < config.vertical_flip, sample, axis=0, mirrored=mirrored)
    if margins is not None:
        padding = [*tf.unstack(margins), [0, 0]]
        padded = tf.pad(sample.image, padding, constant_values=data.resize.padding)
        sample = sample.with_image(padded, corner=-tf.cast(margins[:, 0], tf.float32))
    return sample


def resize(image: tf.Tensor, size: tuple[int, int], data: DataConfig) -> tf.Tensor:
    """Resizes one image, [height, width, 3], as `augment` does when it changes nothing else."""
    if data.resize.method == "corner":
        return resized_from_corner(image[None], size)[0]
    return _round_to_bytes(_resize_centred(image, tf.constant(size)))


def resized_from_corner(images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resizes as TensorFlow 1 did: [images, height, width, 3] -> float32 [images, *size, 3]"""
    return tf.compat.v1.image.resize_bilinear(images, size)


def largest_zoom(data: DataConfig) -> float:
    """The most that augmentation enlarges an image, or infinity if it needs every stored pixel."""
    config = data.augment
    if data.resize.method == "corner" or changes_shape(config):
        return math.inf
    _, largest_scale = config.scale
    zoom = largest_scale / config.crop
    return zoom / _LEAST_CROP if config.ssd_crop else zoom


def _ssd_crop(sample: TensorSample, seed: tf.Tensor) -> TensorSample:
    """Crops to the first random window that holds enough of some object, if there is one."""
    draws = uniform([_CROP_TRIALS, 5], seed, Purpose.SSD_CROP)
    side_draws = draws[:, :2]
    corner_draws = draws[:, 2:4]
    coverage_draw = draws[0, 4]

    # The windows are boxes, so x comes first here.
    image_sides = tf.cast(tf.shape(sample.image)[1::-1], tf.float32)
    fractions = _LEAST_CROP + (1 - _LEAST_CROP) * side_draws
    sides = tf.maximum(tf.round(fractions * image_sides), 1)
    corners = tf.round((image_sides - sides) * corner_draws)
    windows = tf.concat([corners, corners + sides], 1)

    visible = sample.visible_fractions(windows)
    coverage = tf.gather(_COVERAGES, tf.cast(coverage_draw * len(_COVERAGES), tf.int32))
    holds_an_object = tf.reduce_max(visible, 1) >= coverage
    is_not_slim = 2 * tf.reduce_min(fractions, 1) >= tf.reduce_max(fractions, 1)
    is_allowed = holds_an_object & is_not_slim
    whole_image = tf.concat([0 * image_sides, image_sides], 0)
    window = tf.concat([tf.boolean_mask(windows, is_allowed), [whole_image]], 0)[0]
    top_left = window[1::-1]  # y0, x0
    bottom_right = window[:1:-1]  # y1, x1
    return sample.crop(top_left, bottom_right - top_left)


def _crop_and_zoom(
    sample: TensorSample, frame: tf.Tensor, draws: tf.Tensor, config: AugmentConfig
) -> tuple[TensorSample, tf.Tensor]:
    """Applies the `crop` and `scale` settings, all but the resizing of the pixels.

    frame: float32 [2]; draws: [5]. Returns the cropped sample and the size, int32 [2], to which
    its image must be resized. Its boxes and keypoints are already at that size.
    """
    side_draws = draws[:2]
    zoom_draw = draws[2]
    corner_draws = draws[3:]

    image_size = sample.size
    kept_fractions = 1 - (1 - config.crop) * side_draws
    smallest, largest = config.scale
    zoom = (smallest + (largest - smallest) * zoom_draw) / tf.reduce_max(kept_fractions)
    # What the zoom would push out of the frame is cut off too.
    window_size = tf.maximum(tf.round(image_size * tf.minimum(kept_fractions, 1 / zoom)), 1)
    corner = tf.round((image_size - window_size) * corner_draws)
    size = tf.clip_by_value(tf.round(window_size / image_size * frame * zoom), 1, frame)
    return sample.crop(corner, window_size, scale=size / window_size), tf.cast(size, tf.int32)


def _resize_and_jitter(
    image: tf.Tensor, size: tf.Tensor, colour_draws: tf.Tensor, seed: tf.Tensor, data: DataConfig
) -> tf.Tensor:
    """Resizes an image, and applies the `colour` and `hue` settings while its pixels are floats.

    image: uint8 [height, width, 3]; size: int32 [2]; colour_draws: [3].
    Returns [*size, 3], which is uint8 after a centred resize and float32 after one from the corner.
    """
    config = data.augment
    is_centred = data.resize.method == "centred"
    jitters = config.colour or config.hue

    def resample() -> tf.Tensor:
        if is_centred:
            pixels = _resize_centred(image, size)
        else:
            pixels = resized_from_corner(image[None], size)[0]
        if jitters:
            factors = 1 + config.colour * (2 * colour_draws - 1)
            pixels = _jitter_colour(pixels, factors, _hue_rotation(config.hue, seed))
        # Rounding to bytes now leaves the flip a quarter as much to move.
        return _round_to_bytes(pixels) if is_centred else pixels

    if jitters or not is_centred:
        return resample()
    has_size_already = tf.reduce_all(tf.shape(image)[:2] == size)
    return tf.cond(has_size_already, lambda: image, resample)


def _round_to_bytes(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(pixels + 0.5, tf.uint8)


def _resize_centred(image: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resizes with half-pixel centres: [height, width, 3] -> float32 [*size, 3]"""
    # Bilinear sampling skips pixels when it shrinks to less than half.
    return tf.cond(
        tf.reduce_any(tf.shape(image)[:2] > 2 * size),
        lambda: tf.image.resize(image, size, antialias=True),
        lambda: tf.image.resize(image, size),
    )


def _flip_if(
    is_wanted: tf.Tensor, sample: TensorSample, axis: int, mirrored: Sequence[int] | None
) -> TensorSample:
    return tf.cond(is_wanted, lambda: sample.flip(axis, mirrored), lambda: sample)


def _adjust_colours(image: tf.Tensor, seed: tf.Tensor, config: AugmentConfig) -> tf.Tensor:
    """Changes contrast, saturation and brightness one by one, as the Object Detection API does.

    The image and the result are uint8 [height, width, 3].
    """
    if not config.brightness and config.contrast == config.saturation == (1, 1):
        return image
    ranges = config.contrast, config.saturation, (-config.brightness, config.brightness)
    least, most = tf.unstack(tf.constant(ranges, tf.float32), axis=1)
    draws = uniform([3], seed, Purpose.ADJUSTMENTS)
    contrast, saturation, brightness = tf.unstack(least + (most - least) * draws)
    # A sum of whole numbers does not depend on the thread count.
    sums = tf.cast(tf.reduce_sum(tf.cast(image, tf.int64), [0, 1]), tf.float32)
    means = sums / tf.cast(tf.size(image) // 3, tf.float32)
    pixels = tf.clip_by_value((tf.cast(image, tf.float32) - means) * contrast + means, 0, 255)
    if config.saturation != (1, 1):
        pixels = tf.image.adjust_saturation(pixels, saturation)
    return _round_to_bytes(tf.clip_by_value(pixels + 255 * brightness, 0, 255))


def _hue_rotation(most: float, seed: tf.Tensor) -> tf.Tensor:
    """A matrix, [3, 3], that rotates colours about the grey axis by up to `most` of a circle."""
    if not most:
        return tf.eye(3)
    angle = uniform([], seed, Purpose.HUE, -most, most) * 2 * math.pi
    # This is Rodrigues' formula, for the axis (1, 1, 1).
    cross = tf.constant([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return tf.cos(angle) * (tf.eye(3) - 1 / 3) + 1 / 3 + tf.sin(angle) * cross


def _jitter_colour(image: tf.Tensor, factors: tf.Tensor, hue: tf.Tensor) -> tf.Tensor:
    """Changes brightness, contrast, saturation and hue in one product.

    image: float32 [height, width, 3]; factors: [3], for the first three; hue: [3, 3].
    """
    brightness, contrast, saturation = tf.unstack(factors)
    to_grey = tf.constant([[0.299], [0.587], [0.114]])
    mix = saturation * hue + (1 - saturation) * to_grey
    mixed = tf.tensordot(image, brightness * contrast * mix, 1)
    # The contrast pivots on mid-grey, because a mean's rounding would depend on the thread count.
    return tf.clip_by_value(mixed + brightness * (1 - contrast) * 128, 0, 255)
