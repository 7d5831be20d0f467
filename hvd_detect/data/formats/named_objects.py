"""Fills a `SplitBuilder` from a format that gives each object's class by name."""

from collections import Counter

from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import Locator, SplitBuilder
from hvd_detect.data.formats.drawn_shapes import REGION, Boxless, Shape
from hvd_detect.data.problems import Problem

ROTATED = "box that is rotated, read as its upright hull"


def rotation_notice(file: str, place: str) -> Problem:
    return Problem("warning", file, place, "the rotated box is read as its upright hull.", ROTATED)


class NamedObjects:
    def __init__(self, builder: SplitBuilder, locate: Locator) -> None:
        self._builder, self._locate = builder, locate
        self._labels: dict[str, int] = {}
        self._counts = Counter[int]()
        self._regions: list[tuple[int, int, Shape]] = []

    def add(self, image: int, number: int, figure: Shape | Boxless) -> None:
        builder = self._builder
        if isinstance(figure, Boxless):
            text = f"a {figure.kind[:40]} has no box, and is left out."
            kind = "shape without a box left out"
            builder.problems.append(Problem("warning", *self._locate(image, number), text, kind))
        elif figure.name == REGION:
            self._regions.append((image, number, figure))
        else:
            label = self._labels.setdefault(figure.name, len(self._labels))
            self._counts[label] += 1
            flags = figure.crowd, figure.difficult, builder.outlines.add(figure.outline)
            builder.add_box(image, number, figure.box, label, figure.area, *flags)
            if figure.was_rotated:
                builder.problems.append(rotation_notice(*self._locate(image, number)))

    def finish(self) -> Split:
        # In training, a crowd of any class keeps its region from being taught as background.
        for label, _ in self._counts.most_common(1):
            for image, number, figure in self._regions:
                self._builder.add_box(image, number, figure.box, label, crowd=True)
        return self._builder.finish_by_name(self._labels, self._locate)
