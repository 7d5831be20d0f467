"""Reads a split of a YOLO set: a text file of boxes or polygons for each image."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from hvd_detect.config.values import compose
from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.discovery.sources import split_named
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Skeleton, Split
from hvd_detect.data.files.text_files import number, read_bytes, read_lines
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.keypoints import numbered
from hvd_detect.data.problems import DataError, Problem, at_place
from hvd_detect.system.limits import MOST_FRACTION


class Description(NamedTuple):
    file: Path
    names: dict[str, str]  # by id, in order
    splits: dict[str, tuple[str, ...]]  # folders of images, or lists of them, as written
    root: str
    has_keypoints: bool
    skeleton: Skeleton = Skeleton()
    keypoint_values: int = 3  # numbers for each: x and y, with or without a visibility
    keypoint_fault: Problem | None = None


def read_description(file: Path) -> Description:
    root = compose(read_bytes(file), str(file))
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    nodes: dict[str, yaml.Node] = {}
    for key, node in pairs:
        if nodes.setdefault(name := _text(key, file).lower(), node) is not node:
            raise _error(file, key, f"{name} is set twice. Keep one.")
    if "names" not in nodes:
        raise DataError(file, "", "has no names. Add a line such as: names: [cat, dog]")
    names = _read_names(nodes["names"], file)
    if "nc" in nodes and _text(nodes["nc"], file) != str(len(names)):
        raise _error(
            file, nodes["nc"], f"nc is not {len(names)}, the number of names. Correct one."
        )
    splits = {}
    for name in ("train", "valid", "validation", "val", "test"):
        node = nodes.get(name)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []
        if entries := tuple({text: 0 for item in items if (text := _text(item, file))}):
            splits[split_named(name)] = entries
    if not splits:
        raise DataError(file, "", "names no images. Add a line such as: train: images/train")
    folder = _text(nodes["path"], file) if "path" in nodes else ""
    description = Description(file, names, splits, folder, "kpt_shape" in nodes)
    try:
        return _with_keypoints(description, nodes) if description.has_keypoints else description
    except DataError as error:
        return description._replace(keypoint_fault=error.problem._replace(severity="keypoint"))


def _with_keypoints(description: Description, nodes: dict[str, yaml.Node]) -> Description:
    file = description.file

    def words(node: yaml.Node | None) -> list[str]:
        return [_text(x, file) for x in node.value] if isinstance(node, yaml.SequenceNode) else []

    shape = re.fullmatch("([1-9][0-9]{0,2}),([23])", ",".join(words(nodes["kpt_shape"])))
    if not shape:
        raise _error(
            file, nodes["kpt_shape"], "kpt_shape must be a count and 2 or 3, such as [17, 3]."
        )
    count, twins = int(shape[1]), words(nodes.get("flip_idx"))
    if "flip_idx" in nodes and sorted(twins) != sorted(map(str, range(count))):
        raise _error(file, nodes["flip_idx"], f"flip_idx must list each of 0 to {count - 1} once.")
    # They are listed by class, and the first class's stand for all.
    listed = nodes.get("kpt_names")
    names = words(
        listed.value[0][1] if isinstance(listed, yaml.MappingNode) and listed.value else listed
    )
    names = names if len(names) == len(set(names) - {""}) == count else list(numbered(count))
    skeleton = Skeleton(tuple(names), (), tuple(map(int, twins)))
    return description._replace(skeleton=skeleton, keypoint_values=int(shape[2]))


def _read_names(node: yaml.Node, file: Path) -> dict[str, str]:
    if isinstance(node, yaml.ScalarNode) or not node.value:
        raise _error(file, node, "names must be a list, such as [cat, dog].")
    names: dict[int, str] = {}
    for index, item in enumerate(node.value):
        key, value = item if isinstance(item, tuple) else (None, item)
        id, name = _text(key, file) if key else str(index), _text(value, file)
        if not (re.fullmatch("[0-9]{1,9}", id) and name) or int(id) in names:
            raise _error(file, value, "each class needs a name, and a number of its own from 0.")
        names[int(id)] = name
    return {str(id): name for id, name in sorted(names.items())}


def _text(node: yaml.Node, file: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _error(file, node, "a plain word or path belongs here.")
    return "" if node.value in ("null", "~") and not node.style else node.value.strip()


def _error(file: Path, node: yaml.Node, text: str) -> DataError:
    return DataError(file, f"line {node.start_mark.line + 1}", text)


_LANDMARKS = (
    "If landmarks follow the box, set data.yolo_points=landmarks, which leaves them out, or give "
    "data.yaml a kpt_shape."
)


class Names(NamedTuple):
    """What a label file's numbers stand for."""

    file: Path | None  # without one, each number is its own name
    by_id: Mapping[str, str]


def words_of(line: str) -> list[str]:
    # Commas separate the numbers, unless they are decimal commas.
    separator = r"[\s;]+" if re.search(r"\d[\s;]+[-\d]", line) else r"[\s,]+"
    return [word for word in re.split(separator, line.partition("#")[0].strip(" \t,;")) if word]


