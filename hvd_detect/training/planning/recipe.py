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

_LEVELS = ("model.pyramid.min_level", "model.pyramid.max_level")

# By `train.recipe_size`, the side in pixels that all but the smallest quarter of the objects should
# reach. The large model's is two of its patches.
_WANTED_SIDE = {"nano": 24, "small": 24, "large": 32}
_LEAST_SIZE = {"nano": 256, "small": 256, "large": 384}
_LARGEST_SIZE = 640
# The length of a run at the usual size. Larger images get fewer epochs, for about the same work.
_USUAL_EPOCHS = 18
_USUAL_SIZE = 320
_LEAST_EPOCHS = 8
_MOST_EPOCHS = 300
_LEAST_IMAGES = 2400  # that a run sees, over all of its epochs
# A smaller network learns more slowly, and its steps are cheaper.
_NANO_FACTOR = 2.5  # on the epochs
# The large model's work on a small set is fixed: it sees so many images of that area.
_LARGE_IMAGES = 4400
_LARGE_AREA = 480**2
_MASK_HEAD_COST = 0.2  # in such images
# A larger set needs a GPU anyway. It gets an epoch for each so many images, within these limits.
_LARGE_IMAGES_PER_EPOCH = 200
_LARGE_EPOCHS = (5, 24)
_OUTLINES_SAMPLED = 50  # images


class Choice(NamedTuple):
    """Settings that a recipe has chosen, and why."""

    settings: Settings
    reason: str

    def __str__(self) -> str:
        """Spells the settings as they would be typed."""
        given = {key: value for key, value in self.settings.items() if value is not None}
        texts = (f"{key}={json.dumps(x, separators=(',', ':'))}" for key, x in given.items())
        return " ".join(texts).replace('"', "")


_SECOND_PASS = Choice(
    {"model.gfl.zooms": (1.0, 1.2)},
    "a second pass finds small objects better, but prediction takes over twice as long",
)


class Sides(NamedTuple):
    """Percentiles of the root of an object's area, in the pixels that the model sees."""

    smallest: float  # 5
    small: float  # 25
    usual: float  # 50
    largest: float  # 95


def choose(given: Settings, train: Split, source: Config | None) -> list[Choice]:
    """Chooses what `given` leaves open.

    `source` is the config of the run in `model.init_from`, whose weights must go on fitting.
    """
    choices: list[Choice] = []
    # Setting train.steps or data.short_side to none leaves the question open.
    answered = {key for key, value in given.items() if value is not None}

    def config() -> Config:
        return make_config(settings_of(choices) | given)

    def offer(choice: Choice) -> None:
        if not choice.settings.keys() & answered:
            choices.append(choice)

    def inherit(*keys: str) -> Choice | None:
        if source is None:
            return None
        values = flatten(source)
        return Choice({key: values[key] for key in keys}, "as in the run that is fine-tuned")

    # With a type given, a faulty mask may be of no concern, so none is read.
    if "model.type" not in given:
        if source and source.model.type not in RECOMMENDED:
            raise InputError(
                f"model.init_from is a run of model.type={source.model.type}, and this recipe "
                f"trains {RECOMMENDED[0]}. To fine-tune that run, leave out --config."
            )
        offer(_choose_type(train))
    if "data.short_side" not in answered:
        offer(inherit("data.stretch") or _choose_stretch(train, config()))
    offer(inherit("data.size", "data.short_side") or _choose_size(train, config()))
    sides = measure(train, config())
    has_anchors = spec_of(config().model).has_anchors(config().model)
    levels = inherit(*_LEVELS) or _choose_levels(sides, has_anchors)
    for key in _LEVELS:
        offer(Choice({key: levels.settings[key]}, levels.reason))
    if has_anchors:
        offer(inherit("model.anchors.size") or _choose_anchors(sides, config()))
    offer(_choose_length(train, config()))
    offer(choose_warm_up(train, config()))
    offer(_choose_zoom(sides, config()))
    offer(choose_mosaic(_images_seen(train, config()) / len(train.examples)))
    offer(choose_repeats(train))
    offer(choose_limit(train))
    for_boxes, _ = RECOMMENDED
    # A model with masks gets no second pass, which lowered the mask AP of large objects.
    if config().train.recipe_size == "large" and config().model.type == for_boxes:
        offer(_SECOND_PASS)
    return choices


