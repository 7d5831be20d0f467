"""Reads Pascal VOC annotations, one XML file per image."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from hvd_detect.data.example import Annotation, Split, make_example
from hvd_detect.data.images import IMAGE_SUFFIXES, files_in, upright_size
from hvd_detect.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def listed_files(image_set: Path, folder: Path) -> list[Path]:
    """The XML files in `folder` that a list from ImageSets names."""
    try:
        lines = image_set.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{image_set}, byte {error.start}: save the file as UTF-8.") from error
    by_stem = {file.stem: file for file in files_in(folder, {".xml"})}
    files = []
    for number, line in enumerate(lines, 1):
        if name := line.strip():
            file = by_stem.get(name) or by_stem.get(PureWindowsPath(name).stem)
            if file is None:
                raise InputError(
                    f"{image_set}, line {number}: {folder} has no {name}.xml. "
                    "Add the file, or remove the line."
                )
            files.append(file)
    return files


def read_voc(files: Sequence[Path], source: Path) -> Split:
    images = {folder: _images_near(folder) for folder in {file.parent for file in files}}
    records = [_read_file(file, images[file.parent]) for file in files]
    classes = tuple(sorted({name for _, _, objects in records for name, _ in objects}))
    mended: Counter[str] = Counter()
    examples = []
    for file, (image, size, objects) in zip(files, records, strict=True):
        annotations = [each._replace(label=classes.index(name)) for name, each in objects]
        examples.append(make_example(file.stem, image, size, annotations, mended))
    label_of_id = {str(label + 1): label for label in range(len(classes))}
    return Split(str(source), examples, classes, label_of_id, mended)


def _images_near(folder: Path) -> dict[str, Path]:
    """By name, with and without the suffix."""
    folder = folder.absolute()
    places = (folder.parent / "images", folder.parent / "JPEGImages", folder)
    files = [file for place in places for file in files_in(place, IMAGE_SUFFIXES)]
    return {file.stem: file for file in files} | {file.name: file for file in files}


def _read_file(
    file: Path, images: dict[str, Path]
) -> tuple[Path, tuple[int, int], list[tuple[str, Annotation]]]:
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, DefusedXmlException, OSError, ValueError, LookupError) as error:
        raise InputError(f"{file} cannot be read as XML: {error}. Save it again.") from error
    if root.tag != "annotation":
        raise InputError(f"{file} is not Pascal VOC: it holds <{root.tag}>, not <annotation>.")
    # The file's own name comes first: <filename> goes stale when files are renamed.
    named = PureWindowsPath(root.findtext("filename", "").strip())
    exact = images.get(named.name) if named.stem == file.stem else None
    image = exact or images.get(file.stem) or images.get(named.name) or images.get(named.stem)
    if image is None:
        raise InputError(
            f"{file}: no image named {file.stem} lies beside it, in ../JPEGImages or in "
            "../images. Add the image, or remove this file."
        )
    height, width = (
        int(_number(root, f"size/{side}", str(file), "0")) for side in ("height", "width")
    )
    objects = [
        _read_object(element, f"{file}, object {number}")
        for number, element in enumerate(root.findall("object"), 1)
    ]
    return image, (height, width) if min(height, width) > 0 else upright_size(image), objects


def _read_object(element: Element, place: str) -> tuple[str, Annotation]:
    name = element.findtext("name", "").strip()
    if not name:
        raise InputError(f"{place}: <name> is missing. Give the object its class.")
    difficult = element.findtext("difficult", "").strip().lower()
    if difficult not in _FLAGS:
        raise InputError(f'{place}: <difficult> must be 0 or 1, not "{difficult}".')
    box = [_number(element, f"bndbox/{corner}", place) for corner in _CORNERS]
    return name, Annotation(box, label=0, difficult=_FLAGS[difficult])


def _number(element: Element, path: str, place: str, default: str = "") -> float:
    text = element.findtext(path, "").strip() or default
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise InputError(f'{place}: <{path}> must be a number such as 12.5, not "{text}".')
