"""Reads DOTA's oriented boxes, which Roboflow exports too: four corners, a class and a flag."""

from pathlib import Path

from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.files.text_files import first_words, is_number, parse_number
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import Shape, Size, as_points, quadrangle
from hvd_detect.data.formats.label_files import LabelFileReader

_HEADINGS = ("imagesource:", "gsd:")
_COORDINATES = 8  # an x and a y for each corner


def _recognises(file: Path, start: str) -> bool:
    if start.lstrip().startswith(_HEADINGS):
        return True
    words = first_words(start)
    if len(words) <= _COORDINATES or not all(map(is_number, words[:_COORDINATES])):
        return False
    # Where the classes are numbers, only the folder's name tells this from YOLO's polygons.
    return not is_number(words[_COORDINATES]) or file.parent.name == "labelTxt"


def _shape_of(line: str, _: Size) -> Shape | None:
    if line.startswith(_HEADINGS):
        return None
    words = line.split()
    if len(words) <= _COORDINATES:
        raise ValueError(f"has {len(words)} values. Write four corners, and then a class.")
    values = [parse_number(word, "each corner") for word in words[:_COORDINATES]]
    corners = as_points(list(zip(values[::2], values[1::2], strict=True)), fewest=4)
    name_words = words[_COORDINATES:]
    is_difficult = False
    if len(name_words) > 1 and name_words[-1] in ("0", "1", "2"):
        is_difficult = name_words.pop() != "0"
    return quadrangle(" ".join(name_words), corners)._replace(difficult=is_difficult)


DOTA = Format(
    "dota", FilePerImage(".txt", _recognises), LabelFileReader(_shape_of).read, gives_sizes=False
)
