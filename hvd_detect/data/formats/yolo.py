"""Reads a split of a YOLO set: a text file of boxes or polygons for each image."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import read_lines
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.formats.yolo_description import Description
from hvd_detect.data.formats.yolo_lines import Names, YoloLines
from hvd_detect.data.problems import DataError, Problem

_TWINS = ("labels", "Labels", "LABELS")
_NOT_LABELS = ("classes", "labels", "readme")


def read_yolo(description: Description, split: str, reading: ReadOptions) -> Split:
    builder = SplitBuilder(f"{description.file} ({split})", reading.exif)
    builder.made_from += [description.file, description.file.parent]
    builder.skeleton = description.skeleton
    builder.problems += filter(None, [description.keypoint_fault])
    points = "landmarks" if description.has_keypoints else reading.yolo_points
    lines = YoloLines(builder, points, description.keypoint_values)
    lines.learn(names := Names(description.file, description.names))
    images = [
        file for entry in description.splits[split] for file in _images(description, entry, builder)
    ]
    label_files = _label_files(images, builder)
    for file in images:
        lines.add(file, label_files[file], names)
    return lines.finish()


def _images(description: Description, entry: str, builder: SplitBuilder) -> list[Path]:
    here = description.file.absolute().parent
    # Its `path` may be another computer's too.
    root = Path(description.root.replace("\\", "/"))
    roots = [
        here / root,
        here,
        *(here.joinpath(*root.parts[n:]) for n in range(1, len(root.parts))),
    ]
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
        builder.made_from += (tree := Tree(path)).names
        return list(tree.files(IMAGE_SUFFIXES))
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
        builder.made_from += [folder, *twins, *files]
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
