"""Reads Label Studio's own JSON and its JSON-MIN, whose coordinates are percentages."""

import base64
import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, suffix_of
from hvd_detect.data.discovery.set_files import FilePerSet, SetFiles
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import image_side, read_json
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import (
    ONLY_CLASS,
    Boxless,
    Shape,
    Size,
    as_points,
    numbers_of,
)
from hvd_detect.data.formats.listed_images import Entry, ListedImages, names_in_address
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.system.limits import MOST_PIXELS, MOST_TABLE_BYTES

# A region is the `value` of a result, together with its image's size.
Region = dict[str, Any]

_OWN_KEYS = re.compile(
    r'"((rectangle|polygon|ellipse|brush|bitmask)labels|original_width|was_cancelled)"', re.I
)
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12})?-")
_SIZE_KEYS = ("original_height", "original_width")
_SHAPE_KEYS = ("x", "y", "width", "height", "points", "rle", "imageDataURL", "vertices", "sequence")
_CHANNELS = 4  # of a brush's picture, whose last is the opacity


class _Annotation(NamedTuple):
    """One person's labels of a task."""

    regions: list[Region]
    is_ground_truth: bool
    saved_at: str


def _recognises(_: Path, start: str) -> bool:
    is_list = start.lstrip().startswith("[")
    is_one_task = all(key in start for key in ('"data"', '"result"', '"value"'))
    return (is_list or is_one_task) and bool(_OWN_KEYS.search(start))


def _read(found: SetFiles, reading: ReadOptions) -> Split:
    images = ListedImages(found, reading)
    images.read_entries(_tasks_in, "task", partial(_add_task, images=images))
    has_classes = any(map(_classes_of, images.objects))
    if images.objects and not has_classes:
        images.warn_of_no_classes()
    return images.finish(partial(_shape_of, has_classes))


def _tasks_in(file: Path) -> list[tuple[Any, list[Any]]]:
    """Returns each task's id and its rows. JSON-MIN has a row for each of a task's annotations."""
    content = read_json(file, limit=MOST_TABLE_BYTES)
    tasks = []
    rows_by_id: dict[str, list[Any]] = defaultdict(list)
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        id = row.get("id", number)
        rows = rows_by_id[str(id)] if "annotation_id" in row else []
        if not rows:
            tasks.append((id, rows))
        rows.append(row)
    return tasks


def _add_task(rows: list[Any], entry: Entry, images: ListedImages) -> None:
    task = rows[0]
    if isinstance(task.get("data"), dict):
        names = _image_names(task["data"])
        annotations = _annotations_of(task)
    else:
        names = _image_names(task)
        annotations = list(filter(None, map(_annotation_in_row, rows)))
    if not annotations:
        drafted = "has only predictions, which nobody has accepted"
        images.leave_out(entry, drafted if task.get("predictions") else "is skipped or not done")
        return
    if len(annotations) > 1:
        text = "has several annotations. Its ground truth is read, or else the latest."
        images.builder.warn(
            *entry, text, kind="task with several annotations, read from the latest"
        )
    # Of equals, the later one in the file wins.
    chosen = max(reversed(annotations), key=lambda each: (each.is_ground_truth, each.saved_at))
    sizes = [[image_side(region, key) for key in _SIZE_KEYS] for region in chosen.regions]
    height, width = next(filter(all, sizes), (0, 0))
    images.add(entry, names, chosen.regions, (height, width))


def _image_names(data: dict[str, Any]) -> list[str]:
    """Returns the image's path as it was served, and as it was before its upload."""
    paths = {key: _path_of(value) for key, value in data.items() if _is_text(value)}
    pictures = [path for path in paths.values() if suffix_of(path) in IMAGE_SUFFIXES]
    if "image" in paths:
        pictures = [paths["image"]]
    if len(pictures) != 1:
        raise ValueError(f'it names {len(pictures)} images. Give one, under the key "image".')
    folder, slash, name = pictures[0].rpartition("/")
    if prefix := _UPLOAD_PREFIX.match(name):
        return [pictures[0], folder + slash + name[prefix.end() :]]
    return pictures


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _path_of(address: str) -> str:
    """Label Studio serves a local file, or one in a bucket, under a query that names it."""
    if "?" in address:
        query = parse_qs(urlsplit(address).query.replace("+", "%2B"))
        if "d" in query:
            return query["d"][0]
        if "fileuri" in query:
            address = base64.urlsafe_b64decode(query["fileuri"][0]).decode()
    if address.startswith("/data/upload/"):
        return unquote(address).removeprefix("/data/")
    return names_in_address(address)[0]


def _annotations_of(task: Any) -> list[_Annotation]:
    """Returns a task's annotations, without those that were cancelled."""
    annotations = []
    # Early versions call them completions.
    for each in task.get("annotations") or task.get("completions") or ():
        if not (each.get("was_cancelled") or each.get("skipped")):
            regions = _regions_of(each["result"] or ())
            annotations.append(
                _Annotation(regions, bool(each.get("ground_truth")), _saved_at(each))
            )
    return annotations


