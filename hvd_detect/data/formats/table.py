"""Reads a CSV file with a row for each box: filename,width,height,class,xmin,ymin,xmax,ymax."""

from pathlib import Path

from hvd_detect.data.discovery.image_files import ImageFinder
from hvd_detect.data.discovery.sources import split_word
from hvd_detect.data.example import Split
from hvd_detect.data.files.csv_files import Columns, Row, read_rows
from hvd_detect.data.files.text_files import flag, number, side
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import at_place

CORNERS = Columns(
    {
        "filename": ("filename", "file", "image", "imagename"),
        "class": ("class", "label", "classname", "name"),
        **{key: (key,) for key in ("xmin", "ymin", "xmax", "ymax")},
    },
    {key: (key,) for key in ("width", "height", "difficult", "iscrowd")},
    "filename,width,height,class,xmin,ymin,xmax,ymax",
)


def read_table(path: Path, columns: Columns, reading: ReadOptions) -> Split:
    builder, split = SplitBuilder(path, reading.exif), split_word(path.name)
    finder = ImageFinder(path, (split, f"images/{split}", "", "images", "JPEGImages"))
    labels: dict[str, int] = {}
    images: dict[str, tuple[int, tuple[int, int]] | None] = {}

    def add_image(file: str, size: tuple[int, int]) -> int | None:
        if file not in images:
            # A faulty image is reported once, not for each of its rows.
            images[file] = None
            builder.made_from += [] if all(size) else [file]
            known = size if all(size) else upright_size(file)
            images[file] = builder.add_image(Path(file).stem, file, known), known
        image, (height, width) = images[file] or (None, size)
        if all(size) and size != (height, width):
            raise ValueError(f"an earlier row gives this image as {width} x {height}. Correct one.")
        return image

    for line, row in read_rows(path, columns, builder):
        with builder.noting_errors(), at_place(path, f"line {line}"):
            if not row["filename"]:
                raise ValueError("the filename is empty. Fill it in, or remove the row.")
            height, width = (side(row.get(key, ""), key) for key in ("height", "width"))
            is_background = not any(row[key] for key in columns.needed if key != "filename")
            box = [] if is_background else _box(row)
            if box and not row["class"]:
                raise ValueError("the class is empty. Fill it in.")
            crowd, difficult = (flag(row.get(key, ""), key) for key in ("iscrowd", "difficult"))
            image = add_image(finder.find(row["filename"]), (height, width))
            if box and image is not None:
                label = labels.setdefault(row["class"], len(labels))
                builder.add_box(image, line, box, label, crowd=crowd, difficult=difficult)
    builder.made_from += [path, *finder.searched]
    return builder.finish_by_name(labels, lambda _, line: (str(path), f"line {line}"))


def _box(row: Row) -> list[float]:
    if "xmax" in row:
        return [number(row[key], key) for key in ("xmin", "ymin", "xmax", "ymax")]
    keys = "bbox_x", "bbox_y", "bbox_width", "bbox_height"
    x, y, width, height = (number(row[key], key) for key in keys)
    return [x, y, x + width, y + height]
