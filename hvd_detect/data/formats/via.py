"""Reads the JSON of the VGG Image Annotator: the exports and projects of its versions 1 to 3."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_detect.data.discovery.set_files import FilePerSet, SetFiles
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import read_json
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
from hvd_detect.data.formats.listed_images import ListedImages, names_in_address
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_TABLE_BYTES

# The user names the attributes. Of several, the earliest of these holds the class.
_CLASS_ATTRIBUTES = ("class", "label", "category", "categorie", "object", "type", "name")
# What VIA's own templates fill in where the user has chosen nothing.
_UNFILLED = ("unknown", "not_defined", "undefined")
# Version 3 numbers the kinds of shapes, and lists their values in this order.
_SHAPES_OF_VERSION_3 = {
    1: ("point",),
    2: ("rect", "x", "y", "width", "height"),
    3: ("circle", "cx", "cy", "r"),
    4: ("ellipse", "cx", "cy", "rx", "ry"),
    5: ("line",),
    6: ("polyline",),
    7: ("polygon",),
    8: ("extreme_rectangle",),
    9: ("extreme_circle",),
}
_LARGEST_GAP = 0.1  # between the ends of a polyline that outlines an object, of its diagonal


class _Region(NamedTuple):
    shape: Any  # as version 2 has its shape_attributes
    attributes: dict[str, list[str]]  # the values of each that has any


def _recognises(_: Path, start: str) -> bool:
    if '"_via_img_metadata"' in start or '"vid_list"' in start or '"fid_list"' in start:
        return True
    has_own_keys = re.search('"(shape_attributes|file_attributes|fileref)"', start)
    return '"filename"' in start and bool(has_own_keys)


def _read(found: SetFiles, reading: ReadOptions) -> Split:
    images = ListedImages(found, reading)
    for file in found.files:
        with images.reading(file):
            content = read_json(file, limit=MOST_TABLE_BYTES)
            if "view" in content and "metadata" in content:
                _add_version_3(content, file, images)
            else:
                _add_version_1_or_2(content, file, images)
    for entry, regions, _ in images.by_picture.values():
        if not regions:
            text = "has no regions, and is taught as background. If it has objects, remove it."
            images.builder.warn(*entry, text, kind="image without regions, as background")
    return images.finish(partial(_shape_of, _class_attribute(images)))


def _add_version_1_or_2(content: Any, file: Path, images: ListedImages) -> None:
    """A project holds what an export does, and the attributes' options."""
    options = {}
    if "_via_img_metadata" in content:
        for name, attribute in (content.get("_via_attributes") or {}).get("region", {}).items():
            # An option has an id and a description. Only a number needs the second.
            described = (attribute.get("options") or {}).items()
            options[name] = {id: text for id, text in described if id.isdigit()}
        content = content["_via_img_metadata"]
    for number, listed in images.builder.until_hopeless(enumerate(_values(content), 1), file):
        with images.reading(file, f"image {number}") as entry:
            names = names_in_address(listed["filename"])
            regions = [
                _Region(each["shape_attributes"], _filled(each.get("region_attributes"), options))
                for each in _values(listed.get("regions") or [])
                if each  # a deleted region may leave a null
            ]
            images.add(entry._replace(place=f"image {number} ({names[0]})"), names, regions)


def _values(collection: Any) -> list[Any]:
    """Version 1 has objects with numbers for keys, where version 2 has lists."""
    return list(collection.values() if isinstance(collection, dict) else collection)


def _filled(attributes: Any, options: dict[str, Any]) -> dict[str, list[str]]:
    filled = {}
    for name, value in (attributes or {}).items():
        if isinstance(value, dict):  # checkboxes
            value = [id for id, is_ticked in value.items() if is_ticked]
        elif not isinstance(value, list):
            value = [value]
        ids = [str(id).strip() for id in value if id is not None]
        texts = [str(options.get(name, {}).get(id) or id) for id in ids if id]
        if texts:
            filled[name] = texts
    return filled


def _add_version_3(content: Any, file: Path, images: ListedImages) -> None:
    """A view shows a file, and each entry of the metadata belongs to a view."""
    attributes = content.get("attribute") or {}
    by_view = defaultdict(list)
    for each in content["metadata"].values():
        if each.get("xy"):  # otherwise it describes the whole image
            by_view[str(each["vid"])].append(each)
    for id, view in images.builder.until_hopeless(content["view"].items(), file):
        with images.reading(file, f"view {id}") as entry:
            if len(view["fid_list"]) != 1 or any(each.get("z") for each in by_view[id]):
                raise ValueError("it shows a video or a pair of images. Label single images.")
            listed = content["file"][str(view["fid_list"][0])]
            names = names_in_address(listed["fname"])
            regions = [
                _Region(_shape_of_version_3(each["xy"]), dict(_named_values(each, attributes)))
                for each in by_view[id]
            ]
            images.add(entry._replace(place=f"view {id} ({names[0]})"), names, regions)


