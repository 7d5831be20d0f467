"""Object masks as COCO stores them, and as small bitmaps that cover only their box."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.system.limits import MOST_OUTLINE, MOST_REACH

# Polygons as [x, y, x, y, ...] arrays, or a compressed COCO RLE.
Outline = list[np.ndarray] | dict[str, Any]

# Over twice the 28 px that a mask head learns; 4 KB an object, however large the image.
BITMAP_SIZE = 64
TOO_LONG = f"its outline is longer than the limit of {MOST_OUTLINE:,} px"


def read_outline(segmentation: Any, size: tuple[int, int]) -> Outline | None:
    """Polygons or either form of RLE. Raises ValueError where they are malformed."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if tuple(segmentation["size"]) != size:
            raise ValueError(f"the mask's size is {segmentation['size']}, its image's {list(size)}")
        runs = _run_lengths(counts) if isinstance(counts, str) else np.array(counts)
        if runs.ndim != 1 or runs.dtype.kind not in "iuf" or (runs != runs.round()).any():
            raise ValueError("the mask's counts must be a list of whole numbers")
        pixels = size[0] * size[1]
        if runs.min(initial=0) < 0 or runs.max(initial=0) > pixels or runs.sum() != pixels:
            raise ValueError(f"the mask's counts do not add up to {size[0]} x {size[1]} pixels")
        if isinstance(counts, str):
            return {"size": list(size), "counts": counts.encode()}
        return coco_mask.frPyObjects({"size": size, "counts": runs.astype(int).tolist()}, *size)
    # In float32, a third of COCO's polygons would be drawn differently from the official scorer's.
    polygons = [np.array(points, np.float64) for points in segmentation]
    if any(each.ndim != 1 or each.size % 2 or not np.isfinite(each).all() for each in polygons):
        raise ValueError("segmentation must be a list of polygons, each [x, y, x, y, ...]")
    polygons = [polygon for polygon in polygons if polygon.size >= 6]
    if (reach := max((abs(each).max() for each in polygons), default=0)) > MOST_REACH * max(size):
        raise ValueError(f"its polygon reaches {reach:g}, far outside its image")
    if sum(map(outline_length, polygons)) > MOST_OUTLINE:
        raise ValueError(TOO_LONG)
    return polygons or None


def outline_length(polygon: np.ndarray) -> float:
    """The steps that it takes to draw, in pixels."""
    points = polygon.reshape(-1, 2)
    return float(abs(points - np.roll(points, 1, 0)).max(axis=1).sum())


def to_rle(outline: Outline, size: tuple[int, int]) -> dict[str, Any]:
    if isinstance(outline, dict):
        return outline
    return coco_mask.merge(coco_mask.frPyObjects([each.tolist() for each in outline], *size))


def box_bitmap(outline: Outline, box: np.ndarray) -> np.ndarray:
    """The part of a mask inside `box`, stretched to a square: 0 outside the object, 255 inside."""
    square = BITMAP_SIZE, BITMAP_SIZE
    if isinstance(outline, dict):
        # COCO decodes column by column: its transpose is an image without a copy.
        transposed = Image.fromarray(coco_mask.decode(outline).T * 255)
        x0, y0, x1, y1 = box
        return np.asarray(transposed.resize(square, Image.Resampling.BOX, (y0, x0, y1, x1))).T
    scale = BITMAP_SIZE / (box[2:] - box[:2])
    # The rasteriser's time and memory follow the perimeter, which a tiny box would blow up.
    reach = 100 * BITMAP_SIZE
    moved = [((each.reshape(-1, 2) - box[:2]) * scale).clip(-reach, reach) for each in outline]
    return coco_mask.decode(to_rle([each.ravel() for each in moved], square)) * 255


def _run_lengths(text: str) -> np.ndarray:
    """Unpacks COCO's string of counts, which pycocotools can check only by drawing the mask.

    A count is a signed number in groups of five bits. From the fourth on, it is the difference
    from the count two before.
    """
    groups = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(groups & 0x20 == 0)
    if ends.size == 0 or ends[-1] != groups.size - 1:
        raise ValueError("the mask's counts are cut short")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > 7 or groups.min() < 0 or groups.max() > 0x3F:
        raise ValueError("the mask's counts are not in COCO's code")
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(groups.size) - np.repeat(starts, lengths))
    runs = np.add.reduceat((groups & 0x1F) << shifts, starts)
    runs -= (groups[ends] & 0x10 > 0).astype(np.int64) << (5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
