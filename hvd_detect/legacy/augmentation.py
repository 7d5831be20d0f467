"""The `data_augmentation_options` of a pipeline config."""

import math
from collections.abc import Sequence

from hvd_detect.config.loading import Settings
from hvd_detect.legacy.fields import LEFT_OUT, Fields

_FLIPS = {"random_horizontal_flip": "flip", "random_vertical_flip": "vertical_flip"}
_ZOOMS = ("random_square_crop_by_scale", "random_scale_crop_and_pad_to_square")
# The change that stands for an option without a range of its own.
_USUAL_COLOUR = 0.2


def translate_augmentation(steps: Sequence[Fields]) -> Settings:
    ours: Settings = {"flip": 0.0}
    for step in steps:
        if (name := step.chosen) is None:
            continue
        options = getattr(step, name)
        if name in _FLIPS:
            ours[_FLIPS[name]] = options.probability
        elif name.startswith("ssd_random_crop"):
            ours["ssd_crop"] = True
            if name != "ssd_random_crop" or options.has("operations"):
                step.approximate(name, "SSD's usual crop")
        elif name in ("random_crop_image", "random_crop_pad_image"):
            ours["crop"] = round(math.sqrt(min(max(options.min_area, 0.01), 1)), 3)
            step.approximate(name, f"a crop that keeps at least {ours['crop']:.0%} of each side")
        elif name in _ZOOMS and min(options.scale_min, options.scale_max) > 0:
            # The first gives the window's size, and the second the image's.
            ends = (
                x if name == _ZOOMS[1] else 1 / x for x in (options.scale_min, options.scale_max)
            )
            ours["scale"] = low, high = tuple(sorted(round(end, 3) for end in ends))
            step.approximate(name, f"a zoom from {low:g} to {high:g}, which keeps the aspect")
        elif change := _colour_change(name, options):
            ours["colour"] = min(max(ours.get("colour", 0), round(change, 3)), 1)
            step.approximate(name, "one jitter of brightness, contrast and saturation together")
        elif name == "random_image_scale":
            step.ignore(name, "the resizer that follows undoes it")
        else:
            step.approximate(name, LEFT_OUT)
    return {f"data.augment.{key}": value for key, value in ours.items()}


def _colour_change(name: str, options: Fields) -> float:
    if name in ("random_adjust_contrast", "random_adjust_saturation"):
        return max(1 - options.min_delta, options.max_delta - 1)
    if name == "random_adjust_brightness":
        return options.max_delta
    return _USUAL_COLOUR * (name in ("random_distort_color", "random_pixel_value_scale"))
