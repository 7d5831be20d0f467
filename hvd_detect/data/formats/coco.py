"""Reads COCO instance files."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd_detect.data.discovery.image_files import ImageFinder
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import (
    ENTRY_FAULTS,
    at_entry,
    corners,
    entry_error,
    identifier,
    image_side,
    read_json,
)
from hvd_detect.data.files.text_files import as_unicode, flag, number
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.drawn_shapes import rotated, rotation_notice
from hvd_detect.data.formats.reading import USUAL, ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.keypoints import numbered
from hvd_detect.data.outline_store import NO_OUTLINE
from hvd_detect.data.outlines import read_outline
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.system.limits import MOST_KEYPOINTS

KEYPOINT_FILES = "person_keypoints_"
BRUSHED = "mask marked as a crowd, which only data.crowds=learn learns"


def read_coco(path: Path, reading: ReadOptions = USUAL) -> Split:
    builder = SplitBuilder(path, reading.exif)
    builder.keeps_repeats = True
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
    keypoint_names = _read_skeletons(path, content["categories"], builder)
    for index, entry in enumerate(content["annotations"]):
        try:
            is_box = _read_annotation(entry, index, images, label_of_id, builder)
            if is_box and entry.get("keypoints"):
                _read_keypoints(entry, index, keypoint_names, builder)
        except ENTRY_FAULTS as error:
            builder.note(entry_error(path, "annotation", index, error))
    split = builder.finish(classes, label_of_id, lambda _, n: (str(path), f"annotation {n + 1}"))
    # Roboflow lists the dataset itself as the first category, and as the others' parent.
    pairs = ((each.get("supercategory"), each["name"]) for each in content["categories"])
    above = {str(parent) for parent, name in pairs if parent != name}
    counts = zip(split.classes, split.class_counts.tolist(), strict=True)
    return replace(split, parents=tuple(name for name, n in counts if name in above and not n))


def _read_annotation(
    entry: Any,
    index: int,
    images: dict[str, int | None],
    label_of_id: dict[str, int],
    builder: SplitBuilder,
) -> bool:
    """Returns whether it has become a box."""
    image_id, category = identifier(entry["image_id"]), identifier(entry["category_id"])
    if image_id not in images:
        raise ValueError(f'image {image_id} is not listed in "images"')
    if category not in label_of_id:
        raise ValueError(f'category {category} is not listed in "categories"')
    if (image := images[image_id]) is None:
        return False
    box: Sequence[float] = corners(entry["bbox"])
    area = float(entry.get("area") or 0)
    crowd, difficult = _flag(entry, "iscrowd"), _flag(entry, "difficult")
    outline = entry.get("segmentation") or NO_OUTLINE
    if type(of_cvat := entry.get("attributes")) is dict:
        box = _as_cvat_means(box, of_cvat, crowd and type(outline) is dict, index, builder)
    if type(outline) is not tuple:
        try:
            outline = builder.outlines.add(read_outline(outline, builder.sizes[image]))
        except ENTRY_FAULTS as error:
            problem = entry_error(builder.source, "annotation", index, error).problem
            builder.problems.append(problem._replace(severity="mask"))
            outline = NO_OUTLINE
    area = area if math.isfinite(area) else 0.0
    builder.add_box(image, index, box, label_of_id[category], area, crowd, difficult, outline)
    return True


def _read_keypoints(
    entry: Any, index: int, names: dict[str, tuple[str, ...]], builder: SplitBuilder
) -> None:
    try:
        values = list(map(float, entry["keypoints"]))
    except ENTRY_FAULTS as error:
        problem = entry_error(builder.source, "annotation", index, error).problem
        builder.problems.append(problem._replace(severity="keypoint"))
        return
    own = names.get(identifier(entry["category_id"])) or numbered(len(values) // 3)
    builder.add_keypoints(own, values, (builder.source, f"annotation {index + 1}"))


def _read_skeletons(
    path: Path, entries: list[Any], builder: SplitBuilder
) -> dict[str, tuple[str, ...]]:
    """Each category's keypoints, by its id."""
    found = {}
    for index, entry in enumerate(entries):
        if not entry.get("keypoints"):
            continue
        try:
            names = tuple(as_unicode(str(name)).strip() for name in entry["keypoints"])
            if len(set(names)) < len(names) or not all(names) or len(names) > MOST_KEYPOINTS:
                raise ValueError(
                    f"it may have {MOST_KEYPOINTS} keypoints, each with a name of its own"
                )
            found[identifier(entry["id"])], numbers = names, builder.keypoint_numbers(names)
            ends = [int(end) for a, b in entry.get("skeleton") or () for end in (a, b)]
            # COCO counts them from 1, and some tools from 0.
            first = min(1, *ends) if ends else 1
            if not all(0 <= end - first < len(names) and end >= 0 for end in ends):
                raise ValueError(f"its skeleton must join keypoints from 1 to {len(names)}")
            ends = [*builder.skeleton.edges, *(numbers[end - first] for end in ends)]
            edges = sum(dict.fromkeys(zip(ends[::2], ends[1::2], strict=True)), tuple[int, ...]())
            twins = list(map(int, entry.get("flip_idx") or ()))
            mirrored = tuple(twins) if sorted(twins) == numbers else builder.skeleton.mirrored
            builder.skeleton = builder.skeleton._replace(edges=edges, mirrored=mirrored)
        except ENTRY_FAULTS as error:
            problem = entry_error(path, "category", index, error).problem
            builder.problems.append(problem._replace(severity="keypoint"))
    return found


def _as_cvat_means(
    box: Sequence[float],
    attributes: dict[str, Any],
    is_brushed: bool,
    index: int,
    builder: SplitBuilder,
) -> Sequence[float]:
    """CVAT gives a box as it was before its rotation, and marks each brush mask as a crowd."""
    where = builder.source, f"annotation {index + 1}"
    if is_brushed:
        text = "is a brush mask, which CVAT marks as a crowd. To learn it, set data.crowds=learn."
        builder.problems.append(Problem("warning", *where, text, BRUSHED))
    figure = rotated("", box, number(str(attributes.get("rotation") or 0), "the rotation"))
    builder.problems += [rotation_notice(*where)] if figure.was_rotated else []
    return figure.box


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
        with at_entry(path, "category", index):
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
    split = path.stem.removeprefix("instances_").removeprefix(KEYPOINT_FILES)
    finder = ImageFinder(path, (split, f"images/{split}", "", "images", "data", "JPEGImages"))
    for index, entry in enumerate(entries):
        with builder.noting_errors(), at_entry(path, "image", index):
            if (image_id := identifier(entry["id"])) in listed:
                raise ValueError(f"id {image_id} belongs to an earlier image too")
            listed[image_id] = None
            file = finder.find(entry["file_name"])
            size = image_side(entry, "height"), image_side(entry, "width")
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