class YoloLines:
    def __init__(self, builder: SplitBuilder, points: str, keypoint_values: int = 3) -> None:
        """`points` is what follows a line's first four values, as in data.yolo_points."""
        self._builder, self._points, self._keypoint_values = builder, points, keypoint_values
        self._labels: dict[str, int] = {}
        self._label_of_id: dict[str, int] = {}
        self._read: list[Path | None] = []
        # Of the lines that were read as polygons.
        self._lengths: set[int] = set()
        self._like_landmarks: list[tuple[bool, int, int]] = []

    def learn(self, names: Names) -> None:
        for id, name in names.by_id.items():
            self._label_of_id.setdefault(id, self._labels.setdefault(name, len(self._labels)))

    def add(self, file: Path, label_file: Path | None, names: Names) -> None:
        """Adds an image. Without a label file, it has no objects."""
        builder = self._builder
        with builder.noting_errors():
            builder.made_from.append(file)
            image = builder.add_image(file.stem, str(file), upright_size(file))
            self._read.append(label_file)
            lines = read_lines(label_file) if label_file else []
            check_count(len(lines), label_file or file)
            for line, text in lines:
                with builder.noting_errors(), at_place(label_file, f"line {line}"):
                    if words := words_of(text):
                        self._add_line(words, line, image, names)

    def finish(self) -> Split:
        def locate(image: int, line: int) -> tuple[str, str]:
            return str(self._read[image]), f"line {line}"

        alike = [(image, line) for fits, image, line in self._like_landmarks if fits]
        if len(self._lengths) == 1 and len(alike) > 0.9 * len(self._like_landmarks):
            text = (
                f"this line and {len(alike) - 1} more could be polygons, but look like a box and "
                f"its landmarks. {_LANDMARKS} If they are polygons, set data.yolo_points=polygon."
            )
            self._builder.problems.append(Problem("error", *locate(*alike[0]), text))
        return self._builder.finish(tuple(self._labels), self._label_of_id, locate)

    def _add_line(self, words: list[str], line: int, image: int, names: Names) -> None:
        builder, (id, *values) = self._builder, (number(word, "each value") for word in words)
        values, rest = (values[:4], values[4:]) if self._points == "landmarks" else (values, [])
        hint = f" {_LANDMARKS}" if len(values) > 6 else ""
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                f"has {len(words)} numbers. Write a class and then x, y, width and height, or a "
                f"class and a polygon's points, with no score.{hint}"
            )
        label = self._label(f"{id:.12g}", names)
        if (largest := max(map(abs, values))) > MOST_FRACTION:
            raise ValueError(
                f"{largest:g} looks like pixels, where fractions from 0 to 1 belong. Divide by the "
                f"image's width and height.{hint}"
            )
        points = np.reshape(values, (-1, 2))
        if len(points) == 2:
            points = points[0] + points[1] * [[-0.5], [0.5]]
        elif self._points == "auto" and len(self._lengths) < 2:
            self._lengths.add(len(values))
            self._like_landmarks.append((_like_landmarks(np.array(values)), image, line))
        points = (points * builder.sizes[image][::-1]).round(2)
        if len(points) == 2:
            builder.add_box(image, line, points.ravel().tolist(), label)
            if rest and builder.skeleton.names:
                self._add_keypoints(rest, image, line)
            return
        _, box, outline, area, *_ = drawn_shapes.polygon("", points)
        builder.add_box(image, line, box, label, area, outline=builder.outlines.add(outline))

    def _add_keypoints(self, values: list[float], image: int, line: int) -> None:
        builder, place = self._builder, (str(self._read[image]), f"line {line}")
        names, each = builder.skeleton.names, self._keypoint_values
        if len(values) != (count := len(names) * each):
            text = f"has {len(values)} numbers after its box, but kpt_shape gives {count}. Fix one."
            builder.problems.append(Problem("keypoint", *place, text))
            return
        points = np.reshape(values, (-1, each))
        # Without a visibility, one that is not marked lies at 0 or -1.
        visibility = points[:, 2] if each == 3 else 2 * (points > 0).any(axis=1)
        pixels = (points[:, :2].clip(-1e9, 1e9) * builder.sizes[image][::-1]).round(2)
        builder.add_keypoints(names, np.column_stack([pixels, visibility]).ravel().tolist(), place)

    def _label(self, id: str, names: Names) -> int:
        if id not in names.by_id:
            source = names.file.name if names.file else "the label files"
            raise ValueError(
                f"class {id} is not among the {len(names.by_id)} names in {source}, which count "
                "from 0. Add it there, or correct the line."
            )
        return self._labels[names.by_id[id]]


def _like_landmarks(values: np.ndarray) -> bool:
    """Whether the first four values make a box, over which the other points are spread."""
    centre, size, rest = values[:2], values[2:4], values[4:]
    if len(values) == 8 and abs(centre + rest[:2] - size - rest[2:]).max() < 0.02:
        return False  # the corners of a rotated box
    if not ((size > 0).all() and (abs(centre - 0.5) + size / 2 < 0.6).all()):
        return False
    # A third value says whether the point is visible.
    has_flags = len(rest) % 3 == 0 and np.isin(rest[2::3], (0, 1)).all()
    points = rest.reshape(-1, 3 if has_flags else 2)[:, :2]
    # One that is not marked lies at 0 or -1.
    points = points[(points > 0).any(axis=1)]
    if len(points) < 2:
        return len(points) == 0 or bool((abs(points - centre) <= 0.6 * size).all())
    is_inside = (abs(points - centre) <= 0.6 * size).all()
    is_spread = (np.ptp(points, axis=0) > 0.2 * size).any()
    # A polygon begins on its rim, with a step to the next corner that is like its other steps.
    longest_step = np.linalg.norm(np.diff(points, axis=0), axis=1).max()
    is_around = (abs(points.mean(axis=0) - centre) <= 0.25 * size).all()
    is_polygon = len(points) > 20 and np.linalg.norm(size - centre) <= longest_step
    return bool(is_inside and is_spread and is_around and not is_polygon)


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
