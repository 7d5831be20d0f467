"""The augmentations that change an image's shape before it is resized: turns, crops and padding.

Corners and sizes are [2], with y or the height first.
"""

from typing import NamedTuple

import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig, DataConfig, WindowConfig
from hvd_detect.data.transforms.tensor_sample import Purpose, TensorSample, uniform

_WINDOW_TRIALS = 100
# A square crop's centre keeps this many pixels from the edges. In a small image, the border is
# halved until it fits.
_BORDER = 128.0
# A square crop has one of so many evenly spaced sizes.
_SQUARE_SIDES = 8


class Framed(NamedTuple):
    """A cropped sample, and how it is to be resized and padded."""

    sample: TensorSample  # the part of the image that stays
    frame: tf.Tensor  # int32 [2]: the size that it is resized to
    margins: tf.Tensor  # int32 [2, 2]: the padding before and after it, on each axis


class _View(NamedTuple):
    """The region that the model will see, in the image's pixels. It may reach beyond the image."""

    corner: tf.Tensor  # float32 [2]
    size: tf.Tensor  # float32 [2]


def changes_shape(config: AugmentConfig) -> bool:
    """Whether any augmentation of this file is turned on."""
    squares = config.square_crop or config.square_zoom
    return bool(config.quarter_turn or config.window.chance or any(config.pad) or squares)


def reframe(sample: TensorSample, canvas: tf.Tensor, seed: tf.Tensor, data: DataConfig) -> Framed:
    """Applies `quarter_turn`, `window`, `pad`, `square_crop` and `square_zoom`, in that order.

    The padding is only worked out here. The caller adds it after the resize, when it is smallest.
    canvas: int32 [2], within which the padded result must fit.
    """
    config = data.augment
    draws = uniform([6, 2], seed, Purpose.FRAMING)
    chance_draws, pad_draws, place_draws, side_draws, centre_draws, zoom_draws = tf.unstack(draws)
    turn_draw, window_draw = tf.unstack(chance_draws)
    crop_side_draw, zoom_side_draw = tf.unstack(side_draws)

    if config.quarter_turn:
        sample = tf.cond(turn_draw < config.quarter_turn, sample.rotate_90, lambda: sample)
    if config.window.chance:
        sample = _window_crop(sample, window_draw < config.window.chance, seed, config.window)
    padding = tf.floor(pad_draws * config.pad)
    view = _View(corner=-tf.floor(place_draws * padding), size=sample.size + padding)
    if config.square_crop:
        view = _square_crop(view, config.square_crop, crop_side_draw, centre_draws)
    if config.square_zoom:
        view = _square_zoom(view, config.square_zoom, zoom_side_draw, zoom_draws)
    return _crop_to_view(sample, view, canvas, data)


def _square_crop(
    view: _View, scales: tuple[float, float], side_draw: tf.Tensor, centre_draws: tf.Tensor
) -> _View:
    """CenterNet's crop: a square about a random centre, of `scales` times the longer side."""
    least, most = scales
    step = tf.floor(side_draw * _SQUARE_SIDES)
    side = tf.reduce_max(view.size) * (least + (most - least) * step / (_SQUARE_SIDES - 1))
    halvings = tf.floor(tf.math.log(2 * _BORDER / view.size) / tf.math.log(2.0)) + 1
    border = _BORDER / 2 ** tf.nn.relu(halvings)
    centre = border + centre_draws * (view.size - 2 * border)
    corner = view.corner + tf.round(centre - side / 2)
    return _View(corner, size=tf.fill([2], tf.math.ceil(side)))


def _square_zoom(
    view: _View, zooms: tuple[float, float], side_draw: tf.Tensor, corner_draws: tf.Tensor
) -> _View:
    """Large-scale jitter: a square that shows the view zoomed by a factor within `zooms`."""
    least, most = zooms
    side = tf.math.ceil(tf.reduce_max(view.size) / (least + (most - least) * side_draw))
    corner = view.corner + tf.floor(corner_draws * tf.nn.relu(view.size - side))
    return _View(corner, size=tf.fill([2], side))


def _crop_to_view(sample: TensorSample, view: _View, canvas: tf.Tensor, data: DataConfig) -> Framed:
    """Keeps the part of the image that lies in the view. The rest of the view becomes margins."""
    begin = tf.clip_by_value(view.corner, 0, sample.size - 1)
    kept_size = tf.clip_by_value(view.corner + view.size, begin + 1, sample.size) - begin
    # From here on, lengths are in pixels of the resized view.
    resized = _fitted_size(view.size, tf.cast(canvas, tf.float32), data)
    frame = tf.clip_by_value(tf.round(kept_size * resized / view.size), 1, resized)
    before = tf.round((begin - view.corner) * resized / view.size)
    before = tf.clip_by_value(before, 0, resized - frame)
    after = resized - frame - before
    margins = tf.stack([before, after], 1)
    cropped = sample.crop(begin, kept_size)
    return Framed(cropped, tf.cast(frame, tf.int32), tf.cast(margins, tf.int32))


def _fitted_size(size: tf.Tensor, canvas: tf.Tensor, data: DataConfig) -> tf.Tensor:
    """Like `canvas.fitted_size`, for float32 tensors, and never larger than the step's canvas."""
    short_side = data.short_side or data.size
    if data.stretch:
        return tf.constant([short_side, data.size], tf.float32)
    largest_scales = (
        data.size / tf.reduce_max(size),
        short_side / tf.reduce_min(size),
        tf.reduce_min(canvas / size),
    )
    return tf.clip_by_value(tf.round(size * tf.reduce_min(largest_scales)), 1, canvas)


def _window_crop(
    sample: TensorSample, is_wanted: tf.Tensor, seed: tf.Tensor, config: WindowConfig
) -> TensorSample:
    """Crops to the first random window that fits the image and holds enough of some object.

    The image stays whole if there is no such window, or if the scalar `is_wanted` is false.
    """
    draws = uniform([_WINDOW_TRIALS, 4], seed, Purpose.WINDOW_CROP)
    area_draws = draws[:, 0]
    aspect_draws = draws[:, 1]
    corner_draws = draws[:, 2:]

    image_size = sample.size
    area_fractions = _within_range(area_draws, config.area)
    aspects = _within_range(aspect_draws, config.aspect)
    heights = tf.sqrt(area_fractions * image_size[0] * image_size[1] / aspects)
    sizes = tf.maximum(tf.round(tf.stack([heights, heights * aspects], 1)), 1)
    corners = tf.round((image_size - sizes) * corner_draws)
    windows_as_boxes = tf.concat([corners[:, ::-1], (corners + sizes)[:, ::-1]], 1)

    visible = sample.visible_fractions(windows_as_boxes)
    fits_image = tf.reduce_all(sizes <= image_size, 1)
    holds_an_object = tf.reduce_max(visible, 1) >= config.covered - 1e-4
    is_allowed = fits_image & holds_an_object & is_wanted
    allowed = tf.boolean_mask(tf.stack([corners, sizes], 1), is_allowed)
    whole_image = [0 * image_size, image_size]
    corner, size = tf.unstack(tf.concat([allowed, [whole_image]], 0)[0], 2)
    return sample.crop(corner, size)


def _within_range(draws: tf.Tensor, bounds: tuple[float, float]) -> tf.Tensor:
    least, most = bounds
    return least + (most - least) * draws
