"""The `data_augmentation_options` of a pipeline config."""

from collections.abc import Sequence

from hvd_detect.config.loading import Settings
from hvd_detect.od_api.field_verdicts import LEFT_OUT, Fields

_CHANCES = {"random_horizontal_flip": "flip", "random_vertical_flip": "vertical_flip"}
_CHANCES["random_rotation90"] = "quarter_turn"
_SQUARES = {"random_square_crop_by_scale": "square_crop"}
_SQUARES["random_scale_crop_and_pad_to_square"] = "square_zoom"
# The change that stands for an option without a range of its own.
_USUAL_COLOUR = 0.2


def translate_augmentation(steps: Sequence[Fields]) -> Settings:
    ours: Settings = {"flip": 0.0}
    for step in steps:
        if (name := step.chosen) is not None:
            ours |= _translate(step, name, getattr(step, name))
    return {f"data.augment.{key}": value for key, value in ours.items()}


def _translate(step: Fields, name: str, options: Fields) -> Settings:
    if name in _CHANCES:
        return {_CHANCES[name]: options.probability}
    if name.startswith("ssd_random_crop"):
        if name != "ssd_random_crop" or options.has("operations"):
            step.approximate(name, "SSD's usual crop")
        return {"ssd_crop": True}
    if name in ("random_crop_image", "random_crop_pad_image"):
        if name != "random_crop_image":
            step.approximate(name, "its crop, without its padding")
        return _window(options)
    if name in _SQUARES and min(options.scale_min, options.scale_max) > 0:
        options.ignore("output_size", "the resizer that follows decides")
        return {_SQUARES[name]: _rising(options.scale_min, options.scale_max)}
    if name == "random_absolute_pad_image":
        if len(options.pad_color) != 3 or any(options.pad_color):
            options.approximate("pad_color", "the padding has the resizer's colour")
        return {"pad": (options.max_height_padding, options.max_width_padding)}
    if name in ("random_adjust_contrast", "random_adjust_saturation"):
        return {name.rpartition("_")[2]: _rising(options.min_delta, options.max_delta)}
    if name in ("random_adjust_brightness", "random_adjust_hue"):
        return {name.rpartition("_")[2]: min(abs(options.max_delta), 0.5 if "hue" in name else 1)}
    if name in ("random_distort_color", "random_pixel_value_scale"):
        step.approximate(name, "one jitter of brightness, contrast and saturation together")
        return {"colour": _USUAL_COLOUR}
    if name == "random_image_scale":
        step.ignore(name, "the resizer that follows undoes it")
    else:
        step.approximate(name, LEFT_OUT)
    return {}


def _window(options: Fields) -> Settings:
    options.approximate("overlap_thresh", "an object of which under a quarter is left is ignored")
    areas = (min(max(each, 0.01), 1.0) for each in (options.min_area, options.max_area))
    aspects = (max(each, 0.01) for each in (options.min_aspect_ratio, options.max_aspect_ratio))
    return {
        "window.chance": 1 - options.random_coef,
        "window.area": _rising(*areas),
        "window.aspect": _rising(*aspects),
        "window.covered": options.min_object_covered,
    }


def _rising(*ends: float) -> tuple[float, ...]:
    return tuple(sorted(ends))
