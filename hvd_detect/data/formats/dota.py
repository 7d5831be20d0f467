"""Reads DOTA's oriented boxes, which Roboflow exports too: four corners, a class and a flag."""

from functools import partial
from pathlib import Path

from hvd_detect.data.files.text_files import first_words, is_number, number
from hvd_detect.data.formats.drawn_shapes import Shape, Size, as_points, quadrangle
from hvd_detect.data.formats.label_files import Format, as_lines, read_label_files

_HEADINGS = ("imagesource:", "gsd:")


def _recognises(file: Path, start: str) -> bool:
    words = first_words(start)
    has_corners = len(words) > 8 and all(map(is_number, words[:8]))
    # Where the classes are numbers, only the folder's name tells it from YOLO's polygons.
    is_named = has_corners and (not is_number(words[8]) or file.parent.name == "labelTxt")
    return is_named or start.lstrip().startswith(_HEADINGS)


def _figure(line: str, _: Size) -> Shape | None:
    if line.startswith(_HEADINGS):
        return None
    words = line.split()
    if len(words) < 9:
        raise ValueError(f"has {len(words)} values. Write four corners, and then a class.")
    values = [number(word, "each corner") for word in words[:8]]
    corners = as_points(list(zip(values[::2], values[1::2], strict=True)), 4)
    flag = words.pop() if len(words) > 9 and words[-1] in ("0", "1", "2") else "0"
    return quadrangle(" ".join(words[8:]), corners)._replace(difficult=flag != "0")


DOTA = Format("dota", ".txt", _recognises, partial(read_label_files, as_lines, _figure, "line"))
