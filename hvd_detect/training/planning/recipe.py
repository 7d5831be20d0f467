"""`train.recipe=from_data`: chooses the settings that nobody gave, from the training data alone.

No choice depends on the ranks, the devices or the clock. Later choices follow from earlier ones,
and from the user's own where those replace them. `batch_recipe.py` then fits them to the batch.
"""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.config.keys import flatten
from hvd_detect.config.loading import Settings, make_config
from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.data.loading.canvas import fitted_size
from hvd_detect.data.loading.stream import classes_of_images
from hvd_detect.data.outlines import box_bitmap
from hvd_detect.errors import InputError
from hvd_detect.models.registry import RECOMMENDED, spec_of

_TYPE = ("model.type",)
_STRETCH = ("data.stretch",)
_SIZE = ("data.size", "data.short_side")
_LEVELS = ("model.pyramid.min_level", "model.pyramid.max_level")
_ANCHORS = ("model.anchors.size",)
_LENGTH = ("train.epochs", "train.steps")
_WARM_UP = ("optimizer.warmup_steps",)
_ZOOM = ("data.augment.scale",)
_MOSAIC = ("data.augment.mosaic",)
_REPEATS = ("data.repeat_below",)
_LIMIT = ("model.detections.limit",)

# The side, in pixels, that all but the smallest quarter of the objects should reach.
_WANTED_SIDE = 24
_SIZES = 256, 640
# The length of a run at the usual size. Larger images get fewer epochs, for about the same work.
_USUAL_EPOCHS, _USUAL_SIZE = 18, 320
_LEAST_EPOCHS, _MOST_EPOCHS, _LEAST_IMAGES = 8, 300, 2400
_OUTLINES_SAMPLED = 50  # images


class Choice(NamedTuple):
    settings: Settings
    reason: str

    def __str__(self) -> str:
        """The settings as they would be typed."""
        given = {key: value for key, value in self.settings.items() if value is not None}
        texts = (f"{key}={json.dumps(x, separators=(',', ':'))}" for key, x in given.items())
        return " ".join(texts).replace('"', "")


class Sides(NamedTuple):
    """Percentiles of the root of an object's area, in the pixels that the model sees."""

    smallest: float  # 5
    small: float  # 25
    usual: float  # 50
    largest: float  # 95


def choose(given: Settings, train: Split, source: Config | None) -> list[Choice]:
    """`source` is the config of the run in `model.init_from`, whose weights must go on fitting."""
    choices: list[Choice] = []
    # Setting train.steps or data.short_side to none leaves the question open.
    answered = {key for key, value in given.items() if value is not None}

    def config() -> Config:
        return make_config(settings_of(choices) | given)

    def offer(choice: Choice) -> None:
        if not choice.settings.keys() & answered:
            choices.append(choice)

    def inherit(*keys: str) -> Choice | None:
        values = source and {key: flatten(source)[key] for key in keys}
        return Choice(values, "as in the run that is fine-tuned") if values else None

    # With a type given, a faulty mask may be of no concern, so none is read.
    if _TYPE[0] not in given:
        if source and source.model.type not in RECOMMENDED:
            raise InputError(
                f"model.init_from is a run of model.type={source.model.type}, and this recipe "
                f"trains {RECOMMENDED[0]}. To fine-tune that run, give its config.yaml as --config."
            )
        offer(_choose_type(train))
    if "data.short_side" not in answered:
        offer(inherit(*_STRETCH) or _choose_stretch(train, config()))
    offer(inherit(*_SIZE) or _choose_size(train, config()))
    sides, has_anchors = (
        measure(train, config()),
        spec_of(config().model).has_anchors(config().model),
    )
    levels = inherit(*_LEVELS) or _choose_levels(sides, has_anchors)
    for key in _LEVELS:
        offer(Choice({key: levels.settings[key]}, levels.reason))
    if has_anchors:
        offer(inherit(*_ANCHORS) or _choose_anchors(sides, config()))
    offer(_choose_length(train, config()))
    offer(choose_warm_up(train, config()))
    offer(_choose_zoom(sides))
    offer(choose_mosaic(_images_seen(train, config()) / len(train.examples)))
    offer(choose_repeats(train))
    offer(choose_limit(train))
    return choices


def settings_of(choices: Sequence[Choice]) -> Settings:
    return {key: value for choice in choices for key, value in choice.settings.items()}


def followed_by(choices: Sequence[Choice], later: Sequence[Choice]) -> list[Choice]:
    """Both lists, without the settings of the first that a later choice replaces."""
    replaced = settings_of(later)
    kept = [
        Choice({key: value for key, value in settings.items() if key not in replaced}, reason)
        for settings, reason in choices
    ]
    return [*(choice for choice in kept if choice.settings), *later]


def describe(choices: Sequence[Choice], origin: str) -> str:
    by_reason: dict[str, list[str]] = {}
    for choice in choices:
        by_reason.setdefault(choice.reason, []).append(str(choice))
    lines = [f"  {' '.join(settings)}: {reason}" for reason, settings in by_reason.items()]
    return "\n".join([f"Chosen {origin}. To change one, add it to the command.", *lines, ""])


