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
from hvd_detect.data.transforms.sample import Sample, clip_objects, recrop_masks, resize_sample
from hvd_detect.errors import InputError

# The fields of a `Batch` by name, for one image or for several.
Row = dict[str, np.ndarray]

# An image's seed starts two generators: one for which mixers apply, and one for all other draws.
_CHANCES = 0
_AMOUNTS = 1


class _Mixer(NamedTuple):
    """An augmentation that makes one image from several."""

    mix: Callable[[Sequence[Sample], np.ndarray, int, np.random.Generator], Sample]
    partners: int  # the number of further examples that it takes
    chance: float


class Transforms:
    """Makes one row of a batch from `examples` rows: an example's own, and then its partners'.

    It is false if no transform is turned on. `added_objects` is the most boxes that the user's
    transforms make up.
    """

    def __init__(self, config: DataConfig, classes: int, positions: int) -> None:
        """`positions` is the number of images in the whole run."""
        augment = config.augment
        self._config = config
        self._heavy_until = augment.heavy_until * positions
        mixers = [
            _Mixer(mixing.mosaic, partners=3, chance=augment.mosaic),
            _Mixer(mixing.copy_paste, partners=1, chance=augment.copy_paste),
            _Mixer(mixing.mixup, partners=1, chance=augment.mixup),
        ]
        self._mixers = [mixer for mixer in mixers if mixer.chance]
        self._warps = augment.rotation or augment.shear or augment.blur or augment.zoom_out > 1
        self._custom = [CustomTransform(name, classes) for name in config.transforms or ()]
        self._custom_partners = sum(transform.examples - 1 for transform in self._custom)
        self.examples = 1 + sum(mixer.partners for mixer in self._mixers) + self._custom_partners
        self.added_objects = sum(transform.added_objects for transform in self._custom)

    def __bool__(self) -> bool:
        return bool(self._mixers or self._warps or self._custom)

    def needed(self, seed: int, position: int) -> list[bool]:
        """Tells which of its `examples` rows a position uses. The others need not be read."""
        active = self._active_mixers(seed, position)
        is_needed = [True]
        for mixer in self._mixers:
            is_needed += [mixer in active] * mixer.partners
        return is_needed + [True] * self._custom_partners

    def __call__(self, rows: Row, frame: np.ndarray, position: int) -> Row:
        """Transforms the rows into one. An image that has outgrown the `frame` is shrunk to it."""
        seed = int(rows["seeds"][0])
        grey = self._config.resize.padding
        random = np.random.default_rng([seed, _AMOUNTS])
        needed_rows = itertools.compress(range(self.examples), self.needed(seed, position))
        # Each transform takes its partners from the front of this.
        samples = (_as_sample(rows, row) for row in needed_rows)
        sample = next(samples)
        for mixer in self._active_mixers(seed, position):
            partners = itertools.islice(samples, mixer.partners)
            sample = mixer.mix([sample, *partners], frame, grey, random)
        sample = self._warp_and_blur(sample, random)
        for number, transform in enumerate(self._custom):
            partners = itertools.islice(samples, transform.examples - 1)
            own_seed = (seed + number * 0x9E3779B9) % 2**32
            sample = transform([sample, *partners], own_seed, position)
        return _as_row(_shrink_to_fit(sample, frame, self._config), rows, grey)

    def _active_mixers(self, seed: int, position: int) -> list[_Mixer]:
        """Draws the mixers that apply at this position."""
        if not self._mixers or position >= self._heavy_until:
            return []
        random = np.random.default_rng([seed, _CHANCES])
        return [mixer for mixer in self._mixers if random.random() < mixer.chance]

    def _warp_and_blur(self, sample: Sample, random: np.random.Generator) -> Sample:
        config = self._config.augment
        grey = self._config.resize.padding
        if config.rotation or config.shear:
            sample = warping.rotate_and_shear(sample, config.rotation, config.shear, grey, random)
        if config.zoom_out > 1 and random.random() < 0.5:
            sample = warping.zoom_out(sample, config.zoom_out, grey, random)
        if random.random() < config.blur:
            sample = warping.blur(sample, random)
        return sample


