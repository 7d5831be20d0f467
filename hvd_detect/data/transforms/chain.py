"""The transforms that run on NumPy arrays within the loader: first ours, and then the user's."""

import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.config import extensions
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms import mixing, warping
from hvd_detect.data.transforms.sample import Sample, clipped, recut, resized
from hvd_detect.errors import InputError

# One image's row of a `Batch`, by field; or several rows.
Row = dict[str, np.ndarray]

# What the numbers are drawn for, beside the seed.
_CHANCES, _AMOUNTS = 0, 1


class _Mixer(NamedTuple):
    mix: Callable[[Sequence[Sample], np.ndarray, int, np.random.Generator], Sample]
    partners: int  # the further examples that it takes
    chance: float


class Transforms:
    """Makes one row of a batch from `examples` rows: an example's own and its partners'."""

    def __init__(self, config: DataConfig, classes: int, positions: int) -> None:
        """`positions` is the length of the whole run."""
        self._config, augment = config, config.augment
        self._heavy_until = augment.heavy_until * positions
        mixers = [
            _Mixer(mixing.mosaic, 3, augment.mosaic),
            _Mixer(mixing.copy_paste, 1, augment.copy_paste),
            _Mixer(mixing.mixup, 1, augment.mixup),
        ]
        self._mixers = [mixer for mixer in mixers if mixer.chance]
        self._warps = augment.rotation or augment.shear or augment.blur or augment.zoom_out > 1
        self._custom = [CustomTransform(name, classes) for name in config.transforms or ()]
        self._custom_partners = sum(each.examples - 1 for each in self._custom)
        self.examples = 1 + sum(mixer.partners for mixer in self._mixers) + self._custom_partners
        self.added_objects = sum(each.added_objects for each in self._custom)

    def __bool__(self) -> bool:
        return bool(self._mixers or self._warps or self._custom)

    def needed(self, seed: int, position: int) -> list[bool]:
        """Which of its `examples` a position uses. The others need not be read."""
        mixers = zip(self._mixers, self._mixing(seed, position), strict=True)
        partners = [is_on for mixer, is_on in mixers for _ in range(mixer.partners)]
        return [True, *partners, *[True] * self._custom_partners]

    def __call__(self, rows: Row, frame: np.ndarray, position: int) -> Row:
        """The one row. Its image is shrunk to `frame` if it has outgrown that."""
        seed, grey = int(rows["seeds"][0]), self._config.resize.padding
        random = np.random.default_rng([seed, _AMOUNTS])
        used = itertools.compress(range(self.examples), self.needed(seed, position))
        samples = (_as_sample(rows, row) for row in used)
        sample = next(samples)
        for mixer in itertools.compress(self._mixers, self._mixing(seed, position)):
            partners = itertools.islice(samples, mixer.partners)
            sample = mixer.mix([sample, *partners], frame, grey, random)
        sample = self._warped(sample, random)
        for number, transform in enumerate(self._custom):
            others = itertools.islice(samples, transform.examples - 1)
            # Each transform of the chain draws its own numbers.
            sample = transform([sample, *others], (seed + number * 0x9E3779B9) % 2**32, position)
        return _as_row(_within(sample, frame, self._config), rows, grey)

    def _mixing(self, seed: int, position: int) -> list[bool]:
        """Whether each mixer applies there."""
        if not self._mixers or position >= self._heavy_until:
            return [False] * len(self._mixers)
        random = np.random.default_rng([seed, _CHANCES])
        return [random.random() < mixer.chance for mixer in self._mixers]

    def _warped(self, sample: Sample, random: np.random.Generator) -> Sample:
        config, grey = self._config.augment, self._config.resize.padding
        if config.rotation or config.shear:
            sample = warping.rotate_and_shear(sample, config.rotation, config.shear, grey, random)
        if config.zoom_out > 1 and random.random() < 0.5:
            sample = warping.zoom_out(sample, config.zoom_out, grey, random)
        return warping.blur(sample, random) if random.random() < config.blur else sample


def _as_sample(rows: Row, row: int) -> Sample:
    (height, width), used = rows["sizes"][row], rows["is_object"][row] | rows["is_ignored"][row]
    image = rows["images"][row, :height, :width]
    image = image.copy() if image.dtype == np.uint8 else image.round().astype(np.uint8)
    boxes, labels, is_ignored = (rows[key][row, used] for key in ("boxes", "labels", "is_ignored"))
    if "masks" not in rows:
        keypoints = rows["keypoints"][row, used] if "keypoints" in rows else None
        return Sample(image, boxes, labels, is_ignored, keypoints=keypoints)
    masks = recut(rows["masks"][row, used], rows["mask_boxes"][row, used], boxes)
    return Sample(image, boxes, labels, is_ignored, masks)


