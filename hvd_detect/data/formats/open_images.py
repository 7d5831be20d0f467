"""Reads Open Images: its CSV files, and the folders that the OIDv4 ToolKit downloads."""

import csv
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.files.csv_files import Columns, read_rows
from hvd_detect.data.files.text_files import first_words, is_number, lines_of, number, start_of
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.drawn_shapes import NamedObjects, Shape, Size
from hvd_detect.data.formats.label_files import Format, as_lines, read_label_files
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem, at_place
from hvd_detect.system.limits import MOST_FRACTION

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NEEDS = "needs a LabelName, and corners that are fractions from 0 to 1."
_COLUMNS = Columns(
    {key: (key,) for key in ("imageid", "labelname", *_CORNERS)},
    {"isgroupof": ("isgroupof",)},
    "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf",
)


def recognises(file: Path) -> bool:
    header = re.sub(r"[\W_]", "", start_of(file)[: 2**10].lower())
    return all(word in header for word in ("imageid", "labelname", "xmin"))


def root_of(file: Path) -> Path:
    """The folder that holds the images: the file's own, unless that is only for labels."""
    folder = file.absolute().parent
    return folder if Tree(folder).folders_with(IMAGE_SUFFIXES) else folder.parent


def read_open_images(file: Path, root: Path, reading: ReadOptions) -> Split:
    """The images may lie anywhere under `root`. Few download them all, so most may be absent."""
    builder, tree = SplitBuilder(file, reading.exif), Tree(root)
    pictures = {picture.stem: picture for picture in tree.files(IMAGE_SUFFIXES)}
    listings = [x for x in tree.files({".csv"}) if "class" in x.name.lower()]
    builder.made_from += [file, *listings, *tree.names]
    names, images, absent = _class_names(listings), dict[str, int | None](), 0
    objects = NamedObjects(builder, lambda _, line: (str(file), f"line {line}"))
    for line, row in read_rows(file, _COLUMNS, builder):
        if not row["labelname"]:
            builder.note(DataError(file, f"line {line}", _NEEDS))
            continue
        if (id := row["imageid"]) not in pictures and (id := Path(id).stem) not in pictures:
            absent += 1
            continue
        with builder.noting_errors(), at_place(file, f"line {line}"):
            if id not in images:
                images[id] = None
                builder.made_from.append(picture := pictures[id])
                images[id] = builder.add_image(id, str(picture), upright_size(picture))
            if (image := images[id]) is None:
                continue
            corners = [number(row[key], key) for key in _CORNERS]
            if max(map(abs, corners)) > MOST_FRACTION:
                raise ValueError(_NEEDS)
            sides = builder.sizes[image][::-1] * 2
            box = [round(x * side, 2) for x, side in zip(corners, sides, strict=True)]
            name = names.get(row["labelname"], row["labelname"])
            objects.add(image, line, Shape(name, box, crowd=row.get("isgroupof") == "1"))
    if absent:
        text = f"the images of {absent} rows are not under {root}, so those rows are left out."
        builder.problems.append(Problem("warning", str(file), "", text))
    split = objects.finish()
    if coded := [name for name in split.classes if name.startswith("/m/")]:
        text = f"has no name for {coded[0]}. Put class-descriptions-boxable.csv beside it."
        return split.noting([Problem("warning", str(file), "", text)])
    return split


def _class_names(files: Sequence[Path]) -> dict[str, str]:
    """A row has a class's code, such as /m/01yrx, and its name."""
    names: dict[str, str] = {}
    for line in (line[: 2**12] for file in files for line in lines_of(file)):
        # No code holds a separator, so the first in a line is the file's.
        if separator := re.search("[,;\t|]", line):
            cells = next(csv.reader([line], delimiter=separator[0], skipinitialspace=True))
            cells = sorted(filter(None, map(str.strip, cells)), key=lambda x: not x.startswith("/"))
            names |= {cells[0]: cells[1]} if cells[1:] else {}
    return names


def _recognises_label(file: Path, start: str) -> bool:
    words = first_words(start)
    is_box = len(words) > 4 and not is_number(words[0]) and all(map(is_number, words[-4:]))
    # Elsewhere, four such numbers may as well be a corner, a width and a height.
    return is_box and file.parent.name == "Label"


def _figure(line: str, _: Size) -> Shape:
    words = line.split()
    if len(words) < 5:
        raise ValueError(f"has {len(words)} values. Write a class, and then the box's corners.")
    return Shape(" ".join(words[:-4]), [number(word, "each corner") for word in words[-4:]])


# A photograph is downloaded once for each class that it shows, with only that class's boxes.
_read = partial(read_label_files, as_lines, _figure, "line", joins_copies=True)
DOWNLOADED = Format("open_images", ".txt", _recognises_label, _read)