def _as_sample(rows: Row, row: int) -> Sample:
    """Takes one row out as a sample, without its padding and its unused slots."""
    height, width = rows["sizes"][row]
    image = rows["images"][row, :height, :width]
    image = image.copy() if image.dtype == np.uint8 else image.round().astype(np.uint8)
    used = rows["is_object"][row] | rows["is_ignored"][row]
    boxes = rows["boxes"][row, used]
    masks = None
    keypoints = None
    if "masks" in rows:
        masks = recrop_masks(rows["masks"][row, used], rows["mask_boxes"][row, used], boxes)
    elif "keypoints" in rows:
        keypoints = rows["keypoints"][row, used]
    labels = rows["labels"][row, used]
    is_ignored = rows["is_ignored"][row, used]
    return Sample(image, boxes, labels, is_ignored, masks, keypoints)


def _shrink_to_fit(sample: Sample, frame: np.ndarray, config: DataConfig) -> Sample:
    size = np.array(sample.image.shape[:2])
    if (size <= frame).all():
        return sample
    if config.stretch:
        return resize_sample(sample, frame)
    scale = (frame / size).min()
    return resize_sample(sample, (size * scale).round().clip(1, frame))


def _as_row(sample: Sample, rows: Row, grey: int) -> Row:
    """Pads a sample into the shapes and types that one of `rows` has."""
    height, width = sample.image.shape[:2]
    count = len(sample.boxes)
    row = {key: np.zeros_like(values[0]) for key, values in rows.items()}
    row["images"][:] = grey
    row["images"][:height, :width] = sample.image
    row["sizes"][:] = height, width
    row["seeds"] = rows["seeds"][0]
    row["boxes"][:count] = sample.boxes
    row["labels"][:count] = sample.labels
    row["is_object"][:count] = ~sample.is_ignored
    row["is_ignored"][:count] = sample.is_ignored
    if "keypoints" in rows:
        row["keypoints"][:count] = sample.keypoints
    if "masks" in rows and sample.masks is not None:
        has_mask = sample.masks.max(axis=(1, 2)) > 0
        row["masks"][:count] = sample.masks
        row["mask_boxes"][:count] = np.where(has_mask[:, None], sample.boxes, 0)
    return row


class CustomTransform:
    """Loads one entry of `data.transforms`, and checks what it returns.

    The user's transform is called as `transform(samples, seed, position)`, and returns a `Sample`.
    The first of `samples` is the result so far. Further images follow if the transform's attribute
    `examples` is above 1. Its attribute `added_objects` is the most boxes that it makes up.
    """

    def __init__(self, name: str, classes: int) -> None:
        self._name = name
        self._classes = classes
        self._transform = extensions.load_instance(name, "data.transforms")
        self.examples = getattr(self._transform, "examples", 1)
        self.added_objects = getattr(self._transform, "added_objects", 0)
        has_valid_examples = isinstance(self.examples, int) and self.examples >= 1
        has_valid_objects = isinstance(self.added_objects, int) and self.added_objects >= 0
        if not (callable(self._transform) and has_valid_examples and has_valid_objects):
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
        return clip_objects(result)


def _find_fault(result: object, most_objects: int, given: Sample, classes: int) -> str | None:
    """Describes the first thing that is wrong with what a user's transform made of `given`."""
    if not isinstance(result, Sample):
        return f"returned a {type(result).__name__}. Return one Sample."
    for name, value in vars(result).items():
        if value is None and name in ("masks", "keypoints"):
            continue
        if not isinstance(value, np.ndarray):
            return f"returned its {name} as a {type(value).__name__}. Make that a NumPy array."

    image = result.image
    count = len(result.boxes)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        return f"returned an image of {image.dtype} {image.shape}. Keep it uint8 RGB."
    if np.shape(result.boxes) != (count, 4) or not np.isfinite(result.boxes).all():
        return "returned boxes that are not finite numbers of shape [objects, 4]."
    if (result.boxes[:, 2:] < result.boxes[:, :2]).any():
        return "returned a box with x1 below x0, or y1 below y0. After a flip, swap its two edges."

    per_object_fields = ["labels", "is_ignored"]
    if given.masks is not None:
        per_object_fields.append("masks")
    for name in per_object_fields:
        if np.shape(getattr(result, name))[:1] != (count,):
            return f"returned {count} boxes, but not as many {name}. Keep one for each box."
    if given.masks is not None and result.masks is not None:
        masks = result.masks
        sides = (BITMAP_SIZE, BITMAP_SIZE)
        if masks.dtype != np.uint8 or masks.shape[1:] != sides:
            found = f"{masks.dtype} {masks.shape}"
            return f"returned masks of {found}. Keep each uint8 {sides}, to 255."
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
