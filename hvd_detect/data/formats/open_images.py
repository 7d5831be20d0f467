"""Reads Open Images: its CSV files, and the folders that the OIDv4 ToolKit downloads."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES
from hvd_detect.data.discovery.loose_layouts import FilePerImage
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.files.csv_files import Columns, Row, read_rows
from hvd_detect.data.files.text_files import (
    first_words,
    is_number,
    parse_number,
    start_of,
    stream_lines,
)
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.contract import Format, Table
from hvd_detect.data.formats.drawn_shapes import Shape, ShapeCollector, Size
from hvd_detect.data.formats.label_files import LabelFileReader
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem, at_place
from hvd_detect.system.limits import MOST_FRACTION

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FAULTY_ROW = "needs a LabelName, and corners that are fractions from 0 to 1."
_COLUMNS = Columns(
    needed={key: (key,) for key in ("imageid", "labelname", *_CORNERS)},
    optional={"isgroupof": ("isgroupof",)},
    example_header="ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf",
)


def _recognises_table(file: Path) -> bool:
    header = re.sub(r"[\W_]", "", start_of(file)[: 2**10].lower())
    return all(word in header for word in ("imageid", "labelname", "xmin"))


def _read_table(file: Path, reading: ReadOptions) -> Split:
    """Few users download all the images, so those of most rows may be absent."""
    builder = SplitBuilder(file, reading.exif)
    tree = _tree_with_images(file)
    pictures = {picture.stem: picture for picture in tree.files(IMAGE_SUFFIXES)}
    class_lists = [table for table in tree.files({".csv"}) if "class" in table.name.lower()]
    builder.made_from += [file, *class_lists, *tree.names]
    name_of_code = _class_names(class_lists)

    shapes = ShapeCollector(builder, lambda _, line: (str(file), f"line {line}"))
    images: dict[str, int | None] = {}
    rows_without_image = 0
    for line, row in read_rows(file, _COLUMNS, builder):
        if not row["labelname"]:
            builder.note(DataError(file, f"line {line}", _FAULTY_ROW))
            continue
        id = row["imageid"]
        if id not in pictures:
            id = Path(id).stem
        if id not in pictures:
            rows_without_image += 1
            continue
        with builder.noting_errors(), at_place(file, f"line {line}"):
            if id not in images:
                # A faulty image stays None, and so is reported for its first row only.
                images[id] = None
                builder.made_from.append(pictures[id])
                images[id] = builder.add_image(id, str(pictures[id]), upright_size(pictures[id]))
            image = images[id]
            if image is not None:
                shapes.add(image, line, _shape_of_row(row, builder.sizes[image], name_of_code))
    if rows_without_image:
        text = (
            f"the images of {rows_without_image} rows are not under {tree.root}, so those rows "
            "are left out."
        )
        builder.warn(file, "", text)

    split = shapes.finish()
    if codes := [name for name in split.classes if name.startswith("/m/")]:
        text = f"has no name for {codes[0]}. Put class-descriptions-boxable.csv beside it."
        return split.noting([Problem("warning", str(file), "", text)])
    return split


def _tree_with_images(file: Path) -> Tree:
    """The images lie anywhere under the table's folder, unless that folder is only for labels."""
    tree = Tree(file.absolute().parent)
    if tree.folders_with(IMAGE_SUFFIXES):
        return tree
    return Tree(tree.root.parent)


def _shape_of_row(row: Row, size: Size, name_of_code: dict[str, str]) -> Shape:
    fractions = [parse_number(row[key], key) for key in _CORNERS]
    if max(map(abs, fractions)) > MOST_FRACTION:
        raise ValueError(_FAULTY_ROW)
    height, width = size
    sides = width, height, width, height
    box = [round(fraction * side, 2) for fraction, side in zip(fractions, sides, strict=True)]
    name = name_of_code.get(row["labelname"], row["labelname"])
    return Shape(name, box, crowd=row.get("isgroupof") == "1")


def _class_names(files: Sequence[Path]) -> dict[str, str]:
    """Reads rows that have a class's code, such as /m/01yrx, and its name, in either order."""
    names: dict[str, str] = {}
    for file in files:
        for line in stream_lines(file):
            cells = _filled_cells(line[: 2**12])
            if len(cells) >= 2:
                code, name, *_ = sorted(cells, key=lambda cell: not cell.startswith("/"))
                names[code] = name
    return names


def _filled_cells(line: str) -> list[str]:
    # No code holds a separator, so the first in a line is the file's.
    separator = re.search("[,;\t|]", line)
    if not separator:
        return []
    cells = next(csv.reader([line], delimiter=separator[0], skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _recognises_label_file(file: Path, start: str) -> bool:
    words = first_words(start)
    is_box = len(words) >= 5 and not is_number(words[0]) and all(map(is_number, words[-4:]))
    # In another folder, four such numbers may as well be a corner, a width and a height.
    return is_box and file.parent.name == "Label"


def _shape_of_line(line: str, _: Size) -> Shape:
    words = line.split()
    if len(words) < 5:
        raise ValueError(f"has {len(words)} values. Write a class, and then the box's corners.")
    return Shape(" ".join(words[:-4]), [parse_number(word, "each corner") for word in words[-4:]])


OPEN_IMAGES = Format("open_images", Table(_recognises_table), _read_table, gives_sizes=False)
OID_TOOLKIT = Format(
    "open_images",
    FilePerImage(".txt", _recognises_label_file),
    # The toolkit downloads a photograph once for each class that it shows, with that class's boxes.
    LabelFileReader(_shape_of_line, joins_copies=True).read,
    gives_sizes=False,
)
