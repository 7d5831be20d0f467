"""Reads the metadata.jsonl of a Hugging Face image folder, with a line for each image."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from hvd_detect.config.values import compose
from hvd_detect.data.discovery.set_files import FilePerSet, SetFiles
from hvd_detect.data.discovery.sources import naming_of
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import (
    corners,
    identifier,
    image_side,
    json_lines,
    parse_json_line,
)
from hvd_detect.data.files.text_files import as_text, read_bytes
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.class_lists import names_near, read_names
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import ONLY_CLASS, Shape, Size
from hvd_detect.data.formats.listed_images import Entry, ListedImages, names_in_address
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.formats.yolo import ClassNames, names_of_node
from hvd_detect.data.problems import DataError

# The library leaves the columns' names to each dataset. Of several, the earlier one is read.
_BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
_CLASS_KEYS = (
    "category_name", "category_names", "class_name", "category", "categories", "category_id",
    "category_ids", "label", "labels", "class", "classes", "class_id",
)  # fmt: skip
_HAS_BOXES = re.compile(rf'"({"|".join(_BOX_KEYS)})"')
_FILE_NAME = re.compile(r'"(?:\w+_)?file_name"\s*:\s*"([^"]*)"')
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.S)
_SLACK = 2  # px by which a sound box may pass its image's edge


class _Box(NamedTuple):
    numbers: Any
    label: Any  # a class's name or number
    crowd: Any


def _recognises(_: Path, start: str) -> bool:
    return bool(_FILE_NAME.search(start)) and bool(_HAS_BOXES.search(start))


def _splits_within(file: Path) -> set[str]:
    """One file may list the images of all splits, each in its split's folder."""
    splits = set()
    with suppress(DataError):  # the reader reports it
        for _, line in json_lines(file):
            if name := _FILE_NAME.search(line):
                splits.add(_split_of(name[1]))
    return splits


def _split_of(name: str) -> str:
    return naming_of(PureWindowsPath(name).parent.parts).split or "train"


def _read(found: SetFiles, reading: ReadOptions) -> Split:
    images = ListedImages(found, reading)

    def add(line: str, entry: Entry) -> None:
        _add_line(parse_json_line(line), entry, found.only_split, images)

    images.read_entries(json_lines, "line", add)
    names = _class_names(found, reading, images)
    are_corners = _are_corners(images)
    if are_corners:
        text = "its boxes fit their images only as two corners, and are read as x0, y0, x1, y1."
        images.builder.warn(found.name, "", text)
    return images.finish(partial(_shape_of, names, are_corners))


def _add_line(line: dict[str, Any], entry: Entry, only_split: str, images: ListedImages) -> None:
    key = next((key for key in line if key.endswith("_file_name")), "file_name")
    names = names_in_address(line["file_name"] if "file_name" in line else line[key])
    if only_split and _split_of(names[0]) != only_split:
        return
    boxes = _boxes_of(line)
    if boxes is None:
        images.leave_out(entry, "has no objects, not even an empty list")
        return
    images.add(entry, names, boxes, (image_side(line, "height"), image_side(line, "width")))


def _boxes_of(line: dict[str, Any]) -> list[_Box] | None:
    """The objects are a list, or a list for each of their fields. None stands for neither."""
    objects = line.get("objects", line.get("annotations", line))
    if isinstance(objects, list):
        return [_box_of(each) for each in objects]
    if objects is None or (objects is line and not line.keys() & _BOX_KEYS):
        return None
    if not objects:
        return []
    boxes, labels, crowds = _box_of(objects)
    boxes = boxes or []
    if labels is None:
        labels = [None] * len(boxes)
    if not isinstance(labels, list) or len(labels) != len(boxes):
        raise ValueError(f"it has {len(boxes)} boxes, but not as many classes. Give one for each.")
    crowds = crowds or [False] * len(boxes)
    return [_Box(*fields) for fields in zip(boxes, labels, crowds, strict=True)]


def _box_of(fields: Any) -> _Box:
    box_key = next((key for key in _BOX_KEYS if key in fields), _BOX_KEYS[0])
    label = next((fields[key] for key in _CLASS_KEYS if key in fields), None)
    return _Box(fields[box_key], label, fields.get("iscrowd"))


