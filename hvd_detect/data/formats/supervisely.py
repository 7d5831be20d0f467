"""Reads Supervisely's projects, with DATASET/ann/NAME.jpg.json for DATASET/img/NAME.jpg."""

import base64
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.data.files.json_files import image_side, read_json
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import check_count
from hvd_detect.data.formats.drawn_shapes import Boxless, Shape, Size, as_points
from hvd_detect.data.formats.label_files import Format, Parsed, read_label_files
from hvd_detect.system.limits import MOST_TEXT_BYTES


def _recognises(_: Path, start: str) -> bool:
    return '"objects"' in start and ('"classTitle"' in start or '"size"' in start)


def _parse(file: Path) -> Parsed:
    content = read_json(file, limit=MOST_TEXT_BYTES)
    # Counted here too, since numbering millions of entries would take gigabytes.
    check_count(len(content["objects"]), file)
    size = image_side(content["size"], "height"), image_side(content["size"], "width")
    return Parsed(list(enumerate(content["objects"], 1)), size)


def _figure(entry: Any, size: Size) -> Shape | Boxless:
    name, kind = (
        drawn_shapes.class_name(entry["classTitle"]),
        str(entry.get("geometryType") or "").strip().lower(),
    )
    if entry.get("bitmap"):
        pixels = drawn_shapes.png_pixels(_unpacked(entry["bitmap"]["data"]), size)
        return drawn_shapes.bitmap(name, pixels, entry["bitmap"]["origin"], size)
    if kind not in ("", "rectangle", "polygon"):
        return drawn_shapes.boxless(
            kind, ("point", "line", "polyline", "graph", "cuboid", "cuboid_2d")
        )
    # Early exports name no geometry.
    points = as_points(entry["points"]["exterior"], 2 if kind else 1)
    if len(points) < 3 or kind == "rectangle":
        return Shape(name, drawn_shapes.hull(points)) if len(points) > 1 else Boxless("point")
    holes = [as_points(each, 3) for each in entry["points"].get("interior") or ()]
    area = drawn_shapes.polygon_area(points) - sum(map(drawn_shapes.polygon_area, holes))
    # One line goes round each hole and back, since what it encloses twice is left empty.
    detours = [part for hole in holes for part in (points[:1], hole, hole[:1], points[:1])]
    return Shape(
        name, drawn_shapes.hull(points), [np.concatenate([points, *detours]).ravel()], area
    )


def _unpacked(text: str) -> bytes:
    content = base64.b64decode(text)
    if content.startswith(b"\x89PNG"):
        return content
    try:
        return zlib.decompressobj().decompress(content, MOST_TEXT_BYTES)
    except zlib.error as error:
        raise ValueError("its bitmap is damaged.") from error


_read = partial(read_label_files, _parse, _figure, "object")
SUPERVISELY = Format("supervisely", ".json", _recognises, _read)