def _within(sample: Sample, frame: np.ndarray, config: DataConfig) -> Sample:
    size = np.array(sample.image.shape[:2])
    if (size <= frame).all():
        return sample
    shrunk = frame if config.stretch else (size * (frame / size).min()).round().clip(1, frame)
    return resized(sample, shrunk)


def _as_row(sample: Sample, rows: Row, grey: int) -> Row:
    """The sample in the shapes and types of one of `rows`."""
    row = {key: np.zeros_like(value[0]) for key, value in rows.items()}
    (height, width), count = sample.image.shape[:2], len(sample.boxes)
    row["images"][:] = grey
    row["images"][:height, :width] = sample.image
    row["sizes"][:], row["seeds"] = (height, width), rows["seeds"][0]
    row["boxes"][:count], row["labels"][:count] = sample.boxes, sample.labels
    row["is_object"][:count], row["is_ignored"][:count] = ~sample.is_ignored, sample.is_ignored
    if "keypoints" in rows:
        row["keypoints"][:count] = sample.keypoints
    if "masks" in rows and sample.masks is not None:
        row["masks"][:count] = sample.masks
        row["mask_boxes"][:count] = sample.boxes * (sample.masks.max(axis=(1, 2))[:, None] > 0)
    return row


class CustomTransform:
    """An entry of `data.transforms`.

    It is called as `transform(samples, seed, position)`, and returns one `Sample`. The first of
    `samples` is the result so far, and the others are further images, if its attribute `examples`
    asks for more than one. Its attribute `added_objects` is the most boxes that it makes up.
    """

    def __init__(self, name: str, classes: int) -> None:
        self._name, self._classes = name, classes
        self._transform = extensions.load_instance(name, "data.transforms")
        self.examples = getattr(self._transform, "examples", 1)
        self.added_objects = getattr(self._transform, "added_objects", 0)
        counts = (self.examples, 1), (self.added_objects, 0)
        are_sound = all(isinstance(count, int) and count >= least for count, least in counts)
        if not (callable(self._transform) and are_sound):
            raise InputError(
                f"data.transforms: {name} must be callable. Its `examples` is a whole number "
                "from 1, and its `added_objects` from 0."
            )

    def __call__(self, samples: Sequence[Sample], seed: int, position: int) -> Sample:
        most_objects = sum(len(each.boxes) for each in samples) + self.added_objects
        try:
            result = self._transform(samples, seed, position)
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise InputError(
                f"data.transforms: {self._name} failed at position {position}:\n{trace}"
            ) from error
        if fault := _find_fault(result, most_objects, samples[0], self._classes):
            raise InputError(f"data.transforms: at position {position}, {self._name} {fault}")
        return clipped(result)


def _find_fault(result: object, most_objects: int, given: Sample, classes: int) -> str | None:
    with_masks = given.masks is not None
    if not isinstance(result, Sample):
        return f"returned a {type(result).__name__}. Return one Sample."
    for name, value in vars(result).items():
        if not (
            isinstance(value, np.ndarray) or (name in ("masks", "keypoints") and value is None)
        ):
            return f"returned its {name} as a {type(value).__name__}. Make that a NumPy array."
    image, count = result.image, len(result.boxes)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        return f"returned an image of {image.dtype} {image.shape}. Keep it uint8 RGB."
    if np.shape(result.boxes) != (count, 4) or not np.isfinite(result.boxes).all():
        return "returned boxes that are not finite numbers of shape [objects, 4]."
    if (result.boxes[:, 2:] < result.boxes[:, :2]).any():
        return "returned a box with x1 below x0, or y1 below y0. After a flip, swap its two edges."
    for name in ("labels", "is_ignored", *(["masks"] if with_masks else [])):
        if np.shape(getattr(result, name))[:1] != (count,):
            return f"returned {count} boxes, but not as many {name}. Keep one for each box."
    masks, sides = result.masks, (BITMAP_SIZE, BITMAP_SIZE)
    if with_masks and masks is not None and (masks.dtype, masks.shape[1:]) != (np.uint8, sides):
        return f"returned masks of {masks.dtype} {masks.shape}. Keep each uint8 {sides}, to 255."
    if given.keypoints is not None:
        shape = (count, *given.keypoints.shape[1:])
        if result.keypoints is None or result.keypoints.shape != shape:
            return f"returned no keypoints of shape {shape}. Move them along with the boxes."
    if not np.isin(result.labels, np.arange(classes)).all():
        return f"returned the labels {result.labels}. The data has classes from 0 to {classes - 1}."
    if count > most_objects:
        return (
            f"returned {count} objects, where at most {most_objects} were expected. Set its "
            "attribute `added_objects` to the most that it adds."
        )
    return None
