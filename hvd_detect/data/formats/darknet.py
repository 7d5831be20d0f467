"""Reads YOLO's labels without a data.yaml: Darknet, LabelImg, CVAT, Label Studio and Roboflow."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from hvd_detect.data.discovery.image_files import files_in
from hvd_detect.data.discovery.loose_layouts import FilePerImage, LabelFiles
from hvd_detect.data.discovery.split_lists import darknet_settings
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import is_number, read_lines
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.label_files import builder_for
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.formats.yolo import (
    USUAL_STEMS,
    ClassNames,
    LabelReader,
    read_description,
    words_of,
)
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError

# A user may name obj.data or obj.names in place of the dataset's folder.
OWN_SUFFIXES = (".data", ".names")

_NAMES_FILE = re.compile(r".*\.(names|labels)|(predefined_)?classes\.txt|(labels|names)\.txt", re.I)
_CLASS_ID = re.compile(r"(?P<id>[0-9]{1,9})(\.0*)?")


def with_names_from(file: Path, reading: ReadOptions) -> ReadOptions:
    """Takes the classes from a `.names` file or a `.data` file, unless data.label_map is set."""
    names = darknet_settings(file).get("names") if file.suffix.lower() == ".data" else file
    if reading.label_map or not names:
        return reading
    return reading._replace(label_map=str(names))


def _recognises(_: Path, start: str) -> bool:
    for line in start[: 2**16].splitlines():
        if words := words_of(line):
            return len(words) >= 5 and all(map(is_number, words[:5]))
    return False


def _read(labels: LabelFiles, reading: ReadOptions) -> Split:
    builder = builder_for(labels, reading)
    builder.made_from.append(labels.root.parent)
    reader = LabelReader(builder, reading.yolo_points)
    names_by_folder = _names_by_folder(labels, reading.label_map, builder)
    for names in names_by_folder.values():
        reader.add_classes(names)
        if names.file:
            builder.made_from.append(names.file)
    for file in labels.files:
        with builder.noting_errors():
            if image := labels.image_for(file, ""):
                reader.add_image(image, file, names_by_folder[file.parent])
    for image in labels.unlabelled:
        reader.add_image(image, None, ClassNames(None, {}))
        text = "has no label file, and so no objects."
        builder.warn(image, "", text, kind="image without labels, as background")
    return reader.finish()


def _names_by_folder(
    labels: LabelFiles, label_map: str | None, builder: SplitBuilder
) -> dict[Path, ClassNames]:
    """Returns the class names for each folder of labels, in the folders' order."""
    folders = sorted({file.parent for file in labels.files})
    if label_map:
        return {folder: _read_names(Path(label_map)) for folder in folders}
    found = {folder: names for folder in folders if (names := _names_near(folder, labels.root))}

    unnamed = [file for file in labels.files if file.parent not in found]
    if unnamed:
        text = (
            "has no classes.txt or obj.names, so the numbers are the names. Put one beside the "
            "labels, with a name on each line."
        )
        builder.warn(unnamed[0].parent, "", text)
    for file in sorted({names.file for names in found.values() if names.file}):
        if not file.is_relative_to(labels.root):
            text = "names the classes, from outside the dataset. data.label_map names another."
            builder.warn(file, "", text)
    numbers = _numbers_as_names(unnamed)
    return {folder: found.get(folder, numbers) for folder in folders}


def _names_near(folder: Path, root: Path) -> ClassNames | None:
    """Reads the nearest list of classes, looking as far up as the folder above the root."""
    upwards = [each for each in (folder, *folder.parents) if each.is_relative_to(root.parent)]
    places = []
    for each in upwards[:-1]:
        places += [each, each / "data", each / "cfg"]
    # The subfolders of the one above the root may belong to other datasets.
    places += upwards[-1:]
    for place in places:
        if names := _names_in(place):
            return names
    return None


def _names_in(folder: Path) -> ClassNames | None:
    if named := darknet_settings(folder).get("names"):
        return _read_names(named)
    files = files_in(folder, {".names", ".labels", ".txt"})
    lists = [_read_names(file) for file in files if _NAMES_FILE.fullmatch(file.name)]
    if lists:
        first, *others = lists
        for other in others:
            if other.by_id != first.by_id:
                raise InputError(
                    f"{first.file} and {other.file} could each name the classes. "
                    "Choose one: data.label_map=FILE"
                )
        return first
    for file in files_in(folder, {".yaml"}):
        if file.stem in USUAL_STEMS:
            return ClassNames(file, read_description(file).names)
    return None


def _read_names(file: Path) -> ClassNames:
    lines = read_lines(file)
    if not lines:
        raise DataError(file, "", "lists no class. Write a name on each line.")
    numbers = [number for number, _ in lines]
    # Where every other line is empty, an editor has doubled the line ends.
    is_doubled = all(later - earlier == 2 for earlier, later in pairwise(numbers))
    for expected, number in enumerate(numbers, 1):
        if number != expected and not is_doubled:
            text = "is empty, so which number each later name has is unclear. Remove or fill it."
            raise DataError(file, f"line {expected}", text)
    return ClassNames(file, {str(id): name for id, (_, name) in enumerate(lines)})


def _numbers_as_names(files: Sequence[Path]) -> ClassNames:
    ids = set()
    for file in files:
        try:
            lines = read_lines(file)
        except DataError:
            continue  # the fault is reported when the file's boxes are read
        for _, text in lines:
            words = words_of(text)
            if words and (found := _CLASS_ID.fullmatch(words[0])):
                ids.add(int(found["id"]))
    return ClassNames(None, {str(id): str(id) for id in sorted(ids)})


DARKNET = Format(
    "yolo",
    FilePerImage(".txt", _recognises, unlabelled_is_background=True),
    _read,
    gives_sizes=False,
)
