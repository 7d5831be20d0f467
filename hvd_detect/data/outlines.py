"""Object masks as COCO stores them, and as small bitmaps that cover only their box."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.system.limits import MOST_OUTLINE, MOST_REACH

# Polygons as [x, y, x, y, ...] arrays, or a compressed COCO RLE.
Outline = list[np.ndarray] | dict[str, Any]

# A bitmap's side is over twice the 28 px that a mask head learns. It takes 4 KB for an object,
# however large the image is.
BITMAP_SIZE = 64
TOO_LONG = f"its outline is longer than the limit of {MOST_OUTLINE:,} px"


def read_outline(segmentation: Any, size: tuple[int, int]) -> Outline | None:
    """Reads COCO's `segmentation`: polygons or an RLE. Raises ValueError if it is malformed."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return _read_rle(segmentation, size)
    return _read_polygons(segmentation, size) or None


def _read_rle(segmentation: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Checks an RLE, whose counts are a list or a compressed string, and compresses it."""
    height, width = size
    counts = segmentation["counts"]
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"the mask's size is {segmentation['size']}, its image's {list(size)}")
    runs = _run_lengths(counts) if isinstance(counts, str) else np.array(counts)
    if runs.ndim != 1 or runs.dtype.kind not in "iuf" or (runs != runs.round()).any():
        raise ValueError("the mask's counts must be a list of whole numbers")
    pixels = height * width
    if runs.min(initial=0) < 0 or runs.max(initial=0) > pixels or runs.sum() != pixels:
        raise ValueError(f"the mask's counts do not add up to {height} x {width} pixels")
    if isinstance(counts, str):
        return {"size": list(size), "counts": counts.encode()}
    return coco_mask.frPyObjects({"size": size, "counts": runs.astype(int).tolist()}, height, width)


def _read_polygons(segmentation: Any, size: tuple[int, int]) -> list[np.ndarray]:
    """Checks a list of polygons, and drops those with fewer than three points."""
    # In float32, a third of COCO's polygons would be drawn differently from the official scorer's.
    polygons = [np.array(points, np.float64) for points in segmentation]
    for polygon in polygons:
        if polygon.ndim != 1 or polygon.size % 2 or not np.isfinite(polygon).all():
            raise ValueError("segmentation must be a list of polygons, each [x, y, x, y, ...]")
    polygons = [polygon for polygon in polygons if polygon.size >= 6]
    reach = max((abs(polygon).max() for polygon in polygons), default=0)
    if reach > MOST_REACH * max(size):
        raise ValueError(f"its polygon reaches {reach:g}, far outside its image")
    if sum(map(outline_length, polygons)) > MOST_OUTLINE:
        raise ValueError(TOO_LONG)
    return polygons


def outline_length(polygon: np.ndarray) -> float:
    """The number of pixels that it takes to draw a polygon's edges."""
    points = polygon.reshape(-1, 2)
    edges = points - np.roll(points, 1, axis=0)
    return float(abs(edges).max(axis=1).sum())


def to_rle(outline: Outline, size: tuple[int, int]) -> dict[str, Any]:
    """The outline as a compressed COCO RLE, in an image of that height and width."""
    if isinstance(outline, dict):
        return outline
    return coco_mask.merge(coco_mask.frPyObjects([each.tolist() for each in outline], *size))


def box_bitmap(outline: Outline, box: np.ndarray) -> np.ndarray:
    """Draws the part of a mask that lies inside `box`, stretched to a square.

    Returns uint8 [BITMAP_SIZE, BITMAP_SIZE], which is 255 inside the object and 0 outside it.
    """
    square = BITMAP_SIZE, BITMAP_SIZE
    if isinstance(outline, dict):
        # COCO decodes column by column: its transpose is an image without a copy.
        transposed = Image.fromarray(coco_mask.decode(outline).T * 255)
        x0, y0, x1, y1 = box
        return np.asarray(transposed.resize(square, Image.Resampling.BOX, (y0, x0, y1, x1))).T
    scale = BITMAP_SIZE / (box[2:] - box[:2])
    # The rasteriser's time and memory follow the perimeter, which a tiny box would blow up.
    reach = 100 * BITMAP_SIZE
    in_bitmap = []
    for polygon in outline:
        points = (polygon.reshape(-1, 2) - box[:2]) * scale
        in_bitmap.append(points.clip(-reach, reach).ravel())
    return coco_mask.decode(to_rle(in_bitmap, square)) * 255


def _run_lengths(text: str) -> np.ndarray:
    """Unpacks COCO's string of counts, which pycocotools can check only by drawing the mask.

    A count is a signed number, written five bits to a character with the lowest bits first. A sixth
    bit says that the count goes on. From the fourth count on, what is written is the difference
    from the count two before.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    goes_on = (codes & 0x20) != 0
    ends = np.flatnonzero(~goes_on)
    if ends.size == 0 or ends[-1] != codes.size - 1:
        raise ValueError("the mask's counts are cut short")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max() > 7 or codes.min() < 0 or codes.max() > 0x3F:
        raise ValueError("the mask's counts are not in COCO's code")

    starts = ends + 1 - lengths
    place_in_count = np.arange(codes.size) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 0x1F) << (5 * place_in_count), starts)
    is_negative = (codes[ends] & 0x10) != 0
    runs -= is_negative.astype(np.int64) << (5 * lengths)
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