def _choose_type(train: Split) -> Choice:
    fills = []
    for index in range(0, len(train.examples), 1 + len(train.examples) // _OUTLINES_SAMPLED):
        example = train.examples[index].whole
        pairs = list(zip(example.outlines(), example.boxes, strict=True))[:20]
        fills += [box_bitmap(x, box).mean() / 255 if x else 1.0 for x, box in pairs]
    # Some tools write each box as a polygon too.
    has_masks = len(fills) > 0 and bool(np.mean(np.less(fills, 0.97)) > 0.1)
    reason = "the objects have masks" if has_masks else "the objects have boxes, and no masks"
    return Choice({"model.type": RECOMMENDED[has_masks]}, reason)


def _choose_stretch(train: Split, config: Config) -> Choice:
    aspects = np.log(train.examples.sizes[:, 1] / train.examples.sizes[:, 0])
    if config.data.resize.square:
        return Choice({_STRETCH[0]: False}, "data.resize.square pads instead")
    if np.mean(abs(aspects - np.median(aspects)) < 0.1) >= 0.9:
        return Choice({_STRETCH[0]: False}, "the images have one shape, which they keep")
    return Choice({_STRETCH[0]: True}, "the images have many shapes, and a square spares padding")


def _choose_size(train: Split, config: Config) -> Choice:
    small = measure(train, make_config({"data.size": 1000}, config)).small / 1000
    # Enlarging adds no detail, but it does give a small object more cells.
    usual_side = np.median(train.examples.sizes.max(axis=1))
    largest = np.clip(1.25 * usual_side, *_SIZES)
    size = round(np.clip(_WANTED_SIDE / small, _SIZES[0], largest) / 32) * 32
    reason = f"three objects in four then measure {small * size:.0f} px or more"
    return Choice(dict(zip(_SIZE, (size, None), strict=True)), reason)


def _choose_levels(sides: Sides, has_anchors: bool) -> Choice:
    small, large = sides.smallest, sides.largest
    finest = 2 if sides.usual < 12 else 3 if small < 48 else 4
    # In strides, the largest object that a level's cells or anchors can match.
    reach = 4 if has_anchors else 12
    coarsest = int(np.clip(math.ceil(math.log2(large / reach)), 5, 7))
    reason = f"nine in ten objects measure {small:.0f} to {large:.0f} px"
    return Choice(dict(zip(_LEVELS, (finest, coarsest), strict=True)), reason)


def _choose_anchors(sides: Sides, config: Config) -> Choice:
    small, stride = sides.smallest, 2**config.model.pyramid.min_level
    size = round(2 * np.clip(small / stride, 1.5, 4)) / 2
    return Choice({_ANCHORS[0]: size}, f"the smallest anchors then have {size * stride:.0f} px")


def _choose_length(train: Split, config: Config) -> Choice:
    images, size = len(train.examples), config.data.size
    # Part of a step's cost does not grow with the pixels.
    affordable = _USUAL_EPOCHS * (_USUAL_SIZE / size) ** 1.5
    epochs = max(min(affordable, _MOST_EPOCHS), least_epochs(train))
    reason = f"a short run for {images} images of {size} px; a longer one may score higher"
    return Choice({"train.epochs": round(epochs), "train.steps": None}, reason)


def least_epochs(train: Split) -> float:
    return min(max(_LEAST_EPOCHS, _LEAST_IMAGES / len(train.examples)), _MOST_EPOCHS)


def choose_warm_up(train: Split, config: Config) -> Choice:
    # At the reference batch, so that the ranks have no say.
    steps = _images_seen(train, config) / config.optimizer.reference_batch
    warm_up = int(np.clip(round(steps / 20), 20, 500))
    return Choice(
        {_WARM_UP[0]: warm_up},
        f"about a twentieth of the run at a batch of {config.optimizer.reference_batch}",
    )


def _choose_zoom(sides: Sides) -> Choice:
    if sides.usual < 2 * _WANTED_SIDE:
        return Choice({_ZOOM[0]: (0.9, 1.25)}, "small objects bear little shrinking")
    return Choice({_ZOOM[0]: (0.75, 1.15)}, "large objects bear little cropping")


def choose_mosaic(epochs: float) -> Choice:
    if epochs < 50:
        return Choice({_MOSAIC[0]: 0.0}, "under 50 epochs, the plain images are variety enough")
    return Choice({_MOSAIC[0]: 0.5}, "so many epochs would otherwise learn the images by heart")


def choose_repeats(train: Split) -> Choice:
    images = np.bincount(classes_of_images(train.examples)[1])
    rarest, commonest = images[images > 0].min(), images.max()
    if 2 * rarest >= commonest:
        return Choice({_REPEATS[0]: 0.0}, "no class is rare")
    threshold = float(f"{commonest / 2 / len(train.examples):.2g}")
    reason = f"the rarest class is in {rarest} of the images, and the commonest in {commonest}"
    return Choice({_REPEATS[0]: threshold}, reason)


def choose_limit(train: Split) -> Choice:
    most = int(train.examples.object_counts.max())
    limit = max(100, math.ceil(1.5 * most / 50) * 50)
    return Choice({_LIMIT[0]: limit}, f"an image has up to {most} objects")


def _images_seen(train: Split, config: Config) -> float:
    if config.train.epochs is None:
        return (config.train.steps or 0) * config.optimizer.reference_batch
    return config.train.epochs * len(train.examples)


def measure(train: Split, config: Config) -> Sides:
    """The objects' sizes. Each class weighs alike, as it does in the score."""
    sizes, objects = train.examples.sizes, train.examples.objects
    objects = objects.where(~objects.ignored)
    zooms = (np.array([fitted_size(x, config.data) for x in sizes.tolist()]) / sizes).prod(axis=1)
    areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1) * zooms[objects.image]
    weights = 1 / np.bincount(objects.labels)[objects.labels]
    found = np.percentile(np.sqrt(areas), [5, 25, 50, 95], weights=weights, method="inverted_cdf")
    return Sides(*found.tolist())
