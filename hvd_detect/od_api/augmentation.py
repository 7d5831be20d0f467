"""Translates the `data_augmentation_options` of a pipeline config."""

from collections.abc import Sequence

from hvd_detect.config.loading import Settings
from hvd_detect.od_api.field_verdicts import LEFT_OUT, Section

# Each of these tables gives our key, below data.augment, for an option of theirs.
_WITH_PROBABILITY = {
    "random_horizontal_flip": "flip",
    "random_vertical_flip": "vertical_flip",
    "random_rotation90": "quarter_turn",
}
_WITH_SCALE_RANGE = {
    "random_square_crop_by_scale": "square_crop",
    "random_scale_crop_and_pad_to_square": "square_zoom",
}
_WITH_DELTA_RANGE = {
    "random_adjust_contrast": "contrast",
    "random_adjust_saturation": "saturation",
}
# The strength of our colour jitter, where it stands in for one of their options.
_COLOUR_JITTER = 0.2


def translate_augmentation(steps: Sequence[Section]) -> Settings:
    ours: Settings = {"flip": 0.0}
    for step in steps:
        if step.chosen is not None:
            ours |= _translate_step(step, step.chosen)
    return {f"data.augment.{key}": value for key, value in ours.items()}


def _translate_step(step: Section, name: str) -> Settings:
    """Returns the keys, below data.augment, for a step that has chosen the option `name`."""
    options = getattr(step, name)
    if name in _WITH_PROBABILITY:
        return {_WITH_PROBABILITY[name]: options.probability}
    if name.startswith("ssd_random_crop"):
        if name != "ssd_random_crop" or options.has("operations"):
            step.approximate(name, "SSD's usual crop")
        return {"ssd_crop": True}
    if name == "random_crop_image":
        return _random_crop(options)
    if name == "random_crop_pad_image":
        step.approximate(name, "its crop, without its padding")
        return _random_crop(options)
    if name in _WITH_SCALE_RANGE and min(options.scale_min, options.scale_max) > 0:
        options.ignore("output_size", "the resizer that follows decides")
        return {_WITH_SCALE_RANGE[name]: _range_of(options.scale_min, options.scale_max)}
    if name == "random_absolute_pad_image":
        if options.pad_color != (0, 0, 0):
            options.approximate("pad_color", "the padding has the resizer's colour")
        return {"pad": (options.max_height_padding, options.max_width_padding)}
    if name in _WITH_DELTA_RANGE:
        return {_WITH_DELTA_RANGE[name]: _range_of(options.min_delta, options.max_delta)}
    if name == "random_adjust_brightness":
        return {"brightness": min(abs(options.max_delta), 1)}
    if name == "random_adjust_hue":
        return {"hue": min(abs(options.max_delta), 0.5)}
    if name in ("random_distort_color", "random_pixel_value_scale"):
        step.approximate(name, "one jitter of brightness, contrast and saturation together")
        return {"colour": _COLOUR_JITTER}
    if name == "random_image_scale":
        step.ignore(name, "the resizer that follows undoes it")
        return {}
    step.approximate(name, LEFT_OUT)
    return {}


def _random_crop(options: Section) -> Settings:
    options.approximate("overlap_thresh", "an object of which under a quarter is left is ignored")
    areas = [min(max(area, 0.01), 1.0) for area in (options.min_area, options.max_area)]
    aspects = [max(ratio, 0.01) for ratio in (options.min_aspect_ratio, options.max_aspect_ratio)]
    return {
        "window.chance": 1 - options.random_coef,
        "window.area": _range_of(*areas),
        "window.aspect": _range_of(*aspects),
        "window.covered": options.min_object_covered,
    }


def _range_of(*ends: float) -> tuple[float, ...]:
    """Returns (low, high), in whichever order the config gave them."""
    return tuple(sorted(ends))
