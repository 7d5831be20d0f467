"""Reads KITTI's labels: a class, three numbers, the box's corners, and seven more numbers."""

from functools import partial
from pathlib import Path

from hvd_detect.data.files.text_files import first_words, is_number, number
from hvd_detect.data.formats.drawn_shapes import REGION, Shape, Size
from hvd_detect.data.formats.label_files import Format, as_lines, read_label_files

_LENGTHS = (15, 16)  # the second with a score


def _recognises(_: Path, start: str) -> bool:
    words = first_words(start)
    return len(words) in _LENGTHS and not is_number(words[0]) and all(map(is_number, words[1:]))


def _figure(line: str, _: Size) -> Shape:
    words = line.split()
    if len(words) not in _LENGTHS or not is_number(words[1]):
        raise ValueError(f"has {len(words)} values. Write a class of one word, and 14 numbers.")
    name = REGION if words[0].lower() == "dontcare" else words[0]
    return Shape(name, [number(word, "each corner") for word in words[4:8]])


KITTI = Format("kitti", ".txt", _recognises, partial(read_label_files, as_lines, _figure, "line"))