def settings_of(choices: Sequence[Choice]) -> Settings:
    return {key: value for choice in choices for key, value in choice.settings.items()}


def followed_by(choices: Sequence[Choice], later: Sequence[Choice]) -> list[Choice]:
    """Joins both lists, without the settings of the first that a later choice replaces."""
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
    fills = []  # the fraction of its box that each object's mask covers
    stride = 1 + len(train.examples) // _OUTLINES_SAMPLED
    for index in range(0, len(train.examples), stride):
        example = train.examples[index].whole
        pairs = list(zip(example.outlines(), example.boxes, strict=True))[:20]
        for outline, box in pairs:
            fills.append(box_bitmap(outline, box).mean() / 255 if outline else 1.0)
    # Some tools write each box as a polygon too, so a mask that fills its box does not count.
    is_true_mask = np.less(fills, 0.97)
    has_masks = len(fills) > 0 and bool(np.mean(is_true_mask) > 0.1)
    for_boxes, for_masks = RECOMMENDED
    if has_masks:
        return Choice({"model.type": for_masks}, "the objects have masks")
    return Choice({"model.type": for_boxes}, "the objects have boxes, and no masks")


def _choose_stretch(train: Split, config: Config) -> Choice:
    heights, widths = train.examples.sizes.T
    aspects = np.log(widths / heights)
    if config.data.resize.square:
        return Choice({"data.stretch": False}, "data.resize.square pads instead")
    if np.mean(abs(aspects - np.median(aspects)) < 0.1) >= 0.9:
        return Choice({"data.stretch": False}, "the images have one shape, which they keep")
    return Choice(
        {"data.stretch": True}, "the images have many shapes, and a square spares padding"
    )


def _choose_size(train: Split, config: Config) -> Choice:
    # A small object's side as a fraction of data.size, measured at an arbitrary size.
    small = measure(train, make_config({"data.size": 1000}, config)).small / 1000
    # Enlarging adds no detail, but it does give a small object more cells.
    usual_side = np.median(train.examples.sizes.max(axis=1))
    least = _LEAST_SIZE[config.train.recipe_size]
    largest = np.clip(1.25 * usual_side, least, _LARGEST_SIZE)
    wanted = _WANTED_SIDE[config.train.recipe_size] / small
    size = round(np.clip(wanted, least, largest) / 32) * 32
    reason = f"three objects in four then measure {small * size:.0f} px or more"
    return Choice({"data.size": size, "data.short_side": None}, reason)


def _choose_levels(sides: Sides, has_anchors: bool) -> Choice:
    small, large = sides.smallest, sides.largest
    if sides.usual < 12:
        finest = 2
    elif small < 48:
        finest = 3
    else:
        finest = 4
    # In strides, the largest object that a level's cells or anchors can match.
    reach = 4 if has_anchors else 12
    coarsest = int(np.clip(math.ceil(math.log2(large / reach)), 5, 7))
    reason = f"nine in ten objects measure {small:.0f} to {large:.0f} px"
    return Choice(dict(zip(_LEVELS, (finest, coarsest), strict=True)), reason)


def _choose_anchors(sides: Sides, config: Config) -> Choice:
    stride = 2**config.model.pyramid.min_level
    in_strides = np.clip(sides.smallest / stride, 1.5, 4)
    size = round(2 * in_strides) / 2  # to the nearest half
    return Choice(
        {"model.anchors.size": size}, f"the smallest anchors then have {size * stride:.0f} px"
    )


def _choose_length(train: Split, config: Config) -> Choice:
    images = len(train.examples)
    size = config.data.size
    # Part of a step's cost does not grow with the pixels.
    affordable = _USUAL_EPOCHS * (_USUAL_SIZE / size) ** 1.5
    epochs = max(affordable, least_epochs(train))
    if config.train.recipe_size == "nano":
        epochs *= _NANO_FACTOR
    elif config.train.recipe_size == "large":
        epochs = _epochs_of_large(train, config)
    epochs = min(epochs, _MOST_EPOCHS)
    reason = f"a short run for {images} images of {size} px; a longer one may score higher"
    return Choice({"train.epochs": round(epochs), "train.steps": None}, reason)


