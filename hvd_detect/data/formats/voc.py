"""Finds and reads Pascal VOC annotations, one XML file per image."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

from hvd_detect.data.discovery import split_lists
from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, by_stem, files_in, folded
from hvd_detect.data.discovery.loose_layouts import FilePerImage, LabelFiles
from hvd_detect.data.discovery.sources import Source, Sources
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import parse_flag, parse_number, parse_pixels, start_of
from hvd_detect.data.files.xml_files import read_xml
from hvd_detect.data.formats import cvat, drawn_shapes
from hvd_detect.data.formats.contract import FindOptions, Format, UsualPlaces
from hvd_detect.data.formats.drawn_shapes import Shape, Size
from hvd_detect.data.formats.label_files import LabelFile, LabelFileReader
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import DataError, Problem, at_place

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT = re.compile(r"<(\w+:)?annotation[\s>/]", re.I)
_ROTATION_BY_CVAT = "attributes/attribute[name='rotation']/value"
_FILES_OPENED = 5  # to decide whether a folder's XML is VOC's


class VocSplit(NamedTuple):
    """The XML files of `folder` that are in the `lists`, but not in the lists `without`.

    With no lists, `source` is one XML file, or else a folder that stands for all of them.
    """

    source: Path
    folder: Path
    lists: Sequence[Path] = ()
    without: Sequence[Path] = ()


def _find_in_file(file: Path, options: FindOptions) -> Sources:
    """The file is one image's XML, or a list in ImageSets/Main."""
    suffix = file.suffix.lower()
    if suffix == ".xml" and not cvat.recognises(file):
        return {"train": VOC.source(file, VocSplit(file, file.parent), options.reading)}
    image_sets = file.absolute().parent.parent
    is_list = suffix == ".txt" and image_sets.name == "ImageSets"
    if is_list and _holds_voc(image_sets.parent / "Annotations", options):
        return {"train": _listed_source({"train": [file]}, "train", options)}
    return {}


def _find_in_folder(folder: Path, options: FindOptions) -> list[Source]:
    for place in (folder, folder / "Annotations", folder / "annotations"):
        if _holds_voc(place, options):
            return [VOC.source(folder, VocSplit(folder, place), options.reading)]
    return []


def _declared_splits(folder: Path, options: FindOptions) -> Sources:
    main = folder / "ImageSets" / "Main"
    lists = split_lists.lists_in(main) or split_lists.lists_by_class(main)
    if not lists:
        return {}
    if options.checks_content and not _holds_voc(folder / "Annotations", options):
        return {}
    return {split: _listed_source(lists, split, options) for split in lists}


def _listed_source(lists: split_lists.Lists, split: str, options: FindOptions) -> Source:
    files = lists[split]
    name = files[0] if len(files) == 1 else files[0].with_name(f"*_{split}.txt")
    image_sets = files[0].absolute().parent.parent
    found = VocSplit(
        source=name,
        folder=image_sets.parent / "Annotations",
        lists=files,
        without=split_lists.overlapping(lists, split),
    )
    return VOC.source(name, found, options.reading)


def _holds_voc(folder: Path, options: FindOptions) -> bool:
    """Whether the folder has VOC's XML files, for images that lie in the usual folders."""
    files = files_in(folder, {".xml"})
    if not files or not options.checks_content:
        return bool(files)
    image_stems = {folded(image.stem) for image in _usual_images(folder)}
    paired = [file for file in files if folded(file.stem) in image_stems]
    return any(_recognises(file, start_of(file)) for file in paired[:_FILES_OPENED])


def _recognises(_: Path, start: str) -> bool:
    return bool(_ROOT.search(start))


def is_only_label_files(folder: Path, sources: Sources) -> bool:
    """Whether what was found is VOC's XML without lists. Many such folders may make one set."""
    first = next(iter(sources.values()))
    return first.format == VOC.name and not (folder / "ImageSets").is_dir()


def _usual_image_folders(xml_folder: Path) -> list[Path]:
    """Of two images with one name, that in the later folder is taken."""
    above = xml_folder.absolute().parent
    return [above / "images", above / "JPEGImages", xml_folder.absolute()]


def _usual_images(xml_folder: Path) -> list[Path]:
    folders = _usual_image_folders(xml_folder)
    return [image for folder in folders for image in files_in(folder, IMAGE_SUFFIXES)]


