"""Reads Supervisely's projects, with DATASET/ann/NAME.jpg.json for DATASET/img/NAME.jpg."""

import base64
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.files.json_files import image_side, read_json
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import check_count
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import Boxless, Shape, Size, as_points
from hvd_detect.data.formats.label_files import LabelFile, LabelFileReader
from hvd_detect.system.limits import MOST_TEXT_BYTES

_WITHOUT_A_BOX = ("point", "line", "polyline", "graph", "cuboid", "cuboid_2d")


def _recognises(_: Path, start: str) -> bool:
    return '"objects"' in start and ('"classTitle"' in start or '"size"' in start)


def _parse(file: Path) -> LabelFile:
    content = read_json(file, limit=MOST_TEXT_BYTES)
    # The entries are counted first, since numbering millions of them would take gigabytes.
    check_count(len(content["objects"]), file)
    size = image_side(content["size"], "height"), image_side(content["size"], "width")
    return LabelFile(list(enumerate(content["objects"], 1)), size)


def _shape_of(entry: Any, size: Size) -> Shape | Boxless:
    name = drawn_shapes.class_name(entry["classTitle"])
    kind = str(entry.get("geometryType") or "").strip().lower()
    if entry.get("bitmap"):
        pixels = drawn_shapes.png_pixels(_unpacked(entry["bitmap"]["data"]), size)
        return drawn_shapes.bitmap(name, pixels, entry["bitmap"]["origin"], size)
    if kind not in ("", "rectangle", "polygon"):
        return drawn_shapes.boxless(kind, _WITHOUT_A_BOX)
    # Early exports name no geometry, so the number of points decides.
    points = as_points(entry["points"]["exterior"], fewest=2 if kind else 1)
    if len(points) == 1:
        return Boxless("point")
    if len(points) == 2 or kind == "rectangle":
        return Shape(name, drawn_shapes.hull(points))
    holes = [as_points(hole, fewest=3) for hole in entry["points"].get("interior") or ()]
    return _polygon_with_holes(name, points, holes)


def _polygon_with_holes(name: str, rim: np.ndarray, holes: list[np.ndarray]) -> Shape:
    """rim, and each hole: [points, 2]."""
    area = drawn_shapes.polygon_area(rim) - sum(map(drawn_shapes.polygon_area, holes))
    # One line goes round each hole and back, since what it encloses twice is left empty.
    line = [rim]
    for hole in holes:
        line += [rim[:1], hole, hole[:1], rim[:1]]
    return Shape(name, drawn_shapes.hull(rim), outline=[np.concatenate(line).ravel()], area=area)


def _unpacked(text: str) -> bytes:
    """Returns a bitmap's PNG, which is in base64 and usually compressed once more."""
    content = base64.b64decode(text)
    if content.startswith(b"\x89PNG"):
        return content
    try:
        return zlib.decompressobj().decompress(content, MOST_TEXT_BYTES)
    except zlib.error as error:
        raise ValueError("its bitmap is damaged.") from error


SUPERVISELY = Format(
    "supervisely",
    FilePerImage(".json", _recognises),
    LabelFileReader(_shape_of, _parse, entry_word="object").read,
)