def _regions_of(results: Any) -> list[Region]:
    """A region's shape and its class may be two results, which then share an id."""
    regions: list[Region] = []
    by_id: dict[str, Region] = {}
    for result in results:
        value = result.get("value") or {}  # a relation has none
        earlier = by_id.get(str(result.get("id")))
        if earlier is not None and _geometry(value) in ({}, _geometry(earlier)):
            earlier.update(value | earlier)
            continue
        regions.append({key: result.get(key) for key in _SIZE_KEYS} | value)
        if result.get("id"):
            by_id[str(result["id"])] = regions[-1]
    # What has no shape describes the whole image.
    return list(filter(_geometry, regions))


def _annotation_in_row(row: Any) -> _Annotation | None:
    """JSON-MIN has a list of regions under the name of each of the project's controls."""
    lists = [value for value in row.values() if isinstance(value, list)]
    regions = [each for items in lists for each in items if isinstance(each, dict)]
    regions = list(filter(_geometry, regions))
    if not regions and row.get("annotation_id") in (None, ""):
        return None
    # A shape is listed again under the control that gives its class.
    classified = {repr(_geometry(region)) for region in regions if _classes_of(region)}
    regions = [
        each for each in regions if _classes_of(each) or repr(_geometry(each)) not in classified
    ]
    return _Annotation(regions, is_ground_truth=False, saved_at=_saved_at(row))


def _saved_at(annotation: Any) -> str:
    return str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _geometry(region: Region) -> dict[str, Any]:
    return {key: region[key] for key in _SHAPE_KEYS if key in region}


def _classes_of(region: Region) -> list[Any]:
    """The classes are under a key such as rectanglelabels, or else are the region's choices."""
    keys = [key for key in region if key.lower().endswith("labels")]
    classes: Any = next(filter(None, map(region.get, [*keys, "choices"])), [])
    return classes if isinstance(classes, list) else [classes]


def _shape_of(has_classes: bool, region: Region, size: Size) -> Shape | Boxless:
    if "sequence" in region:
        raise ValueError("it is a track in a video. Label the video's frames as images.")
    if "x" in region and not region.keys() & {"height", "radiusX"}:
        return Boxless("point")
    classes = _classes_of(region) if has_classes else [ONLY_CLASS]
    if len(classes) != 1:
        raise ValueError(f"it has {len(classes)} classes. Give it one.")
    name = drawn_shapes.class_name(classes[0])
    height, width = size
    per_cent = np.array([width, height]) / 100
    if "rle" in region:
        return drawn_shapes.bitmap(name, _brushed_pixels(region["rle"], size), (0, 0), size)
    if "imageDataURL" in region:
        png = base64.b64decode(region["imageDataURL"].partition(",")[2])
        return drawn_shapes.bitmap(name, drawn_shapes.png_pixels(png, size), (0, 0), size)
    if "points" in region:
        points = as_points(region["points"], fewest=3) * per_cent
        return drawn_shapes.polygon(name, points.round(2))
    if "vertices" in region:
        return drawn_shapes.boxless("vector", known=())
    position = numbers_of(region, "x", "y") * per_cent
    [degrees] = numbers_of({"rotation": region.get("rotation") or 0}, "rotation")
    if "radiusX" in region:
        radii = numbers_of(region, "radiusX", "radiusY") * per_cent
        return drawn_shapes.ellipse(name, position, radii, degrees)
    return _rectangle(name, position, numbers_of(region, "width", "height") * per_cent, degrees)


def _rectangle(name: str, corner: np.ndarray, sides: np.ndarray, degrees: float) -> Shape:
    """corner, sides: [2], in pixels. The box is rotated clockwise about that top left corner."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    upright = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * sides
    corners = (corner + upright @ [[cos, sin], [-sin, cos]]).round(2)
    return Shape(name, drawn_shapes.hull(corners), was_rotated=degrees % 180 != 0)


def _brushed_pixels(packed: Any, size: Size) -> np.ndarray:
    """Unpacks the runs of a brush's RGBA picture. Returns [height, width] of bool."""
    height, width = size
    if not isinstance(packed, list):
        raise ValueError("its rle must be a list of bytes.")
    bits = _Bits(bytes(packed))
    count = bits.take(32)
    if count != height * width * _CHANNELS or height * width > MOST_PIXELS:
        raise ValueError(f"its brush mask does not fill {width} x {height} px.")
    value_bits = bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    pixels = np.zeros(height * width, bool)
    position = 0
    while position < count:
        is_repeated = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        for step in [length] if is_repeated else [1] * length:
            if bits.take(value_bits):
                # These are the pixels whose opacity lies within the run.
                pixels[position // _CHANNELS : (position + step) // _CHANNELS] = True
            position += step
    return pixels.reshape(height, width)


class _Bits:
    """Reads numbers of any length from bytes, with the highest bit first."""

    def __init__(self, content: bytes) -> None:
        self._digits = "".join(f"{byte:08b}" for byte in content)
        self._position = 0

    def take(self, count: int) -> int:
        digits = self._digits[self._position : self._position + count]
        if len(digits) < count:
            raise ValueError("its brush mask is cut short.")
        self._position += count
        return int(digits, 2)


LABEL_STUDIO = Format("label_studio", FilePerSet((".json",), _recognises), _read)
