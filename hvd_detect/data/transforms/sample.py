"""One image and its objects as NumPy arrays, which is what transforms work on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from hvd_detect.data.outlines import BITMAP_SIZE

# An object of which less than this is left in the picture is ignored.
LEAST_VISIBLE = 0.25


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects, as a transform takes and returns them."""

    image: np.ndarray  # [height, width, 3], uint8 RGB
    boxes: np.ndarray  # [objects, 4]: x0, y0, x1, y1 in pixels
    labels: np.ndarray  # [objects], from 0
    is_ignored: np.ndarray  # [objects]: crowds, and what is too hard or too cut off to count
    # For a model that learns masks: [objects, 64, 64], uint8 to 255, each covering its box.
    masks: np.ndarray | None = None
    # For a model that learns keypoints: [objects, keypoints, 3], x, y and 0 if it is not marked.
    keypoints: np.ndarray | None = None


def mapped(sample: Sample, linear: np.ndarray, shift: Sequence[float]) -> np.ndarray | None:
    """The sample's keypoints, with x and y multiplied by a matrix and then shifted."""
    if sample.keypoints is None:
        return None
    places = sample.keypoints[..., :2] @ linear.T + shift
    return np.concatenate([places, sample.keypoints[..., 2:]], -1)


def shifted(sample: Sample, left: int, top: int) -> Sample:
    """The same image, with its objects moved."""
    keypoints = mapped(sample, np.eye(2), [left, top])
    return replace(sample, boxes=sample.boxes + [left, top] * 2, keypoints=keypoints)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def only(sample: Sample, chosen: np.ndarray) -> Sample:
    """The same image with the chosen objects."""
    masks, keypoints = (None if x is None else x[chosen] for x in (sample.masks, sample.keypoints))
    labels, is_ignored = sample.labels[chosen], np.asarray(sample.is_ignored, bool)[chosen]
    return Sample(sample.image, sample.boxes[chosen], labels, is_ignored, masks, keypoints)


def with_objects_of(image: np.ndarray, samples: Sequence[Sample]) -> Sample:
    """That image, with the objects of all these samples."""

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(each, field) for each in samples])

    masks = None if samples[0].masks is None else joined("masks")
    keypoints = None if samples[0].keypoints is None else joined("keypoints")
    return Sample(image, joined("boxes"), joined("labels"), joined("is_ignored"), masks, keypoints)


def clipped(sample: Sample, least_visible: float = 0.0) -> Sample:
    """The sample without what lies outside the image. What is left too little of is ignored."""
    whole = np.asarray(sample.boxes, np.float32)
    boxes = whole.clip(0, np.tile(sample.image.shape[1::-1], 2)).astype(np.float32)
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    is_cut_off = areas(boxes) < least_visible * areas(whole)
    is_ignored = np.asarray(sample.is_ignored, bool) | is_cut_off
    sample = only(replace(sample, boxes=boxes, is_ignored=is_ignored), kept)
    if (keypoints := sample.keypoints) is not None:
        is_inside = (keypoints[..., :2] >= 0) & (keypoints[..., :2] <= sample.image.shape[1::-1])
        sample = replace(sample, keypoints=keypoints * is_inside.all(axis=2, keepdims=True))
    if sample.masks is None:
        return sample
    return replace(sample, masks=recut(sample.masks, whole[kept], sample.boxes))


def resized(sample: Sample, size: np.ndarray) -> Sample:
    height, width = size.astype(int).tolist()
    image = Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR)
    scale = (size / sample.image.shape[:2])[::-1]
    boxes, keypoints = sample.boxes * np.tile(scale, 2), mapped(sample, np.diag(scale), [0, 0])
    return replace(sample, image=np.asarray(image), boxes=boxes, keypoints=keypoints)


def recut(masks: np.ndarray, covered: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Masks that cover `boxes`, from those that cover the larger boxes `covered`."""
    masks, side = masks.astype(np.uint8), BITMAP_SIZE
    for index in np.flatnonzero((covered != boxes).any(axis=1) & masks.any(axis=(1, 2))):
        corner, sides = covered[index, :2], covered[index, 2:] - covered[index, :2]
        window = ((boxes[index] - np.tile(corner, 2)) / np.tile(sides, 2) * side).clip(0, side)
        mask = Image.fromarray(masks[index])
        masks[index] = mask.resize((side, side), Image.Resampling.BILINEAR, tuple(window.tolist()))
    return masks


def tightened(sample: Sample, indices: Iterable[int]) -> Sample:
    """The sample with those boxes shrunk to their masks, where those are not empty."""
    assert sample.masks is not None
    boxes = sample.boxes.astype(np.float32)
    for index in indices:
        if inner := Image.fromarray(sample.masks[index] > 127).getbbox():
            corner, sides = boxes[index, :2], boxes[index, 2:] - boxes[index, :2]
            boxes[index] = np.tile(corner, 2) + np.tile(sides, 2) * np.array(inner) / BITMAP_SIZE
    return replace(sample, boxes=boxes, masks=recut(sample.masks, sample.boxes, boxes))
