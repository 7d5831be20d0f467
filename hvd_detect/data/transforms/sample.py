"""One image and its objects as NumPy arrays, which is what transforms work on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from hvd_detect.data.outlines import BITMAP_SIZE

# An object is ignored if less than this fraction of it is left in the image.
LEAST_VISIBLE = 0.25


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects, as a transform takes and returns them."""

    image: np.ndarray  # [height, width, 3], uint8 RGB
    boxes: np.ndarray  # [objects, 4]: x0, y0, x1, y1 in pixels
    labels: np.ndarray  # [objects], from 0
    is_ignored: np.ndarray  # [objects]: crowds, and what is too hard or too cut off to count
    # For a model that learns masks: [objects, 64, 64], uint8 from 0 to 255, each covering its box.
    masks: np.ndarray | None = None
    # For a model that learns keypoints: [objects, keypoints, 3], which are x, y and visibility.
    # The visibility of a keypoint that is not marked is 0.
    keypoints: np.ndarray | None = None


def transform_keypoints(
    sample: Sample, linear: np.ndarray, shift: Sequence[float]
) -> np.ndarray | None:
    """The sample's keypoints, with (x, y) multiplied by `linear`, [2, 2], and then shifted."""
    if sample.keypoints is None:
        return None
    points = sample.keypoints[..., :2] @ linear.T + shift
    return np.concatenate([points, sample.keypoints[..., 2:]], -1)


def shift_objects(sample: Sample, left: int, top: int) -> Sample:
    """Moves the objects right by `left` and down by `top` pixels. The image stays as it is."""
    boxes = sample.boxes + np.array([left, top, left, top])
    keypoints = transform_keypoints(sample, np.eye(2), [left, top])
    return replace(sample, boxes=boxes, keypoints=keypoints)


def _areas(boxes: np.ndarray) -> np.ndarray:
    """[objects, 4] -> [objects]"""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def select_objects(sample: Sample, chosen: np.ndarray) -> Sample:
    """Keeps only the objects that `chosen` picks, by their indices or by a boolean for each."""
    return Sample(
        image=sample.image,
        boxes=sample.boxes[chosen],
        labels=sample.labels[chosen],
        is_ignored=np.asarray(sample.is_ignored, bool)[chosen],
        masks=None if sample.masks is None else sample.masks[chosen],
        keypoints=None if sample.keypoints is None else sample.keypoints[chosen],
    )


def with_objects_of(image: np.ndarray, samples: Sequence[Sample]) -> Sample:
    """A sample of that image, with the objects of all these samples."""

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(each, field) for each in samples])

    masks = None if samples[0].masks is None else joined("masks")
    keypoints = None if samples[0].keypoints is None else joined("keypoints")
    return Sample(image, joined("boxes"), joined("labels"), joined("is_ignored"), masks, keypoints)


def clip_objects(sample: Sample, least_visible: float = 0.0) -> Sample:
    """Clips the objects to the image, and drops those that lie wholly outside it.

    An object becomes ignored if less than the fraction `least_visible` of its box is left.
    """
    height, width = sample.image.shape[:2]
    whole_boxes = np.asarray(sample.boxes, np.float32)
    boxes = whole_boxes.clip(0, [width, height, width, height]).astype(np.float32)
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    is_cut_off = _areas(boxes) < least_visible * _areas(whole_boxes)
    is_ignored = np.asarray(sample.is_ignored, bool) | is_cut_off
    sample = select_objects(replace(sample, boxes=boxes, is_ignored=is_ignored), kept)
    if sample.keypoints is not None:
        points = sample.keypoints[..., :2]
        is_inside = ((points >= 0) & (points <= (width, height))).all(axis=2, keepdims=True)
        sample = replace(sample, keypoints=sample.keypoints * is_inside)
    if sample.masks is not None:
        sample = replace(sample, masks=recrop_masks(sample.masks, whole_boxes[kept], sample.boxes))
    return sample


def resize_sample(sample: Sample, size: np.ndarray) -> Sample:
    """Resizes the image and its objects to `size`, a height and a width."""
    height, width = size.astype(int).tolist()
    image = Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR)
    y_scale, x_scale = size / sample.image.shape[:2]
    boxes = sample.boxes * np.array([x_scale, y_scale, x_scale, y_scale])
    keypoints = transform_keypoints(sample, np.diag([x_scale, y_scale]), [0, 0])
    return replace(sample, image=np.asarray(image), boxes=boxes, keypoints=keypoints)


def recrop_masks(masks: np.ndarray, old_boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
    """Crops masks that cover `old_boxes`, so that they cover the smaller `new_boxes`.

    masks: [objects, side, side]; both sets of boxes: [objects, 4].
    """
    masks = masks.astype(np.uint8)
    needs_crop = (old_boxes != new_boxes).any(axis=1) & masks.any(axis=(1, 2))
    for index in np.flatnonzero(needs_crop):
        corner, sides = _origin_and_scale(old_boxes[index])
        window = ((new_boxes[index] - corner) / sides * BITMAP_SIZE).clip(0, BITMAP_SIZE)
        masks[index] = Image.fromarray(masks[index]).resize(
            (BITMAP_SIZE, BITMAP_SIZE), Image.Resampling.BILINEAR, box=tuple(window.tolist())
        )
    return masks


def tighten_boxes(sample: Sample, indices: Iterable[int]) -> Sample:
    """Shrinks the boxes of these objects to their masks. An empty mask leaves its box alone."""
    assert sample.masks is not None
    boxes = sample.boxes.astype(np.float32)
    for index in indices:
        if box_in_mask := Image.fromarray(sample.masks[index] > 127).getbbox():
            corner, sides = _origin_and_scale(boxes[index])
            boxes[index] = corner + sides * np.array(box_in_mask) / BITMAP_SIZE
    return replace(sample, boxes=boxes, masks=recrop_masks(sample.masks, sample.boxes, boxes))


def _origin_and_scale(box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A box's [x0, y0, x0, y0] and [width, height, width, height], to measure other boxes by."""
    return np.tile(box[:2], 2), np.tile(box[2:] - box[:2], 2)
