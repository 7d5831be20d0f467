"""Loads the user's own transforms, and checks what they return."""

import traceback
from collections.abc import Sequence

import numpy as np

from hvd_detect.config import extensions
from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms.sample import Sample, clipped
from hvd_detect.errors import InputError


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
