"""Runs the user's own transforms, which work on NumPy arrays, within the loader."""

import traceback
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from hvd_detect.config import extensions
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.errors import InputError

# One image's row of a `Batch`, by field; or several rows.
Row = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects, as a transform takes and returns them."""

    image: np.ndarray  # [height, width, 3], uint8 RGB
    boxes: np.ndarray  # [objects, 4]: x0, y0, x1, y1 in pixels
    labels: np.ndarray  # [objects], from 0
    is_ignored: np.ndarray  # [objects]: crowds, and what is too hard or too cut off to count
    # For a model that learns masks: [objects, 64, 64], uint8 to 255, each covering its box.
    masks: np.ndarray | None = None


class CustomTransforms:
    """The chain in `data.transforms`.

    Each is called as `transform(samples, seed, position)`, and returns one `Sample`. The first of
    `samples` is the result so far, and the others are further images, if its attribute `examples`
    asks for more than one. Its attribute `added_objects` is the most boxes that it makes up.
    """

    def __init__(self, config: DataConfig, classes: int) -> None:
        self._config, self._classes, names = config, classes, config.transforms or ()
        self._chain = [(x, extensions.load_instance(x, "data.transforms")) for x in names]
        for name, transform in self._chain:
            counts = _examples(transform) - 1, _added_objects(transform)
            if not callable(transform) or not all(isinstance(n, int) and n >= 0 for n in counts):
                raise InputError(
                    f"data.transforms: {name} must be callable. Its `examples` is a whole number "
                    "from 1, and its `added_objects` from 0."
                )
        # Of the whole chain, for each image that it gives.
        self.examples = 1 + sum(_examples(transform) - 1 for _, transform in self._chain)
        self.added_objects = sum(_added_objects(transform) for _, transform in self._chain)

    def __bool__(self) -> bool:
        return bool(self._chain)

    def __call__(self, rows: Row, frame: np.ndarray, position: int) -> Row:
        """One row from `examples` rows. Its image is shrunk to `frame` if it has outgrown that."""
        sample, *others = (_as_sample(rows, row) for row in range(self.examples))
        for number, (name, transform) in enumerate(self._chain):
            further = _examples(transform) - 1
            samples, others = [sample, *others[:further]], others[further:]
            most_objects = sum(len(each.boxes) for each in samples) + _added_objects(transform)
            # Each transform of the chain draws its own numbers.
            seed = (int(rows["seeds"][0]) + number * 0x9E3779B9) % 2**32
            try:
                result = transform(samples, seed, position)
            except Exception as error:
                trace = "".join(traceback.format_exception(error)).rstrip()
                raise InputError(
                    f"data.transforms: {name} failed at position {position}:\n{trace}"
                ) from error
            if fault := _find_fault(result, most_objects, "masks" in rows, self._classes):
                raise InputError(f"data.transforms: at position {position}, {name} {fault}")
            sample = _clipped(result)
        return _as_row(_within(sample, frame, self._config), rows, self._config.resize.padding)


def _examples(transform: object) -> int:
    return getattr(transform, "examples", 1)


def _added_objects(transform: object) -> int:
    return getattr(transform, "added_objects", 0)


def _as_sample(rows: Row, row: int) -> Sample:
    (height, width), used = rows["sizes"][row], rows["is_object"][row] | rows["is_ignored"][row]
    image = rows["images"][row, :height, :width]
    image = image.copy() if image.dtype == np.uint8 else image.round().astype(np.uint8)
    boxes, labels, is_ignored = (rows[key][row, used] for key in ("boxes", "labels", "is_ignored"))
    if "masks" not in rows:
        return Sample(image, boxes, labels, is_ignored)
    masks = _recut(rows["masks"][row, used], rows["mask_boxes"][row, used], boxes)
    return Sample(image, boxes, labels, is_ignored, masks)


def _find_fault(result: object, most_objects: int, with_masks: bool, classes: int) -> str | None:
    if not isinstance(result, Sample):
        return f"returned a {type(result).__name__}. Return one Sample."
    for name, value in vars(result).items():
        if not (isinstance(value, np.ndarray) or (name == "masks" and value is None)):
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
    if not np.isin(result.labels, np.arange(classes)).all():
        return f"returned the labels {result.labels}. The data has classes from 0 to {classes - 1}."
    if count > most_objects:
        return (
            f"returned {count} objects, where at most {most_objects} were expected. Set its "
            "attribute `added_objects` to the most that it adds."
        )
    return None


def _clipped(sample: Sample) -> Sample:
    """The sample without what lies outside the image."""
    whole = np.asarray(sample.boxes, np.float32)
    boxes = whole.clip(0, np.tile(sample.image.shape[1::-1], 2)).astype(np.float32)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    labels, is_ignored = np.asarray(sample.labels)[kept], np.asarray(sample.is_ignored, bool)[kept]
    masks = None if sample.masks is None else _recut(sample.masks[kept], whole[kept], boxes[kept])
    return Sample(sample.image, boxes[kept], labels, is_ignored, masks)


def _recut(masks: np.ndarray, covered: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Masks that cover `boxes`, from those that cover the larger boxes `covered`."""
    masks, side = masks.astype(np.uint8), masks.shape[-1]
    for index in np.flatnonzero((covered != boxes).any(axis=1) & masks.any(axis=(1, 2))):
        corner, sides = covered[index, :2], covered[index, 2:] - covered[index, :2]
        window = ((boxes[index] - np.tile(corner, 2)) / np.tile(sides, 2) * side).clip(0, side)
        mask = Image.fromarray(masks[index])
        masks[index] = mask.resize((side, side), Image.Resampling.BILINEAR, tuple(window.tolist()))
    return masks


def _within(sample: Sample, frame: np.ndarray, config: DataConfig) -> Sample:
    size = np.array(sample.image.shape[:2])
    if (size <= frame).all():
        return sample
    shrunk = frame if config.stretch else (size * (frame / size).min()).round().clip(1, frame)
    height, width = shrunk.astype(int).tolist()
    image = Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR)
    boxes = sample.boxes * np.tile((shrunk / size)[::-1], 2)
    return replace(sample, image=np.asarray(image), boxes=boxes)


def _as_row(sample: Sample, rows: Row, grey: int) -> Row:
    """The sample in the shapes and types of one of `rows`."""
    row = {key: np.zeros_like(value[0]) for key, value in rows.items()}
    (height, width), count = sample.image.shape[:2], len(sample.boxes)
    row["images"][:] = grey
    row["images"][:height, :width] = sample.image
    row["sizes"][:], row["seeds"] = (height, width), rows["seeds"][0]
    row["boxes"][:count], row["labels"][:count] = sample.boxes, sample.labels
    row["is_object"][:count], row["is_ignored"][:count] = ~sample.is_ignored, sample.is_ignored
    if "masks" in rows and sample.masks is not None:
        row["masks"][:count] = sample.masks
        row["mask_boxes"][:count] = sample.boxes * (sample.masks.max(axis=(1, 2))[:, None] > 0)
    return row
