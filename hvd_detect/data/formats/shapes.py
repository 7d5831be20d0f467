"""The generated `shapes` set: overlapping circles, squares and triangles on a textured ground."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder

_CORNERS = {"circle": 48, "square": 4, "triangle": 3}  # of each class's regular polygon
_CLASSES = tuple(_CORNERS)
_IMAGES = {"train": 1000, "val": 100}
_HEIGHT, _WIDTH = 192, 256
_SMALLEST_RADIUS = 14
_LEAST_VISIBLE = 0.6  # the fraction of a shape that later ones leave uncovered
_KEYPOINTS = ("centre", "top", "left", "right", "bottom")
_EDGES = (0, 1, 0, 2, 0, 3, 0, 4)  # from the centre to each other keypoint


class _Drawn(NamedTuple):
    label: int
    inside: np.ndarray  # [height, width] of bool, with the parts that later shapes cover
    area: int


@cache
def generate_shapes(split: str, count: int | None = None, keypoints: bool = False) -> Split:
    builder = SplitBuilder("shapes")
    for index in range(count or _IMAGES[split]):
        _add_image(split, index, builder, keypoints)
    if keypoints:
        builder.skeleton = builder.skeleton._replace(edges=_EDGES)
    label_of_id = {str(label + 1): label for label in range(len(_CLASSES))}
    return builder.finish(_CLASSES, label_of_id, lambda *_: ("shapes", ""))


def _add_image(split: str, index: int, builder: SplitBuilder, keypoints: bool) -> None:
    # RandomState's sequence is frozen, so a newer NumPy makes the same set.
    random = np.random.RandomState([list(_IMAGES).index(split), index])
    pixels = _ground(random)
    shapes, owner = _draw_shapes(random, pixels)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=90)
    image = builder.add_image(f"shapes-{split}-{index:04d}", encoded.getvalue(), (_HEIGHT, _WIDTH))
    for number, shape in enumerate(shapes, 1):
        visible = owner == number
        rle = coco_mask.encode(np.asfortranarray(visible))
        x, y, width, height = coco_mask.toBbox(rle)
        builder.add_box(
            image,
            number,
            (x, y, x + width, y + height),
            shape.label,
            area=float(coco_mask.area(rle)),
            outline=builder.outlines.add(rle),
        )
        if keypoints:
            points = _keypoints(shape.inside, visible)
            builder.add_keypoints(_KEYPOINTS, points.ravel().tolist(), ("shapes", ""))


def _draw_shapes(
    random: np.random.RandomState, pixels: np.ndarray
) -> tuple[list[_Drawn], np.ndarray]:
    """Draws on pixels [height, width, 3].

    Returns the shapes, and [height, width] with the number of the one on top, or 0 for the ground.
    """
    shapes: list[_Drawn] = []
    owner = np.zeros((_HEIGHT, _WIDTH), np.uint8)
    for _ in range(random.randint(1, 7)):
        label = random.randint(len(_CLASSES))
        inside = _regular_polygon(random, _CORNERS[_CLASSES[label]])
        left_visible = np.bincount(owner[~inside], minlength=len(shapes) + 1)[1:]
        whole_areas = np.array([shape.area for shape in shapes])
        if (left_visible >= _LEAST_VISIBLE * whole_areas).all():
            shapes.append(_Drawn(label, inside, area=inside.sum()))
            owner[inside] = len(shapes)
            pixels[inside] = random.permutation([245, 30, random.randint(30, 245)])
    return shapes, owner


def _keypoints(inside: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Returns [5, 3]: a shape's centre, and where its rim lies straight up, left, right and down.

    inside, visible: [height, width] of bool.
    """
    y, x = np.argwhere(inside).mean(axis=0) + 0.5
    across = np.flatnonzero(inside[int(y)]) + 0.5
    down = np.flatnonzero(inside[:, int(x)]) + 0.5
    points = np.array([(x, y), (x, down[0]), (across[0], y), (across[-1], y), (x, down[-1])])
    columns, rows = points.astype(int).T
    visibility = np.where(visible[rows, columns], 2, 1)
    return np.column_stack([points, visibility])


def _ground(random: np.random.RandomState) -> np.ndarray:
    """Returns [height, width, 3] of coarse and fine noise."""

    def noise(rows: int, span: int) -> np.ndarray:
        cells = Image.fromarray(random.randint(0, span, (rows, rows * 4 // 3, 3), np.uint8))
        return np.asarray(cells.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR))

    return 60 + noise(rows=6, span=80) + noise(rows=48, span=40)


def _regular_polygon(random: np.random.RandomState, corners: int) -> np.ndarray:
    """Returns [height, width] of bool, for a polygon of random size, place and rotation."""
    radius = _SMALLEST_RADIUS * 4 ** random.uniform()
    centre = random.uniform(radius, _WIDTH - radius), random.uniform(radius, _HEIGHT - radius)
    canvas = Image.new("1", (_WIDTH, _HEIGHT))
    rotation = random.uniform(0, 360)
    ImageDraw.Draw(canvas).regular_polygon((centre, radius), corners, rotation, fill=1)
    return np.asarray(canvas)
