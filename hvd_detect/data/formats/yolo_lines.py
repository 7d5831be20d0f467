"""Reads the lines of YOLO's label files: a class, and a box or a polygon in fractions."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import number, read_lines
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import Problem, at_place
from hvd_detect.system.limits import MOST_FRACTION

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
