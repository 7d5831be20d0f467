"""Reads the JSON that LabelMe, and the tools that descend from it, save for each image."""

import base64
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.data.files.json_files import image_side, read_json
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import check_count
from hvd_detect.data.formats.drawn_shapes import REGION, Boxless, Shape, Size, as_points
from hvd_detect.data.formats.label_files import Format, Parsed, read_label_files
from hvd_detect.system.limits import MOST_TEXT_BYTES


def _recognises(_: Path, start: str) -> bool:
    # Early versions put the image, which may be long, before the shapes.
    return '"shapes"' in start or '"imageData"' in start


def _parse(file: Path) -> Parsed:
    """An entry is a list of shapes: polygons of one class and group are parts of one object."""
    content = read_json(file, limit=MOST_TEXT_BYTES)
    check_count(len(content["shapes"]), file)
    entries: dict[object, tuple[int, list[Any]]] = {}
    for number, shape in enumerate(content["shapes"], 1):
        is_part = shape.get("group_id") is not None and _kind(shape) == "polygon"
        key = (str(shape["label"]), str(shape["group_id"])) if is_part else number
        entries.setdefault(key, (number, []))[1].append(shape)
    size = image_side(content, "imageHeight"), image_side(content, "imageWidth")
    return Parsed(list(entries.values()), size, str(content.get("imagePath") or ""))


def _kind(shape: Any) -> str:
    return str(shape.get("shape_type") or "polygon").strip().lower()


def _figure(shapes: list[Any], size: Size) -> Shape | Boxless | None:
    shape, kind = shapes[0], _kind(shapes[0])
    if (name := drawn_shapes.class_name(shape["label"])) == "_background_":
        return None
    name = REGION if name == "__ignore__" else name
    if kind == "polygon":
        parts = [as_points(each["points"], 3) for each in shapes]
        box, area = (
            drawn_shapes.hull(np.concatenate(parts)),
            sum(map(drawn_shapes.polygon_area, parts)),
        )
        return Shape(name, box, [part.ravel() for part in parts], area)
    if kind == "rectangle":
        return Shape(name, drawn_shapes.hull(as_points(shape["points"], 2)))
    if kind in ("rotation", "oriented_rectangle"):
        return drawn_shapes.quadrangle(name, as_points(shape["points"], 4))
    if kind == "circle":
        centre, on_rim = as_points(shape["points"], 2)[:2]
        return drawn_shapes.ellipse(name, centre, [np.linalg.norm(on_rim - centre)] * 2)
    if kind == "mask":
        pixels = drawn_shapes.png_pixels(base64.b64decode(shape["mask"]), size)
        return drawn_shapes.bitmap(name, pixels, as_points(shape["points"], 1)[0], size)
    return drawn_shapes.boxless(kind, ("point", "points", "line", "linestrip", "cuboid"))


_read = partial(read_label_files, _parse, _figure, "shape")
LABELME = Format("labelme", ".json", _recognises, _read)
