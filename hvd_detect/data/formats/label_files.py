"""Reads a split that has a label file for each image. A format says only how to parse one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hvd_detect.data.discovery.image_files import image_stem
from hvd_detect.data.discovery.loose_layouts import LabelFiles
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import ENTRY_FAULTS, described
from hvd_detect.data.files.text_files import read_lines
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.formats.drawn_shapes import Boxless, Shape, ShapeCollector, Size
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem


class LabelFile(NamedTuple):
    """A label file's content."""

    entries: Sequence[tuple[int, Any]]  # each with its number
    size: Size = (0, 0)  # of the image, if the file gives it
    image_name: str = ""


def _as_lines(file: Path) -> LabelFile:
    return LabelFile(read_lines(file))


def builder_for(labels: LabelFiles, reading: ReadOptions) -> SplitBuilder:
    builder = SplitBuilder(labels.name, reading.exif)
    builder.made_from += [*labels.made_from, *labels.files]
    builder.problems += labels.problems
    return builder


@dataclass(frozen=True)
class LabelFileReader:
    """The reader of one format. By default, each line of a file is an entry."""

    # Takes an entry and its image's size. It returns None for an entry that is no object.
    shape_of: Callable[[Any, Size], Shape | Boxless | None]
    parse: Callable[[Path], LabelFile] = _as_lines
    entry_word: str = "line"  # what a message calls an entry
    joins_copies: bool = False  # whether label files of one name describe one photograph

    def read(self, labels: LabelFiles, reading: ReadOptions) -> Split:
        builder = builder_for(labels, reading)
        # An image may have several files, so a shape's number is its index in this list.
        origins: list[tuple[Path, int]] = []

        def locate(_image: int, index: int) -> tuple[str, str]:
            file, number = origins[index]
            return str(file), f"{self.entry_word} {number}"

        shapes = ShapeCollector(builder, locate)
        image_of_stem: dict[str, int] = {}
        for file in labels.files:
            try:
                content = self._parsed(file)
                picture, size = _picture_and_size(file, content, labels, builder)
                stem = image_stem(file)
                if not (self.joins_copies and stem in image_of_stem):
                    image_of_stem[stem] = builder.add_image(stem, str(picture), size)
                image = image_of_stem[stem]
            except DataError as error:
                builder.note(error)
                continue
            for number, entry in content.entries:
                try:
                    if shape := self.shape_of(entry, builder.sizes[image]):
                        origins.append((file, number))
                        shapes.add(image, len(origins) - 1, shape)
                except ENTRY_FAULTS as error:
                    place = f"{self.entry_word} {number}"
                    builder.problems.append(Problem("error", str(file), place, described(error)))
        return shapes.finish()

    def _parsed(self, file: Path) -> LabelFile:
        try:
            content = self.parse(file)
        except ENTRY_FAULTS as error:
            raise DataError(file, "", described(error)) from error
        check_count(len(content.entries), file)
        return content


def _picture_and_size(
    file: Path, content: LabelFile, labels: LabelFiles, builder: SplitBuilder
) -> tuple[Path, Size]:
    picture = labels.image_for(file, content.image_name)
    if not picture:
        fix = "Add the image, or remove this file."
        raise DataError(file, "", f"no image named {image_stem(file)} is found for it. {fix}")
    if all(content.size):
        return picture, content.size
    builder.made_from.append(picture)
    return picture, upright_size(picture)
