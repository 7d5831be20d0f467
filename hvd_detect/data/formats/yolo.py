"""Reads a split of a YOLO set: a text file of boxes or polygons for each image."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.formats.yolo_description import Description
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem, at_place
from hvd_detect.data.text_files import number, read_lines
from hvd_detect.limits import MOST_FRACTION

# A box may stick out of its image, but not by this much.
_TWINS = ("labels", "Labels", "LABELS")
_NOT_LABELS = ("classes", "labels", "readme")


def read_yolo(description: Description, split: str) -> Split:
    builder = SplitBuilder(f"{description.file} ({split})")
    builder.made_from.append(description.file)
    labels: dict[str, int] = {}
    label_of_id = {
        str(id): labels.setdefault(name, len(labels))
        for id, name in sorted(description.names.items())
    }
    images = [
        file for entry in description.splits[split] for file in _images(description, entry, builder)
    ]
    label_files, read = _label_files(images, builder), []
    for file in images:
        with builder.noting_errors():
            builder.made_from.append(file)
            image = builder.add_image(file.stem, str(file), upright_size(file))
            read.append(label_file := label_files[file])
            for line, text in read_lines(label_file) if label_file else ():
                with builder.noting_errors(), at_place(label_file, f"line {line}"):
                    _add_line(text, line, image, label_of_id, description, builder)
    return builder.finish(tuple(labels), label_of_id, lambda i, n: (str(read[i]), f"line {n}"))


def _add_line(
    text: str,
    line: int,
    image: int,
    label_of_id: dict[str, int],
    description: Description,
    builder: SplitBuilder,
) -> None:
    # Commas separate the numbers, unless they are decimal commas.
    separator = r"[\s;]+" if re.search(r"\d[\s;]+[-\d]", text) else r"[\s,]+"
    words = re.split(separator, text.partition("#")[0].strip(" \t,;"))
    if words == [""]:
        return
    id, *values = (number(word, "each value") for word in words)
    values = values[:4] if description.has_keypoints else values
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"has {len(words)} numbers. Write a class and then x, y, width and height, or a class "
            "and a polygon's points, with no score."
        )
    if (label := label_of_id.get(f"{id:.12g}")) is None:
        raise ValueError(
            f"class {id:g} is not among the {len(label_of_id)} names in {description.file.name}, "
            "which count from 0. Add it there, or correct the line."
        )
    if (largest := max(map(abs, values))) > MOST_FRACTION:
        raise ValueError(
            f"{largest:g} looks like pixels, where fractions from 0 to 1 belong. Divide by the "
            "image's width and height."
        )
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        points = points[0] + points[1] * [[-0.5], [0.5]]
    points = (points * builder.sizes[image][::-1]).round(2)
    if len(points) == 2:
        builder.add_box(image, line, points.ravel().tolist(), label)
        return
    x, y = points.T
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    box, outline = (x.min(), y.min(), x.max(), y.max()), builder.outlines.add([points.ravel()])
    builder.add_box(image, line, box, label, area, outline=outline)


def _images(description: Description, entry: str, builder: SplitBuilder) -> list[Path]:
    here = description.file.absolute().parent
    roots = [here / description.root.replace("\\", "/"), here]
    path = _relocated(entry, roots)
    # Cut down to "images", the paths of two splits would lead to one folder.
    others = [each for entries in description.splits.values() for each in entries]
    if path is None or any(Path(x) != Path(entry) and _relocated(x, roots) == path for x in others):
        text = f'"{entry}" is not on this computer. Give its path from {here}.'
        # Exports name a test split even where there is none, and training needs none.
        if entry in description.splits.get("test", ()) and others.count(entry) == 1:
            builder.problems.append(Problem("warning", str(description.file), "", text))
            return []
        raise DataError(description.file, "", text)
    builder.made_from.append(path)
    if path.is_dir():
        found = []
        for folder, inner, _ in os.walk(path, followlinks=True):
            inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
            found += files_in(Path(folder), IMAGE_SUFFIXES)
            builder.made_from.append(folder)
        return found
    listed = []
    for line, name in read_lines(path):
        with builder.noting_errors():
            if not (file := _relocated(name, [path.parent, here])):
                raise DataError(
                    path, f"line {line}", f"{name} is missing. Add it, or remove the line."
                )
            listed.append(file)
    return listed


def _relocated(written: str, roots: Sequence[Path]) -> Path | None:
    """The path, or else its longest tail that lies here: it may be another computer's."""
    parts = Path(written.replace("\\", "/")).parts
    tails = (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots)
    return next(filter(os.path.exists, tails), None)


def _label_files(images: Sequence[Path], builder: SplitBuilder) -> dict[Path, Path | None]:
    """Each image's label file. An image without one has no objects."""
    found: dict[Path, Path | None] = {}
    by_folder: dict[Path, dict[str, Path]] = {}
    for folder in sorted({image.parent for image in images}):
        twins = [re.sub(r"(?i)(.*/)images(?=/|$)", rf"\1{x}", str(folder)) for x in _TWINS]
        twin = next(filter(os.path.isdir, twins), twins[0])
        places = dict.fromkeys((folder, Path(twin)))
        files = [file for place in places for file in files_in(place, {".txt"})]
        by_folder[folder] = {folded(f.stem): f for f in files} | {f.stem: f for f in files}
        builder.made_from += [*places, *files]
        stems = {folded(image.stem) for image in files_in(folder, IMAGE_SUFFIXES)}
        for file in files:
            if folded(file.stem) not in stems and not folded(file.stem).startswith(_NOT_LABELS):
                text = "has no image, and is left out. Add the image, or remove this file."
                builder.problems.append(
                    Problem("warning", str(file), "", text, "file without an image")
                )
        if stems and not files:
            text = f"has no label files, here or in {twin}, so its images are all background."
            builder.problems.append(Problem("warning", str(folder), "", text))
    for image in images:
        files_by_stem = by_folder[image.parent]
        found[image] = files_by_stem.get(image.stem) or files_by_stem.get(folded(image.stem))
    return found
