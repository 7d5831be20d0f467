"""Reads COCO instance files."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import ImageFinder
from hvd_detect.data.formats.json_files import (
    ENTRY_FAULTS,
    corners,
    entry_error,
    identifier,
    read_json,
    reading,
)
from hvd_detect.data.images import upright_size
from hvd_detect.data.outline_store import NO_OUTLINE
from hvd_detect.data.outlines import read_outline
from hvd_detect.data.problems import DataError
from hvd_detect.data.text_files import flag, number


def read_coco(path: Path) -> Split:
    builder = SplitBuilder(path)
    builder.made_from.append(path)

    def store_polygons(entry: dict[str, Any]) -> dict[str, Any]:
        """Packs polygons as the parser goes, since COCO's would take 2 GB as Python floats."""
        if "segmentation" in entry and (key := builder.outlines.add_sound(entry["segmentation"])):
            entry["segmentation"] = key
        return entry

    content = read_json(path, store_polygons)
    for key in ("images", "categories", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise DataError(path, "", f'is not a COCO annotation file: it has no "{key}" list.')
    classes, label_of_id = _read_categories(path, content["categories"])
    images = _read_images(path, content["images"], builder)
    for index, entry in enumerate(content["annotations"]):
        try:
            _read_annotation(entry, index, images, label_of_id, builder)
        except ENTRY_FAULTS as error:
            builder.problems.append(entry_error(path, "annotation", index, error).problem)
    return builder.finish(classes, label_of_id, lambda _, n: (str(path), f"annotation {n + 1}"))


def _read_annotation(
    entry: Any,
    index: int,
    images: dict[str, int | None],
    label_of_id: dict[str, int],
    builder: SplitBuilder,
) -> None:
    image_id, category = identifier(entry["image_id"]), identifier(entry["category_id"])
    if image_id not in images:
        raise ValueError(f'image {image_id} is not listed in "images"')
    if category not in label_of_id:
        raise ValueError(f'category {category} is not listed in "categories"')
    if (image := images[image_id]) is None:
        return
    box, area = corners(entry["bbox"]), float(entry.get("area") or 0)
    crowd, difficult = _flag(entry, "iscrowd"), _flag(entry, "difficult")
    outline = entry.get("segmentation") or NO_OUTLINE
    if type(outline) is not tuple:
        try:
            outline = builder.outlines.add(read_outline(outline, builder.sizes[image]))
        except ENTRY_FAULTS as error:
            problem = entry_error(builder.source, "annotation", index, error).problem
            builder.problems.append(problem._replace(severity="mask"))
            outline = NO_OUTLINE
    area = area if math.isfinite(area) else 0.0
    builder.add_box(image, index, box, label_of_id[category], area, crowd, difficult, outline)


def _side(entry: dict[str, Any], key: str) -> int:
    value = entry.get(key) or 0
    return value if type(value) is int else int(number(str(value), key))


def _flag(entry: dict[str, Any], key: str) -> bool:
    if not (value := entry.get(key)):
        return False
    return flag(value, key) if type(value) is str else bool(int(value))


def _in_order(ids: Iterable[str]) -> list[str]:
    """A sort key for ids: by length first, which puts numbers in their order."""
    return sorted(ids, key=lambda each: (len(each), each))


def _read_categories(path: Path, entries: list[Any]) -> tuple[tuple[str, ...], dict[str, int]]:
    names: dict[str, str] = {}
    for index, entry in enumerate(entries):
        with reading(path, "category", index):
            category, name = identifier(entry["id"]), str(entry["name"]).strip()
            if entry["name"] is None or not name:
                raise ValueError("its name is empty")
            if names.setdefault(category, name) != name:
                raise ValueError(f'id {category} is both "{names[category]}" and "{name}"')
    labels: dict[str, int] = {}
    label_of_id = {each: labels.setdefault(names[each], len(labels)) for each in _in_order(names)}
    return tuple(labels), label_of_id


def _read_images(path: Path, entries: list[Any], builder: SplitBuilder) -> dict[str, int | None]:
    """Each id's index, or None for a faulty image."""
    listed: dict[str, tuple[str, tuple[int, int]] | None] = {}
    split = path.stem.removeprefix("instances_")
    finder = ImageFinder(path, (split, f"images/{split}", "", "images", "data", "JPEGImages"))
    for index, entry in enumerate(entries):
        with builder.noting_errors(), reading(path, "image", index):
            if (image_id := identifier(entry["id"])) in listed:
                raise ValueError(f"id {image_id} belongs to an earlier image too")
            listed[image_id] = None
            file = finder.find(entry["file_name"])
            size = _side(entry, "height"), _side(entry, "width")
            if min(size) <= 0:
                builder.made_from.append(file)
                size = upright_size(file)
            listed[image_id] = file, size
    builder.made_from += finder.searched
    images: dict[str, int | None] = dict.fromkeys(listed)
    # pycocotools breaks ties between scores by image id, and our scores must match its own.
    for image_id in _in_order(listed):
        if image := listed[image_id]:
            with builder.noting_errors():
                images[image_id] = builder.add_image(image_id, *image)
    return images
