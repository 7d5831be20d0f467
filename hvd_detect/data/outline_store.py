"""The outlines of a split's objects, held in little memory or left in their records."""

import io
import math
from array import array
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.data.files.record_files import Record, read_record
from hvd_detect.data.outlines import Outline, outline_length
from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_OUTLINE

# The first polygon and how many there are; or an index, and one of the two kinds below.
Key = tuple[int, int]
NO_OUTLINE = (0, 0)
_RLE, _IN_RECORD = -1, -2
_CHUNK = 2**20
MASK_KEY = "image/object/mask"


def in_record(number: int) -> Key:
    """The key of a mask in the image's record, which is read only when it is needed."""
    return number, _IN_RECORD


class OutlineStore:
    def __init__(self) -> None:
        self._growing, self._ends = array("d"), array("q", [0])
        self._points: np.ndarray = np.zeros(0)
        self._scale = 1
        self._rles: list[bytes] = []

    def add(self, outline: Outline | None) -> Key:
        if isinstance(outline, dict):
            self._rles.append(outline["counts"])
            return len(self._rles) - 1, _RLE
        return self.add_sound([polygon.tolist() for polygon in outline or ()]) or NO_OUTLINE

    def add_sound(self, polygons: Any) -> Key | None:
        """The quick way, for lists of numbers with nothing to mend. Gives None for the rest."""
        try:
            for points in polygons:
                if type(points) is not list or len(points) < 6 or len(points) % 2:
                    return None
                if not math.isfinite(sum(points)):
                    return None
            first = len(self._ends) - 1
            for points in polygons:
                self._growing.fromlist(points)
                self._ends.append(len(self._growing))
        except (TypeError, OverflowError):
            return None
        return (first, len(polygons)) if polygons else None

    def add_all(self, other: "OutlineStore", keys: np.ndarray) -> np.ndarray:
        """Takes over a packed store. Returns what its `keys`, [objects, 2], have become."""
        shifts = np.select(
            [keys[:, 1] > 0, keys[:, 1] == _RLE], [len(self._ends) - 1, len(self._rles)]
        )
        self._ends.extend((np.array(other._ends[1:], int) + len(self._growing)).tolist())
        self._growing.frombytes((other._points / other._scale).tobytes())
        self._rles += other._rles
        return np.stack([keys[:, 0] + shifts, keys[:, 1]], axis=1)

    def pack(self) -> None:
        """Packs polygons. Most give hundredths of a pixel, which int32 holds, unlike float32."""
        self._points, self._growing = np.frombuffer(self._growing), array("d")
        hundredths = np.empty(len(self._points), np.int32)
        for start in range(0, len(hundredths), _CHUNK):
            points = self._points[start : start + _CHUNK]
            hundredths[start : start + _CHUNK] = (points.clip(-1e7, 1e7) * 100).round()
            if (hundredths[start : start + _CHUNK] / 100 != points).any():
                return
        self._points, self._scale = hundredths, 100

    def extents(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each object's polygons reach from zero, or NaN; and their length, if great."""
        reach, length = np.full(len(keys), np.nan), np.zeros(len(keys))
        if len(rows := np.flatnonzero(keys[:, 1] > 0)):
            ends, (first, count) = np.asarray(self._ends), keys[rows].T
            high, low = (x.reduceat(self._points, ends[:-1]) for x in (np.maximum, np.minimum))
            by_polygon = np.maximum(high, -low) / self._scale
            owners = np.repeat(rows, count)
            numbers = np.arange(len(owners)) + np.repeat(first - count.cumsum() + count, count)
            np.fmax.at(reach, owners, by_polygon[numbers])
            # No step is longer than twice the reach, and a point has two numbers.
            bound = (ends[first + count] - ends[first]) * reach[rows].clip(max=MOST_OUTLINE)
            for row in rows[(bound > MOST_OUTLINE) & (reach[rows] < 1e100)]:
                length[row] = sum(map(outline_length, self._polygons(*keys[row])))
        return reach, length

    def get(self, keys: np.ndarray, size: tuple[int, int], image: object) -> list[Outline | None]:
        if isinstance(image, Record) and keys.any():
            return _from_record(image, keys[:, 0].tolist(), size)
        return [self._one(first, count, size) for first, count in keys.tolist()]

    def _one(self, first: int, count: int, size: tuple[int, int]) -> Outline | None:
        if count == _RLE:
            return {"size": list(size), "counts": self._rles[first]}
        return self._polygons(first, count) or None

    def _polygons(self, first: int, count: int) -> list[np.ndarray]:
        ends = self._ends
        polygons = (self._points[ends[n] : ends[n + 1]] for n in range(first, first + count))
        return [points / self._scale for points in polygons]


def _from_record(record: Record, numbers: list[int], size: tuple[int, int]) -> list[Outline | None]:
    features = read_record(record)
    try:
        masks = (np.asfortranarray(mask_pixels(features, n, size), np.uint8) for n in numbers)
        return [coco_mask.encode(mask) if mask.any() else None for mask in masks]
    except ValueError as error:
        raise DataError(record.file, record.place, f"{error}. Write the record again.") from error


def count_masks(features: Any, size: tuple[int, int]) -> float:
    masks = features[MASK_KEY]
    return len(masks.bytes_list.value) or len(masks.float_list.value) / (size[0] * size[1])


def mask_pixels(features: Any, number: int, size: tuple[int, int]) -> np.ndarray:
    """[height, width], bool. Raises ValueError where the mask is faulty."""
    masks, pixels = features[MASK_KEY], size[0] * size[1]
    if not masks.bytes_list.value:
        return np.reshape(masks.float_list.value[number * pixels : (number + 1) * pixels], size) > 0
    try:
        with Image.open(io.BytesIO(masks.bytes_list.value[number])) as image:
            if image.size != size[::-1]:
                raise ValueError(f"mask {number + 1} is {image.size} px, its image {size[::-1]}")
            plain = image if len(image.getbands()) == 1 else image.convert("RGB")
            return np.atleast_3d(np.asarray(plain)).max(axis=2) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"mask {number + 1} is not a whole PNG") from error
