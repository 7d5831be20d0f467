"""Reads the JSON that LabelMe, and the tools that descend from it, save for each image."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.files.json_files import image_side, read_json
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import check_count
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import IGNORED_REGION, Boxless, Shape, Size, as_points
from hvd_detect.data.formats.label_files import LabelFile, LabelFileReader
from hvd_detect.system.limits import MOST_TEXT_BYTES

_WITHOUT_A_BOX = ("point", "points", "line", "linestrip", "cuboid")


def _recognises(_: Path, start: str) -> bool:
    # Early versions put the image, which may be long, before the shapes.
    return '"shapes"' in start or '"imageData"' in start


def _parse(file: Path) -> LabelFile:
    """An entry is a list of shapes: polygons of one class and group are parts of one object."""
    content = read_json(file, limit=MOST_TEXT_BYTES)
    check_count(len(content["shapes"]), file)
    entries: dict[int, list[Any]] = {}  # by the number of the first shape
    first_of_group: dict[tuple[str, str], int] = {}
    for number, shape in enumerate(content["shapes"], 1):
        first = number
        if shape.get("group_id") is not None and _kind(shape) == "polygon":
            group = str(shape["label"]), str(shape["group_id"])
            first = first_of_group.setdefault(group, number)
        entries.setdefault(first, []).append(shape)
    size = image_side(content, "imageHeight"), image_side(content, "imageWidth")
    return LabelFile(list(entries.items()), size, image_name=str(content.get("imagePath") or ""))


def _kind(shape: Any) -> str:
    return str(shape.get("shape_type") or "polygon").strip().lower()


def _shape_of(parts: list[Any], size: Size) -> Shape | Boxless | None:
    first = parts[0]
    kind = _kind(first)
    name = drawn_shapes.class_name(first["label"])
    if name == "_background_":
        return None
    if name == "__ignore__":
        name = IGNORED_REGION
    if kind == "polygon":
        polygons = [as_points(part["points"], fewest=3) for part in parts]
        box = drawn_shapes.hull(np.concatenate(polygons))
        area = sum(map(drawn_shapes.polygon_area, polygons))
        return Shape(name, box, outline=[polygon.ravel() for polygon in polygons], area=area)
    if kind == "rectangle":
        return Shape(name, drawn_shapes.hull(as_points(first["points"], fewest=2)))
    if kind in ("rotation", "oriented_rectangle"):
        return drawn_shapes.quadrangle(name, as_points(first["points"], fewest=4))
    if kind == "circle":
        centre, on_rim = as_points(first["points"], fewest=2)[:2]
        radius = np.linalg.norm(on_rim - centre)
        return drawn_shapes.ellipse(name, centre, (radius, radius))
    if kind == "mask":
        pixels = drawn_shapes.png_pixels(base64.b64decode(first["mask"]), size)
        top_left = as_points(first["points"], fewest=1)[0]
        return drawn_shapes.bitmap(name, pixels, top_left, size)
    return drawn_shapes.boxless(kind, _WITHOUT_A_BOX)


LABELME = Format(
    "labelme",
    FilePerImage(".json", _recognises),
    LabelFileReader(_shape_of, _parse, entry_word="shape").read,
)