def _are_corners(images: ListedImages) -> bool:
    """The library's manual has COCO's x, y, width and height, but many sets give two corners.

    Those show in that every box fits its image as corners, and many do not as COCO's.
    """
    count = 0
    outside = 0
    for _, boxes, (height, width) in images.by_picture.values():
        for box in boxes:
            with suppress(ValueError, TypeError, OverflowError):  # `_shape_of` reports it
                x0, y0, x1, y1 = map(float, box.numbers)
                if not (x0 <= x1 <= width + _SLACK and y0 <= y1 <= height + _SLACK):
                    return False
                count += 1
                outside += x0 + x1 > width + _SLACK or y0 + y1 > height + _SLACK
    return outside > count / 10


def _class_names(found: SetFiles, reading: ReadOptions, images: ListedImages) -> ClassNames | None:
    """Returns what the classes' numbers stand for, or None if no box has a class."""
    labels = [box.label for box in images.objects]
    if labels and all(label is None for label in labels):
        images.warn_of_no_classes()
        return None
    if not any(map(_is_number, labels)):
        return ClassNames(None, {})
    folder = found.files[0].absolute().parent
    root = found.root or folder
    # A card lies above the folders data/ and train/.
    cards = [each / "README.md" for each in (folder, *folder.parents[:2])]
    images.builder.made_from += [*cards, folder, root, root.parent]
    if reading.label_map:
        names: ClassNames | None = read_names(Path(reading.label_map))
    else:
        names = next(filter(None, map(_names_in_card, cards)), None) or names_near(folder, root)
    if names and names.file:
        images.builder.made_from.append(names.file)
        return names
    text = (
        "has no class_label in a README.md, and no classes.txt, so the numbers are the names. "
        "Put a classes.txt beside it, with a name on each line."
    )
    images.builder.warn(found.name, "", text)
    return ClassNames(None, {})


def _is_number(label: Any) -> bool:
    return isinstance(label, int | float) or (isinstance(label, str) and label.isdecimal())


def _names_in_card(card: Path) -> ClassNames | None:
    """A dataset card begins with YAML, in which a feature's class_label lists the names."""
    if not card.is_file():
        return None
    content = read_bytes(card)
    if b"class_label" not in content:
        return None
    front_matter = _FRONT_MATTER.match(as_text(content, card))
    if not front_matter:
        return None
    # The line of dashes is kept as an empty one, so that errors give the card's own lines.
    root = compose(f"\n{front_matter[1]}".encode(), str(card))
    # The objects' classes lie deeper than a class of the whole image.
    lists = [(depth, node) for depth, name, node in _class_labels(root) if name in _CLASS_KEYS]
    if not lists:
        return None
    _, deepest = max(lists, key=lambda each: each[0])
    return ClassNames(card, names_of_node(deepest, card))


def _class_labels(root: yaml.Node | None) -> Iterator[tuple[int, str, yaml.Node]]:
    """Yields each list of names, after its depth and the name of its feature."""
    waiting = [(0, "", root)]
    seen = set()  # an alias leads to a node again
    while waiting:
        depth, feature, node = waiting.pop(0)
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            waiting += [(depth + 1, feature, item) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            values = {key.value: value for key, value in node.value if isinstance(key.value, str)}
            if isinstance(values.get("name"), yaml.ScalarNode):
                feature = values["name"].value
            if "names" in values:
                yield depth, feature, values["names"]
            waiting += [(depth + 1, feature, value) for value in values.values()]


def _shape_of(names: ClassNames | None, are_corners: bool, box: _Box, _: Size) -> Shape:
    x0, y0, x1, y1 = corners(box.numbers)
    if are_corners:
        x1, y1 = map(float, box.numbers[2:])
    checked = drawn_shapes.as_points([(x0, y0), (x1, y1)], fewest=2)
    return Shape(_name_of(box.label, names), checked.ravel().tolist(), crowd=box.crowd in (1, "1"))


def _name_of(label: Any, names: ClassNames | None) -> str:
    if not names:
        return ONLY_CLASS
    if not _is_number(label):
        return drawn_shapes.class_name(label)
    id = identifier(label)
    if not names.file or (label == id and id in names.by_id.values()):
        return id
    if id not in names.by_id:
        raise ValueError(
            f"class {id} is not among the {len(names.by_id)} names in {names.file}, which count "
            "from 0. Add it there, or correct the line."
        )
    return names.by_id[id]


HUGGING_FACE = Format("hugging_face", FilePerSet((".jsonl",), _recognises, _splits_within), _read)
