"""Reads VisDrone's labels: left,top,width,height,is_scored,class,truncation,occlusion."""

import re
from pathlib import Path

from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.files.text_files import parse_number
from hvd_detect.data.formats.contract import Format
from hvd_detect.data.formats.drawn_shapes import IGNORED_REGION, Shape, Size
from hvd_detect.data.formats.label_files import LabelFileReader

_NAMES = (
    IGNORED_REGION,
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
    IGNORED_REGION,  # "others", which VisDrone's own toolkit does not score
)
_LINE = re.compile(r"\s*(-?\d+,){4}[01],\d\d?(,-?\d){2},*([\r\n]|$)")


def _recognises(_: Path, start: str) -> bool:
    # A spreadsheet may have added quotes, and changed the separator.
    unquoted = start[: 2**10].replace('"', "")
    return bool(_LINE.match(re.sub(r" *[,;\t] *", ",", unquoted)))


def _shape_of(line: str, _: Size) -> Shape | None:
    line = line.replace('"', "").rstrip(",;\t ")
    if not line:
        return None
    values = [parse_number(word, "each value") for word in re.split("[,;\t]", line)]
    if len(values) != 8:
        raise ValueError(f"has {len(values)} values. Write eight, with commas between them.")
    x, y, width, height, is_scored, id, _truncation, _occlusion = values
    if id not in range(len(_NAMES)):
        raise ValueError(f"class {id:g} is not one of VisDrone's, which go from 0 to 11.")
    return Shape(_NAMES[int(id)], (x, y, x + width, y + height), difficult=not is_scored)


VISDRONE = Format(
    "visdrone",
    FilePerImage(".txt", _recognises),
    LabelFileReader(_shape_of).read,
    gives_sizes=False,
)
