"""Objects' masks: as COCO stores them, as bitmaps of their boxes, and packed for a whole split."""

import io
import math
from array import array
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.data.files.record_files import Record, read_record
from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_OUTLINE, MOST_REACH

# Polygons as [x, y, x, y, ...] arrays, or a compressed COCO RLE.
Outline = list[np.ndarray] | dict[str, Any]

# A bitmap's side is over twice the 28 px that a mask head learns. It takes 4 KB for an object,
# however large the image is.
BITMAP_SIZE = 64
TOO_LONG = f"its outline is longer than the limit of {MOST_OUTLINE:,} px"


# A key says where an object's outline is. For polygons, it is the index of the first and their
# count. Otherwise it is an index and, in place of the count, _RLE or _IN_RECORD.
Key = tuple[int, int]
NO_OUTLINE = (0, 0)
_RLE = -1
_IN_RECORD = -2
# Coordinates are packed this many at a time, which bounds the memory that it takes.
_CHUNK = 2**20
MASK_KEY = "image/object/mask"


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


def in_record(number: int) -> Key:
    """The key of a mask in the image's record, which is read only when it is needed."""
    return number, _IN_RECORD


class OutlineStore:
    """Holds outlines under keys. Add them all, then call `pack`, and only then read them.

    The coordinates of all polygons lie in one flat array, as x, y, x, y and so on.
    """

    def __init__(self) -> None:
        self._unpacked = array("d")
        self._coordinates: np.ndarray = np.zeros(0)
        self._units_per_pixel = 1
        # Polygon n has the coordinates from _bounds[n] up to _bounds[n + 1].
        self._bounds = array("q", [0])
        self._rles: list[bytes] = []

    @property
    def _polygon_count(self) -> int:
        return len(self._bounds) - 1

    def add(self, outline: Outline | None) -> Key:
        """Adds an outline that has been checked, and returns its key."""
        if isinstance(outline, dict):
            self._rles.append(outline["counts"])
            return len(self._rles) - 1, _RLE
        polygons = [polygon.tolist() for polygon in outline or ()]
        return self.add_if_valid(polygons) or NO_OUTLINE

    def add_if_valid(self, polygons: Any) -> Key | None:
        """Quickly adds polygons that are plain lists of numbers with nothing to mend.

        Returns None for anything else, which must then go through `read_outline` and `add`.
        """
        try:
            for points in polygons:
                if type(points) is not list or len(points) < 6 or len(points) % 2:
                    return None
                if not math.isfinite(sum(points)):
                    return None
            first = self._polygon_count
            for points in polygons:
                self._unpacked.fromlist(points)
                self._bounds.append(len(self._unpacked))
        except (TypeError, OverflowError):
            return None
        return (first, len(polygons)) if polygons else None

    def add_all(self, other: "OutlineStore", keys: np.ndarray) -> np.ndarray:
        """Adds all of a packed store. Returns what its `keys`, [objects, 2], have become."""
        indices, counts = keys.T
        shifts = np.select([counts > 0, counts == _RLE], [self._polygon_count, len(self._rles)])
        other_ends = np.array(other._bounds[1:], int) + len(self._unpacked)
        self._bounds.extend(other_ends.tolist())
        self._unpacked.frombytes((other._coordinates / other._units_per_pixel).tobytes())
        self._rles += other._rles
        return np.stack([indices + shifts, counts], axis=1)

    def pack(self) -> None:
        """Ends the adding, and halves the polygons' memory if that loses nothing.

        Most datasets give hundredths of a pixel, which int32 holds exactly and float32 does not.
        """
        self._coordinates = np.frombuffer(self._unpacked)
        self._unpacked = array("d")
        hundredths = np.empty(len(self._coordinates), np.int32)
        for start in range(0, len(hundredths), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            hundredths[chunk] = (self._coordinates[chunk].clip(-1e7, 1e7) * 100).round()
            if (hundredths[chunk] / 100 != self._coordinates[chunk]).any():
                return
        self._coordinates = hundredths
        self._units_per_pixel = 100

    def extents(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Measures each object's polygons. keys: [objects, 2] -> reach and length, each [objects]

        The reach is the largest absolute coordinate, or NaN without polygons. The length is that of
        the outline. It is measured only where it might exceed MOST_OUTLINE, and is 0 elsewhere.
        """
        reach = np.full(len(keys), np.nan)
        length = np.zeros(len(keys))
        _, all_counts = keys.T
        rows = np.flatnonzero(all_counts > 0)
        if not len(rows):
            return reach, length
        firsts, counts = keys[rows].T
        bounds = np.asarray(self._bounds)
        highest = np.maximum.reduceat(self._coordinates, bounds[:-1])
        lowest = np.minimum.reduceat(self._coordinates, bounds[:-1])
        polygon_reach = np.maximum(highest, -lowest) / self._units_per_pixel

        # These two list every polygon of those objects: its object's row, and its own index.
        owners = np.repeat(rows, counts)
        listed_before = counts.cumsum() - counts
        polygons = np.arange(len(owners)) + np.repeat(firsts - listed_before, counts)
        np.fmax.at(reach, owners, polygon_reach[polygons])

        # No step is longer than twice the reach, and a point has two coordinates.
        coordinate_counts = bounds[firsts + counts] - bounds[firsts]
        longest_possible = coordinate_counts * reach[rows].clip(max=MOST_OUTLINE)
        for row in rows[(longest_possible > MOST_OUTLINE) & (reach[rows] < 1e100)]:
            length[row] = sum(map(outline_length, self._polygons(*keys[row])))
        return reach, length

    def get(self, keys: np.ndarray, size: tuple[int, int], image: object) -> list[Outline | None]:
        """The outlines of one image's objects. keys: [objects, 2]; size: the image's."""
        if isinstance(image, Record) and keys.any():
            return _from_record(image, [number for number, _ in keys.tolist()], size)
        return [self._outline(index, count, size) for index, count in keys.tolist()]

    def _outline(self, index: int, count: int, size: tuple[int, int]) -> Outline | None:
        if count == _RLE:
            return {"size": list(size), "counts": self._rles[index]}
        return self._polygons(index, count) or None

    def _polygons(self, first: int, count: int) -> list[np.ndarray]:
        return [
            self._coordinates[self._bounds[n] : self._bounds[n + 1]] / self._units_per_pixel
            for n in range(first, first + count)
        ]


def _from_record(record: Record, numbers: list[int], size: tuple[int, int]) -> list[Outline | None]:
    """Reads the masks with these numbers from a record, as RLEs. An empty mask gives None."""
    features = read_record(record)
    try:
        masks = (np.asfortranarray(mask_pixels(features, n, size), np.uint8) for n in numbers)
        return [coco_mask.encode(mask) if mask.any() else None for mask in masks]
    except ValueError as error:
        raise DataError(record.file, record.place, f"{error}. Write the record again.") from error


def count_masks(features: Any, size: tuple[int, int]) -> float:
    """The number of masks in a record. It has a fraction if raw pixels do not fit the `size`."""
    masks = features[MASK_KEY]
    height, width = size
    return len(masks.bytes_list.value) or len(masks.float_list.value) / (height * width)


def mask_pixels(features: Any, number: int, size: tuple[int, int]) -> np.ndarray:
    """Decodes one mask of a record: bool [height, width]. Raises ValueError if it is faulty.

    A record holds either a PNG for each mask, or the raw pixels of all masks in one list.
    """
    masks = features[MASK_KEY]
    height, width = size
    if not masks.bytes_list.value:
        start = number * height * width
        return np.reshape(masks.float_list.value[start : start + height * width], size) > 0
    try:
        with Image.open(io.BytesIO(masks.bytes_list.value[number])) as image:
            if image.size != (width, height):
                raise ValueError(
                    f"mask {number + 1} is {image.size} px, its image {(width, height)}"
                )
            without_alpha = image if len(image.getbands()) == 1 else image.convert("RGB")
            return np.atleast_3d(np.asarray(without_alpha)).max(axis=2) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"mask {number + 1} is not a whole PNG") from error
