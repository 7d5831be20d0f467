"""Reads VisDrone's labels: left,top,width,height,counts,class,truncation,occlusion."""

import re
from functools import partial
from pathlib import Path

from hvd_detect.data.files.text_files import number
from hvd_detect.data.formats.drawn_shapes import REGION, Shape, Size
from hvd_detect.data.formats.label_files import Format, as_lines, read_label_files

# Its own kit scores neither the first, its ignored regions, nor the last, "others".
_NAMES = [REGION, "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"]
_NAMES += ["awning-tricycle", "bus", "motor", REGION]
_LINE = re.compile(r"\s*(-?\d+,){4}[01],\d\d?(,-?\d){2},*([\r\n]|$)")


def _recognises(_: Path, start: str) -> object:
    return _LINE.match(re.sub(r" *[,;\t] *", ",", start[: 2**10].replace('"', "")))


def _figure(line: str, _: Size) -> Shape | None:
    if not (line := line.replace('"', "").rstrip(",;\t ")):
        return None
    values = [number(word, "each value") for word in re.split("[,;\t]", line)]
    if len(values) != 8:
        raise ValueError(f"has {len(values)} values. Write eight, with commas between them.")
    x, y, width, height, counts, id = values[:6]
    if id not in range(len(_NAMES)):
        raise ValueError(f"class {id:g} is not one of VisDrone's, which go from 0 to 11.")
    return Shape(_NAMES[int(id)], (x, y, x + width, y + height), difficult=not counts)


_read = partial(read_label_files, as_lines, _figure, "line")
VISDRONE = Format("visdrone", ".txt", _recognises, _read)
