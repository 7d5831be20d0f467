"""The columns of makesense.ai's CSV. Its early exports have no header."""

import re
from pathlib import Path

from hvd_detect.data.files.csv_files import Columns
from hvd_detect.data.files.text_files import start_of

_ROW = re.compile(
    r"\s*[^,;\t\n]+(?P<delimiter>[,;\t])(-?[\d.]+(?P=delimiter)){4}[^\n]+?\.[a-zA-Z]{3,4}"
    r"((?P=delimiter)\d+){2}[ \t]*([\r\n]|$)"
)
COLUMNS = Columns(
    {
        "filename": ("imagename",),
        "class": ("labelname",),
        **{f"bbox_{key}": (f"bbox{key}",) for key in ("x", "y", "width", "height")},
    },
    {"width": ("imagewidth",), "height": ("imageheight",)},
    "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
    _ROW,
)


def recognises(file: Path) -> bool:
    start = start_of(file)[: 2**12]
    return bool(re.search("bbox.?width", start, re.I) or _ROW.match(start)) and "xmax" not in start