def _read_split(split: VocSplit, reading: ReadOptions) -> Split:
    problems: list[Problem] = []
    if split.lists:
        files, problems = _listed_files(split)
    elif split.source.is_dir():
        files = files_in(split.folder, {".xml"})
    else:
        files = [split.source]
    images = _usual_images(split.folder)
    images_by_name = by_stem(images) | {image.name: image for image in images}
    image_folders = _usual_image_folders(split.folder)
    labels = LabelFiles(
        name=str(split.source),
        root=split.folder,
        files=files,
        image_for=partial(_image_for, images_by_name),
        made_from=[split.source, split.folder, *image_folders, *split.lists, *split.without],
        problems=problems,
    )
    return VOC_FILES.read(labels, reading)


def _listed_files(split: VocSplit) -> tuple[list[Path], list[Problem]]:
    """Returns the XML files that the lists name, and an error for each name that has none."""
    available = by_stem(files_in(split.folder, {".xml"}))
    files = []
    problems = []
    for image_set, line, name in split_lists.listed_names(split.lists, split.without):
        if file := _look_up(available, [name, PureWindowsPath(name).stem]):
            files.append(file)
        else:
            text = f"Annotations has no {name}.xml. Add the file, or remove the line."
            problems.append(Problem("error", str(image_set), f"line {line}", text))
    return files, problems


def _image_for(images: dict[str, Path], file: Path, written: str) -> Path | None:
    """The XML file's own name comes first, since <filename> goes stale when files are renamed."""
    named = PureWindowsPath(written)
    # Where both agree, <filename> says which of a.jpg and a.png is meant.
    own_names = [named.name, file.stem] if named.stem == file.stem else [file.stem]
    if image := _look_up(images, own_names):
        return image
    image = _look_up(images, [named.name, named.stem])
    if image and (file.parent / f"{image.stem}.xml").exists():
        return None  # that image belongs to another XML file
    return image


def _look_up(files: dict[str, Path], names: list[str]) -> Path | None:
    """Returns the file of the first name that fits exactly, or else in another letter case."""
    return next((files[name] for name in (*names, *map(folded, names)) if name in files), None)


def _parse(file: Path) -> LabelFile:
    root = read_xml(file)
    if root.tag != "annotation":
        raise DataError(file, "", f"is not Pascal VOC: it holds <{root.tag}>, not <annotation>.")
    if root.find("*/object") is not None:
        raise DataError(file, "", "has an <object> inside another tag. Move it up to <annotation>.")
    with at_place(file, "<size>"):
        height = parse_pixels(root.findtext("size/height", ""), "<height>")
        width = parse_pixels(root.findtext("size/width", ""), "<width>")
    entries = list(enumerate(root.findall("object"), 1))
    return LabelFile(entries, (height, width), image_name=root.findtext("filename", "").strip())


def _shape_of(element: Element, _: Size) -> Shape:
    def value(path: str) -> float:
        return parse_number(element.findtext(path, ""), f"<{path}>")

    name = element.findtext("name", "").strip()
    if not name:
        raise ValueError("<name> is missing. Give the object its class.")
    if element.find("bndbox") is None and element.find("robndbox") is not None:
        # roLabelImg gives a rotated box by its centre, with an angle in radians.
        x, y = value("robndbox/cx"), value("robndbox/cy")
        width, height = value("robndbox/w"), value("robndbox/h")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        degrees = math.degrees(value("robndbox/angle") % math.pi)
    else:
        box = [value(f"bndbox/{corner}") for corner in _CORNERS]
        degrees = parse_number(element.findtext(_ROTATION_BY_CVAT) or "0", "the rotation")
    difficult = parse_flag(element.findtext("difficult", ""), "<difficult>")
    return drawn_shapes.rotated(name, box, degrees)._replace(difficult=difficult)


# VOC's own layout.
VOC = Format(
    "voc",
    UsualPlaces(_find_in_file, _find_in_folder, declared=_declared_splits, is_preferred=True),
    _read_split,
)
# The same XML files, in folders of any names.
VOC_FILES = Format(
    "voc",
    FilePerImage(".xml", _recognises),
    LabelFileReader(_shape_of, _parse, entry_word="object").read,
)
