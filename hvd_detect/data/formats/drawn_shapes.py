"""What labelling tools draw, as the boxes and masks that a model learns."""

import io
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import Locator, SplitBuilder
from hvd_detect.data.outlines import Outline
from hvd_detect.data.problems import Problem

Size = tuple[int, int]

# The name of a region that holds neither objects nor background, whatever the class.
REGION = ""
_CORNERS_OF_ELLIPSE = 64
_FARTHEST = 1e9  # px; sums and products of such numbers stay finite


class Shape(NamedTuple):
    name: str
    box: Sequence[float]
    outline: Outline | None = None
    area: float = 0.0  # or else the box's
    crowd: bool = False
    difficult: bool = False
    was_rotated: bool = False


class Boxless(NamedTuple):
    """A point, a line or a tag, which no model learns."""

    kind: str


def class_name(value: Any) -> str:
    if not isinstance(value, str | int) or not (name := str(value).strip()):
        raise ValueError("it has no class. Give it one.")
    return name


def boxless(kind: str, known: Collection[str]) -> Boxless:
    """A kind that is not known may well have a box."""
    if kind not in known:
        raise ValueError(f'its kind, "{kind[:40]}", is not known. Draw a rectangle or a polygon.')
    return Boxless(kind)


def as_points(values: Any, fewest: int) -> np.ndarray:
    """[points, 2]"""
    points = np.array(values, float)
    if points.shape[1:] != (2,) or len(points) < fewest or not (abs(points) < _FARTHEST).all():
        raise ValueError(f"it needs {fewest} or more points, each an x and a y in pixels.")
    return points


def hull(points: np.ndarray) -> list[float]:
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def polygon_area(points: np.ndarray) -> float:
    x, y = points.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def polygon(name: str, points: np.ndarray) -> Shape:
    return Shape(name, hull(points), [points.ravel()], polygon_area(points))


def quadrangle(name: str, corners: np.ndarray) -> Shape:
    """A box that is given by its corners, as its upright hull."""
    x0, y0, x1, y1 = box = hull(corners)
    return Shape(name, box, was_rotated=polygon_area(corners) < 0.999 * (x1 - x0) * (y1 - y0))


def rotated(name: str, box: Sequence[float], degrees: float) -> Shape:
    """The upright hull of a box that is turned about its centre."""
    if not degrees % 180:
        return Shape(name, box)
    x0, y0, x1, y1 = box
    corners = as_points([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], 4)
    return Shape(name, hull(_turned(corners, degrees)), was_rotated=True)


def ellipse(name: str, centre: Any, radii: Any, degrees: float = 0) -> Shape:
    centre, radii = as_points([centre, radii], 2)
    angles = np.linspace(0, 2 * math.pi, _CORNERS_OF_ELLIPSE, endpoint=False)
    points = centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
    return polygon(name, _turned(points, degrees))


def bitmap(name: str, pixels: np.ndarray, origin: Any, size: Size) -> Shape:
    """pixels: [height, width], bool, with its top left at `origin` in an image of that size."""
    left, top = as_points([origin], 1)[0].astype(int).tolist()
    pixels = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    left, top = max(left, 0), max(top, 0)
    # Where a column goes in or out of the object. No mask of the image's size is ever made.
    columns, rows = np.nonzero(np.diff(pixels.T, prepend=False, append=False))
    if not len(rows):
        return Shape(name, (0, 0, 0, 0))
    counts = np.diff((left + columns) * size[0] + top + rows, prepend=0, append=math.prod(size))
    rle = coco_mask.frPyObjects({"size": size, "counts": counts.tolist()}, *size)
    box = left + columns[0], top + rows.min(), left + columns[-1] + 1, top + rows.max()
    return Shape(name, box, rle, float(pixels.sum()))


def png_pixels(content: bytes, size: Size) -> np.ndarray:
    """A mask that lies within an image of that size: [height, width], bool."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            if image.height * image.width > (size[0] + 1) * (size[1] + 1):
                raise ValueError("its mask is larger than its image.")
            return np.atleast_3d(np.asarray(image))[..., -1] > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("its mask is not a whole PNG.") from error


def _turned(points: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise in the image, about their mean."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = points.mean(axis=0)
    return (centre + (points - centre) @ [[cos, sin], [-sin, cos]]).round(2)


ROTATED = "box that is rotated, read as its upright hull"


def rotation_notice(file: str, place: str) -> Problem:
    return Problem("warning", file, place, "the rotated box is read as its upright hull.", ROTATED)


class NamedObjects:
    def __init__(self, builder: SplitBuilder, locate: Locator) -> None:
        self._builder, self._locate = builder, locate
        self._labels: dict[str, int] = {}
        self._counts = Counter[int]()
        self._regions: list[tuple[int, int, Shape]] = []

    def add(self, image: int, number: int, figure: Shape | Boxless) -> None:
        builder = self._builder
        if isinstance(figure, Boxless):
            text = f"a {figure.kind[:40]} has no box, and is left out."
            kind = "shape without a box left out"
            builder.problems.append(Problem("warning", *self._locate(image, number), text, kind))
        elif figure.name == REGION:
            self._regions.append((image, number, figure))
        else:
            label = self._labels.setdefault(figure.name, len(self._labels))
            self._counts[label] += 1
            flags = figure.crowd, figure.difficult, builder.outlines.add(figure.outline)
            builder.add_box(image, number, figure.box, label, figure.area, *flags)
            if figure.was_rotated:
                builder.problems.append(rotation_notice(*self._locate(image, number)))

    def finish(self) -> Split:
        # In training, a crowd of any class keeps its region from being taught as background.
        for label, _ in self._counts.most_common(1):
            for image, number, figure in self._regions:
                self._builder.add_box(image, number, figure.box, label, crowd=True)
        return self._builder.finish_by_name(self._labels, self._locate)