def _shape_of_version_3(values: Any) -> dict[str, Any]:
    kind, *numbers = values
    name, *keys = _SHAPES_OF_VERSION_3.get(int(kind), (str(kind),))
    if keys:
        return {"name": name} | dict(zip(keys, numbers, strict=False))
    return {"name": name, "all_points_x": numbers[::2], "all_points_y": numbers[1::2]}


def _named_values(region: Any, attributes: Any) -> Iterator[tuple[str, list[str]]]:
    for id, value in (region.get("av") or {}).items():
        attribute = attributes.get(id) or {}
        name = str(attribute.get("aname", id))
        options = attribute.get("options") or {}
        chosen = str(value).split(",") if options else value
        yield from _filled({name: chosen}, {name: options}).items()


def _class_attribute(images: ListedImages) -> str | None:
    """Returns the attribute that holds the class, or None if no region has any."""
    builder = images.builder
    filled = Counter[str]()
    for region in images.objects:
        for name, values in region.attributes.items():
            filled[name] += values[0] not in _UNFILLED
    if not filled:
        if images.objects:
            images.warn_of_no_classes()
        return None
    if len(filled) == 1:
        return next(iter(filled))
    listed = ", ".join(f'"{name}"' for name in list(filled)[:8])
    ranks = {name: rank for name in filled if (rank := _rank(name)) is not None}
    if not ranks:
        text = f'its regions have the attributes {listed}. Name the one with the class "class".'
        raise DataError(builder.source, "", text)
    # A plain "class" wins even where some regions lack it, which are then errors.
    chosen = min(ranks, key=lambda name: (ranks[name] > 0, -filled[name], ranks[name]))
    if ranks[chosen] > 0:
        text = f'of {listed}, "{chosen}" gives the classes. To choose another, name it "class".'
        builder.warn(builder.source, "", text)
    return chosen


def _rank(attribute: str) -> int | None:
    """Returns the place among `_CLASS_ATTRIBUTES` of a name such as "Labels" or "class_name"."""
    words = re.findall("[a-z]+", attribute.lower())
    for rank, known in enumerate(_CLASS_ATTRIBUTES):
        if {known, f"{known}s", f"{known}es", f"{known}name"}.intersection(words):
            return rank
    return None


def _class_of(region: _Region, attribute: str | None) -> str:
    if attribute is None:
        return ONLY_CLASS
    values = region.attributes.get(attribute, [])
    if len(values) != 1:
        raise ValueError(f'it has {len(values)} values of "{attribute}". Give it one class.')
    return drawn_shapes.class_name(values[0])


def _shape_of(attribute: str | None, region: _Region, _: Size) -> Shape | Boxless:
    shape = region.shape
    kind = str(shape["name"]).strip().lower()
    if kind in ("point", "line") or (kind == "polyline" and not _is_closed(_points(shape, 1))):
        return Boxless(kind)
    name = _class_of(region, attribute)
    if kind == "rect":
        x, y, width, height = numbers_of(shape, "x", "y", "width", "height")
        return Shape(name, (x, y, x + width, y + height))
    if kind in ("polygon", "polyline"):
        return drawn_shapes.polygon(name, _points(shape, fewest=3))
    if kind == "circle":
        x, y, radius = numbers_of(shape, "cx", "cy", "r")
        return drawn_shapes.ellipse(name, (x, y), (radius, radius))
    if kind == "ellipse":
        x, y, *radii, radians = numbers_of({"theta": 0} | shape, "cx", "cy", "rx", "ry", "theta")
        return drawn_shapes.ellipse(name, (x, y), radii, math.degrees(radians))
    if kind == "extreme_rectangle":
        return Shape(name, drawn_shapes.hull(_points(shape, fewest=2)))
    if kind == "extreme_circle":
        return _circle_through(name, _points(shape, fewest=3))
    return drawn_shapes.boxless(kind, known=())


def _points(shape: Any, fewest: int) -> np.ndarray:
    """Returns [points, 2]."""
    x, y = shape["all_points_x"], shape["all_points_y"]
    if len(x) != len(y):
        raise ValueError(f"it has {len(x)} values of x, and {len(y)} of y.")
    return as_points(list(zip(x, y, strict=True)), fewest)


def _is_closed(points: np.ndarray) -> bool:
    """Whether a polyline [points, 2] ends where it began, as many draw an object's outline."""
    gap = np.linalg.norm(points[-1] - points[0])
    diagonal = np.linalg.norm(np.ptp(points, axis=0))
    return len(points) > 3 and bool(gap <= _LARGEST_GAP * diagonal)


def _circle_through(name: str, points: np.ndarray) -> Shape:
    """points: [3, 2], on the rim."""
    first = points[0]
    others = points[1:3] - first
    if abs(np.linalg.det(others)) < 1e-6:
        raise ValueError("its three points lie on a line, so they give no circle.")
    to_centre = np.linalg.solve(2 * others, (others**2).sum(axis=1))
    radius = np.linalg.norm(to_centre)
    return drawn_shapes.ellipse(name, first + to_centre, (radius, radius))


VIA = Format("via", FilePerSet((".json",), _recognises), _read, gives_sizes=False)
