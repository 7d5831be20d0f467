"""Reads Pascal VOC annotations, one XML file per image."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.discovery.split_lists import listed_names
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import flag, number, side
from hvd_detect.data.files.xml_files import read_xml
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.drawn_shapes import Shape, Size
from hvd_detect.data.formats.label_files import Format, LabelFiles, Parsed, read_label_files
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import DataError, Problem, at_place

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT = re.compile(r"<(\w+:)?annotation[\s>/]", re.I)


def _recognises(_: Path, start: str) -> object:
    return _ROOT.search(start)


def _parse(file: Path) -> Parsed:
    root = read_xml(file)
    if root.tag != "annotation":
        raise DataError(file, "", f"is not Pascal VOC: it holds <{root.tag}>, not <annotation>.")
    if root.find("*/object") is not None:
        raise DataError(file, "", "has an <object> inside another tag. Move it up to <annotation>.")
    with at_place(file, "<size>"):
        height, width = (
            side(root.findtext(f"size/{x}", ""), f"<{x}>") for x in ("height", "width")
        )
    entries = list(enumerate(root.findall("object"), 1))
    return Parsed(entries, (height, width), root.findtext("filename", "").strip())


def _figure(element: Element, _: Size) -> Shape:
    def value(path: str) -> float:
        return number(element.findtext(path, ""), f"<{path}>")

    if not (name := element.findtext("name", "").strip()):
        raise ValueError("<name> is missing. Give the object its class.")
    if element.find("bndbox") is None and element.find("robndbox") is not None:
        # From roLabelImg.
        x, y, width, height, angle = (
            value(f"robndbox/{k}") for k in ["cx", "cy", "w", "h", "angle"]
        )
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        degrees = math.degrees(angle % math.pi)
    else:
        box = [value(f"bndbox/{corner}") for corner in _CORNERS]
        of_cvat = "attributes/attribute[name='rotation']/value"
        degrees = number(element.findtext(of_cvat) or "0", "the rotation")
    difficult = flag(element.findtext("difficult", ""), "<difficult>")
    return drawn_shapes.rotated(name, box, degrees)._replace(difficult=difficult)


VOC = Format("voc", ".xml", _recognises, partial(read_label_files, _parse, _figure, "object"))


def usual_image_folders(folder: Path) -> list[Path]:
    """For a folder of XML files. Of two images with one name, the later is taken."""
    above = folder.absolute().parent
    return [above / "images", above / "JPEGImages", folder.absolute()]


def read_voc(
    source: Path, folder: Path, lists: Sequence[Path], without: Sequence[Path], reading: ReadOptions
) -> Split:
    """Reads VOC's own layout: the files of `folder` that are in the `lists` but not `without`.

    With no lists, `source` is one XML file, or else stands for all of `folder`.
    """
    files, problems = files_in(folder, {".xml"}), list[Problem]()
    if lists:
        files = _listed(lists, without, files, problems)
    elif not source.is_dir():
        files = [source]
    places = usual_image_folders(folder)
    found = [file for place in places for file in files_in(place, IMAGE_SUFFIXES)]
    images = {folded(file.stem): file for file in found} | {file.stem: file for file in found}
    images |= {file.name: file for file in found}
    made_from = [source, folder, *places, *lists, *without]
    given = LabelFiles(str(source), folder, files, partial(_image, images), made_from, problems)
    return VOC.read(given, reading)


def _listed(
    lists: Sequence[Path], without: Sequence[Path], files: list[Path], problems: list[Problem]
) -> list[Path]:
    by_stem = {folded(file.stem): file for file in files} | {file.stem: file for file in files}
    listed = []
    for image_set, line, name in listed_names(lists, without):
        if file := _first(by_stem, name, PureWindowsPath(name).stem):
            listed.append(file)
        else:
            text = f"Annotations has no {name}.xml. Add the file, or remove the line."
            problems.append(Problem("error", str(image_set), f"line {line}", text))
    return listed


def _first(files: dict[str, Path], *names: str) -> Path | None:
    return next((files[name] for name in (*names, *map(folded, names)) if name in files), None)


def _image(images: dict[str, Path], file: Path, written: str) -> Path | None:
    # The file's own name comes first: <filename> goes stale when files are renamed.
    named = PureWindowsPath(written)
    if same_stem := _first(images, *([named.name] if named.stem == file.stem else []), file.stem):
        return same_stem
    image = _first(images, named.name, named.stem)
    return None if not image or (file.parent / f"{image.stem}.xml").exists() else image
