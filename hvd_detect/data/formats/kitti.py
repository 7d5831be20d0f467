"""Reads KITTI's labels: a class, three numbers, the box's corners, and seven more numbers."""

from pathlib import Path

from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.files.text_files import first_words, is_number, parse_number
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import IGNORED_REGION, Shape, Size
from hvd_detect.data.formats.label_files import LabelFileReader

_WORDS_IN_A_LINE = (15, 16)  # the sixteenth is a score


def _recognises(_: Path, start: str) -> bool:
    words = first_words(start)
    if len(words) not in _WORDS_IN_A_LINE:
        return False
    name, *values = words
    return not is_number(name) and all(map(is_number, values))


def _shape_of(line: str, _: Size) -> Shape:
    words = line.split()
    if len(words) not in _WORDS_IN_A_LINE or not is_number(words[1]):
        raise ValueError(f"has {len(words)} values. Write a class of one word, and 14 numbers.")
    name, _truncation, _occlusion, _angle, *corners = words[:8]
    if name.lower() == "dontcare":
        name = IGNORED_REGION
    return Shape(name, [parse_number(corner, "each corner") for corner in corners])


KITTI = Format(
    "kitti", FilePerImage(".txt", _recognises), LabelFileReader(_shape_of).read, gives_sizes=False
)
