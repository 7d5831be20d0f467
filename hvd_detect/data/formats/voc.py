"""Reads Pascal VOC annotations, one XML file per image."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, at_place
from hvd_detect.data.text_files import flag, number, read_bytes, read_lines, side
from hvd_detect.limits import MOST_NESTING

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Path, folder: Path) -> Split:
    """Reads a split. `source` is a list from ImageSets, one XML file, or else all of `folder`."""
    builder, files = SplitBuilder(source), files_in(folder, {".xml"})
    if not source.is_dir():
        files = [source] if source.suffix.lower() == ".xml" else _listed(source, files, builder)
    above = folder.absolute().parent
    places = above / "images", above / "JPEGImages", folder.absolute()
    found = [file for place in places for file in files_in(place, IMAGE_SUFFIXES)]
    images = {folded(file.stem): file for file in found} | {file.stem: file for file in found}
    images |= {file.name: file for file in found}
    builder.made_from += [source, *places, *files]

    labels: dict[str, int] = {}
    read: list[Path] = []
    for file in files:
        with builder.noting_errors():
            root = _parse(file)
            image = _add_image(root, file, images, builder)
            read.append(file)
            for count, element in enumerate(root.findall("object"), 1):
                with builder.noting_errors():
                    name, box, difficult = _read_object(element, file, count)
                    label = labels.setdefault(name, len(labels))
                    builder.add_box(image, count, box, label, difficult=difficult)
    return builder.finish_by_name(labels, lambda image, n: (str(read[image]), f"object {n}"))


def _listed(image_set: Path, files: Sequence[Path], builder: SplitBuilder) -> list[Path]:
    by_stem = {folded(file.stem): file for file in files} | {file.stem: file for file in files}
    listed = []
    for line, name in read_lines(image_set):
        with builder.noting_errors():
            if not (file := _first(by_stem, name, PureWindowsPath(name).stem)):
                text = f"Annotations has no {name}.xml. Add the file, or remove the line."
                raise DataError(image_set, f"line {line}", text)
            listed.append(file)
    return listed


def _first(files: dict[str, Path], *names: str) -> Path | None:
    return next((files[name] for name in (*names, *map(folded, names)) if name in files), None)


def _parse(file: Path) -> Element:
    """The XML tree, with tags in lower case and without namespaces."""
    try:
        root = ElementTree.fromstring(read_bytes(file).lstrip(b" \t\r\n"))
    except DefusedXmlException as error:
        raise DataError(file, "", "declares XML entities. Remove its <!DOCTYPE>.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        text = f"cannot be read as XML: {error}. Mend it there, and save it as UTF-8."
        raise DataError(file, "", text) from error
    level = [root]
    for _ in range(MOST_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        level = [child for element in level for child in element]
    if level:
        raise DataError(file, "", f"is nested beyond the limit of {MOST_NESTING} levels.")
    if root.tag != "annotation":
        raise DataError(file, "", f"is not Pascal VOC: it holds <{root.tag}>, not <annotation>.")
    if root.find("*/object") is not None:
        raise DataError(file, "", "has an <object> inside another tag. Move it up to <annotation>.")
    return root


def _add_image(root: Element, file: Path, images: dict[str, Path], builder: SplitBuilder) -> int:
    # The file's own name comes first: <filename> goes stale when files are renamed.
    named = PureWindowsPath(root.findtext("filename", "").strip())
    same_stem = _first(images, *([named.name] if named.stem == file.stem else []), file.stem)
    image = same_stem or _first(images, named.name, named.stem)
    if not image or (not same_stem and (file.parent / f"{image.stem}.xml").exists()):
        raise DataError(
            file,
            "",
            f"no image named {file.stem} lies beside it, in ../JPEGImages or in ../images. "
            "Add the image, or remove this file.",
        )
    with at_place(file, "<size>"):
        height, width = (
            side(root.findtext(f"size/{x}", ""), f"<{x}>") for x in ("height", "width")
        )
    if not (height and width):
        builder.made_from.append(image)
        height, width = upright_size(image)
    return builder.add_image(file.stem, str(image), (height, width))


def _read_object(element: Element, file: Path, count: int) -> tuple[str, list[float], bool]:
    with at_place(file, f"object {count}"):
        if not (name := element.findtext("name", "").strip()):
            raise ValueError("<name> is missing. Give the object its class.")
        box = [number(element.findtext(f"bndbox/{x}", ""), f"<bndbox/{x}>") for x in _CORNERS]
        return name, box, flag(element.findtext("difficult", ""), "<difficult>")
