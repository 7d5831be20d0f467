"""The generated `shapes` set: overlapping circles, squares and triangles on a textured ground."""

import io

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder

_CORNERS = {"circle": 48, "square": 4, "triangle": 3}
_IMAGES = {"train": 1000, "val": 100}
_HEIGHT, _WIDTH = 192, 256
_SMALLEST_RADIUS = 14
_LEAST_VISIBLE = 0.6
_KEYPOINTS, _EDGES = ("centre", "top", "left", "right", "bottom"), (0, 1, 0, 2, 0, 3, 0, 4)


def generate_shapes(split: str, count: int | None = None, keypoints: bool = False) -> Split:
    builder = SplitBuilder("shapes")
    for index in range(count or _IMAGES[split]):
        _generate(split, index, builder, keypoints)
    label_of_id = {str(label + 1): label for label in range(len(_CORNERS))}
    return builder.finish(tuple(_CORNERS), label_of_id, lambda *_: ("shapes", ""))


def _generate(split: str, index: int, builder: SplitBuilder, keypoints: bool) -> None:
    # RandomState's sequence is frozen, so a newer NumPy makes the same set.
    random = np.random.RandomState([list(_IMAGES).index(split), index])
    pixels = _ground(random)
    owner = np.zeros((_HEIGHT, _WIDTH), np.uint8)
    labels: list[int] = []
    full_areas: list[int] = []
    points: list[np.ndarray] = []
    for _ in range(random.randint(1, 7)):
        label = random.randint(len(_CORNERS))
        inside = _shape(random, list(_CORNERS.values())[label])
        visible = np.bincount(owner[~inside], minlength=len(labels) + 1)[1:]
        if (visible >= _LEAST_VISIBLE * np.array(full_areas)).all():
            labels.append(label)
            full_areas.append(inside.sum())
            points.append(_keypoints(inside) if keypoints else np.zeros(0))
            owner[inside] = len(labels)
            pixels[inside] = random.permutation([245, 30, random.randint(30, 245)])

    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=90)
    image = builder.add_image(f"shapes-{split}-{index:04d}", encoded.getvalue(), (_HEIGHT, _WIDTH))
    for number, label in enumerate(labels, 1):
        rle = coco_mask.encode(np.asfortranarray(owner == number))
        x, y, width, height = coco_mask.toBbox(rle)
        box, area = (x, y, x + width, y + height), float(coco_mask.area(rle))
        builder.add_box(image, number, box, label, area, outline=builder.outlines.add(rle))
        if keypoints:
            columns, rows = points[number - 1].astype(int).T
            marks = np.column_stack([points[number - 1], 1 + (owner[rows, columns] == number)])
            builder.add_keypoints(_KEYPOINTS, marks.ravel().tolist(), ("shapes", ""))
    builder.skeleton = builder.skeleton._replace(edges=_EDGES if keypoints else ())


def _keypoints(inside: np.ndarray) -> np.ndarray:
    """[5, 2]: a shape's centre, and where its rim lies straight up, left, right and down."""
    y, x = np.argwhere(inside).mean(axis=0) + 0.5
    across, down = np.flatnonzero(inside[int(y)]) + 0.5, np.flatnonzero(inside[:, int(x)]) + 0.5
    return np.array([(x, y), (x, down[0]), (across[0], y), (across[-1], y), (x, down[-1])])


def _ground(random: np.random.RandomState) -> np.ndarray:
    def noise(rows: int, span: int) -> np.ndarray:
        cells = Image.fromarray(random.randint(0, span, (rows, rows * 4 // 3, 3), np.uint8))
        return np.asarray(cells.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR))

    return 60 + noise(6, 80) + noise(48, 40)


def _shape(random: np.random.RandomState, corners: int) -> np.ndarray:
    radius = _SMALLEST_RADIUS * 4 ** random.uniform()
    centre = random.uniform(radius, _WIDTH - radius), random.uniform(radius, _HEIGHT - radius)
    canvas = Image.new("1", (_WIDTH, _HEIGHT))
    rotation = random.uniform(0, 360)
    ImageDraw.Draw(canvas).regular_polygon((centre, radius), corners, rotation, fill=1)
    return np.asarray(canvas)
