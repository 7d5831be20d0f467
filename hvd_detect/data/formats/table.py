"""Reads a CSV file with a row for each box: filename,width,height,class,xmin,ymin,xmax,ymax."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import ImageFinder
from hvd_detect.data.formats.sources import split_word
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, at_place
from hvd_detect.data.text_files import as_text, flag, number, read_bytes, side

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NEEDED = ("filename", "class", *_CORNERS)
_OPTIONAL = ("width", "height", "difficult", "iscrowd")
_OTHER_NAMES = {"filename": ("file", "image", "imagename"), "class": ("label", "classname", "name")}
_HEADER_WITHIN = 20  # lines


def read_table(path: Path) -> Split:
    builder, split = SplitBuilder(path), split_word(path.name)
    finder = ImageFinder(path, (split, f"images/{split}", "", "images", "JPEGImages"))
    labels: dict[str, int] = {}
    images: dict[str, int | None] = {}

    def add_image(file: str, size: tuple[int, int]) -> int | None:
        if file not in images:
            # A faulty image is reported once, not for each of its rows.
            images[file] = None
            builder.made_from += [] if all(size) else [file]
            known = size if all(size) else upright_size(file)
            images[file] = builder.add_image(Path(file).stem, file, known)
        image = images[file]
        if image is not None and all(size) and size != builder.sizes[image]:
            height, width = builder.sizes[image]
            raise ValueError(f"an earlier row gives this image as {width} x {height}. Correct one.")
        return image

    for line, row in _rows(path, builder):
        with builder.noting_errors(), at_place(path, f"line {line}"):
            if not row["filename"]:
                raise ValueError("the filename is empty. Fill it in, or remove the row.")
            height, width = (side(row.get(key, ""), key) for key in ("height", "width"))
            is_background = not any(row[key] for key in _NEEDED[1:])
            box = [] if is_background else [number(row[key], key) for key in _CORNERS]
            if box and not row["class"]:
                raise ValueError("the class is empty. Fill it in.")
            crowd, difficult = (flag(row.get(key, ""), key) for key in ("iscrowd", "difficult"))
            image = add_image(finder.find(row["filename"]), (height, width))
            if box and image is not None:
                label = labels.setdefault(row["class"], len(labels))
                builder.add_box(image, line, box, label, crowd=crowd, difficult=difficult)
    builder.made_from += [path, *finder.searched]
    return builder.finish_by_name(labels, lambda _, line: (str(path), f"line {line}"))


def _rows(path: Path, builder: SplitBuilder) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(as_text(read_bytes(path, math.inf), path), newline=None)
    above, delimiter, header = _find_header(lines, path)
    columns, words = _columns(header), _words(header)
    for key in columns:
        if words.count(key) > 1:
            raise DataError(path, f"line {above}", f'two columns are named "{key}". Keep one.')
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        for cells in reader:
            line, cells = above + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells) or (_words(cells[:1]) == words[:1] and _words(cells) == words):
                continue
            with builder.noting_errors():
                if any(cells[len(header) :]):
                    text = f'has more cells than the header. Quote any that holds a "{delimiter}".'
                    raise DataError(path, f"line {line}", text)
                cells += [""] * (len(header) - len(cells))
                yield line, {key: cells[column] for key, column in columns.items()}
    except csv.Error as error:
        text = f"cannot be read as CSV: {error}. Check its quotes."
        raise DataError(path, f"line {above + reader.line_num}", text) from error


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and its cells. A title may lie above it."""
    lacking = list(_NEEDED)
    for line, text in enumerate(islice(lines, _HEADER_WITHIN), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:10_000]], delimiter=delimiter), [])
            lacking = min(lacking, [key for key in _NEEDED if key not in _columns(cells)], key=len)
            if not lacking:
                return line, delimiter, cells
    raise DataError(
        path,
        "",
        f"has no column named {', '.join(lacking)}. Its header must be like: "
        "filename,width,height,class,xmin,ymin,xmax,ymax",
    )


def _columns(header: list[str]) -> dict[str, int]:
    words, columns = _words(header), dict[str, int]()
    for key in (*_NEEDED, *_OPTIONAL):
        for name in (key, *_OTHER_NAMES.get(key, ())):
            if name in words:
                columns.setdefault(key, words.index(name))
    return columns


def _words(cells: list[str]) -> list[str]:
    """ "X Min (px)" is xmin."""
    return [re.sub(r"\(px\)|[\W_]", "", cell.lower()) for cell in cells]