def _epochs_of_large(train: Split, config: Config) -> float:
    images = len(train.examples)
    area = _resized(train, config).prod(axis=1).mean()
    # Attention's cost grows faster than the pixels, down to the size at which the rest dominates.
    cost = max(area / _LARGE_AREA, 0.5) ** 1.2
    if spec_of(config.model).targets == "masks":
        cost += _MASK_HEAD_COST
    least = np.clip(images / _LARGE_IMAGES_PER_EPOCH, *_LARGE_EPOCHS)
    return float(max(_LARGE_IMAGES / cost / images, least))


def least_epochs(train: Split) -> float:
    return min(max(_LEAST_EPOCHS, _LEAST_IMAGES / len(train.examples)), _MOST_EPOCHS)


def choose_warm_up(train: Split, config: Config) -> Choice:
    # At the reference batch, so that the ranks have no say.
    steps = _images_seen(train, config) / config.optimizer.reference_batch
    warm_up = int(np.clip(round(steps / 20), 20, 500))
    return Choice(
        {"optimizer.warmup_steps": warm_up},
        f"about a twentieth of the run at a batch of {config.optimizer.reference_batch}",
    )


def _choose_zoom(sides: Sides, config: Config) -> Choice:
    if sides.usual < 2 * _WANTED_SIDE[config.train.recipe_size]:
        reason = "most objects are small, and bear little shrinking"
        return Choice({"data.augment.scale": (0.9, 1.25)}, reason)
    reason = "most objects are large, and bear little cropping"
    return Choice({"data.augment.scale": (0.75, 1.15)}, reason)


def choose_mosaic(epochs: float) -> Choice:
    if epochs < 50:
        return Choice(
            {"data.augment.mosaic": 0.0}, "under 50 epochs, the plain images are variety enough"
        )
    return Choice(
        {"data.augment.mosaic": 0.5}, "so many epochs would otherwise learn the images by heart"
    )


def choose_repeats(train: Split) -> Choice:
    _, labels = classes_of_images(train.examples)
    images_per_class = np.bincount(labels)
    rarest = images_per_class[images_per_class > 0].min()
    commonest = images_per_class.max()
    if 2 * rarest >= commonest:
        return Choice({"data.repeat_below": 0.0}, "no class is rare")
    threshold = float(f"{commonest / 2 / len(train.examples):.2g}")
    reason = f"the rarest class is in {rarest} of the images, and the commonest in {commonest}"
    return Choice({"data.repeat_below": threshold}, reason)


def choose_limit(train: Split) -> Choice:
    most = int(train.examples.object_counts.max())
    limit = max(100, math.ceil(1.5 * most / 50) * 50)
    return Choice({"model.detections.limit": limit}, f"an image has up to {most} objects")


def _images_seen(train: Split, config: Config) -> float:
    if config.train.epochs is None:
        return (config.train.steps or 0) * config.optimizer.reference_batch
    return config.train.epochs * len(train.examples)


def _resized(train: Split, config: Config) -> np.ndarray:
    """Each image's height and width as the model sees it: [images, 2]."""
    return np.array([fitted_size(size, config.data) for size in train.examples.sizes.tolist()])


def measure(train: Split, config: Config) -> Sides:
    """Measures the objects after resizing. Each class weighs alike, as it does in the score."""
    sizes = train.examples.sizes
    objects = train.examples.objects
    objects = objects.where(~objects.ignored)
    area_factors = (_resized(train, config) / sizes).prod(axis=1)  # [images]
    box_sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    areas = box_sizes.prod(axis=1) * area_factors[objects.image]
    weights = 1 / np.bincount(objects.labels)[objects.labels]
    found = np.percentile(np.sqrt(areas), [5, 25, 50, 95], weights=weights, method="inverted_cdf")
    return Sides(*found.tolist())
